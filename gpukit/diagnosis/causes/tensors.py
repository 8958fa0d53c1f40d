"""Tensors that were never moved, were born on the CPU, or were sent to the wrong place."""

import ast
import re
from dataclasses import replace

from gpukit.diagnosis import live, moves, rewrites, usage, values
from gpukit.diagnosis import vocabulary as words
from gpukit.diagnosis.clash import Clash, operands
from gpukit.diagnosis.findings import Finding, Kind, label, listed, short
from gpukit.diagnosis.live import CPU
from gpukit.diagnosis.scopes import Expr
from gpukit.diagnosis.spelling import target
from gpukit.diagnosis.trail import Step, Trail, follow, last_named, passed_from
from gpukit.diagnosis.values import value
from gpukit.report import Culprit
from gpukit.source import patches
from gpukit.source.units import called_name, holds, keyword

_DATA_FACTORIES = ("tensor", "as_tensor", "from_numpy", "asarray", *words.LEGACY_TYPES)


def subject(trail: Trail, index: int | None = None) -> Step:
    """The step to name: the variable nearest to the place of the fix."""
    step = last_named(trail if index is None else trail[: index + 1])
    if not step.is_named:
        helpers = (each for each in trail if isinstance(each.expr.node, ast.Call) and values.entered(each.expr))
        unnamed = next(helpers, trail[-1] if values.is_factory(trail[-1].expr) else step)
        step = next((each for each in trail if each.is_named), unnamed)
    # Far down a chain of calculations, the variable that was passed on is the one the user will know.
    if step.binding and not moves.is_batch(step):
        home = step.binding.target.scope.function
        beside = [
            each
            for each in trail[:index]
            if each.is_named and each.binding and each.binding.target.scope.function is home
        ]
        step = beside[0] if len({each.name for each in beside}) > 2 and live.is_data(beside[0].value) else step
    position = next(n for n, each in enumerate(trail) if each is step)
    if live.is_model(trail[0].value) and not live.is_model(step.value) and len(values.devices(step.expr)) > 1:
        return next((each for each in reversed(trail[:position]) if each.is_named), step)  # one model of several
    if position and live.is_mapping(step.value) and isinstance(trail[position - 1].expr.node, ast.Subscript):
        unpacked = (
            each
            for each in reversed(trail[:position])
            if each.is_named and each.binding and each.binding.how == "assignment"
            if each.binding.target.scope is trail[position - 1].expr.scope
        )
        return next(unpacked, trail[position - 1])
    return passed_from(trail, position)


def origin(trail: Trail) -> Expr:
    last = trail[-1]
    return last.binding.target if last.binding else last.expr


def is_only_read(step: Step) -> bool:
    """Whether a step reads a value that was made somewhere else, and does not know where."""
    return step.binding is None and isinstance(step.expr.node, ast.Name | ast.Attribute | ast.Subscript)


def untraced(name: str, last: Step, device: str) -> str:
    return f"`{short(name)}` is already on {device} in {label(last.expr)}; the source does not show where it was made."


def route(clash: Clash, name: str) -> str:
    """A sentence that ties the culprit's name to what the failing line calls it."""
    index = next((n for n, step in enumerate(clash.trail) if step.is_named), None)
    here = clash.trail[index or 0]
    if live.is_model(clash.trail[-1].value) and clash.use.text.startswith(f"{clash.use.scope.receiver}."):
        return "" if clash.use.text in name or name in clash.use.text else f"`{short(clash.use.text)}` is part of it."
    if index is None or here.name in (name, name.partition("[")[0]):
        return ""
    if passed_from(clash.trail, index).name == name and here.expr.scope.name:
        return f"In `{here.expr.scope.name}` it goes by the name `{short(here.name)}`."
    return f"`{short(here.name)}`, on the line that failed, comes from it."


def _story(name: str, last: Step, made: Expr, clash: Clash, *, is_inside: bool) -> tuple[Kind, str]:
    """Where a tensor comes from, by the last step of its trail."""
    name, where = short(name), label(made)
    if moves.is_batch(last) and last.binding and last.binding.source:
        source = short(last.binding.source.text)
        return Kind.DATA_NOT_MOVED, f"`{name}` comes from `{source}` in {where}, whose batches are on {clash.device}."
    if last.binding and last.binding.how == "argument":
        return Kind.DATA_NOT_MOVED, f"`{name}` is already on {clash.device} when `{made.scope.name}` receives it."
    if is_only_read(last) and made == last.expr:
        return Kind.DATA_NOT_MOVED, untraced(name, last, clash.device)
    if not isinstance(made.node, ast.Call) or not values.is_factory(made):
        return Kind.DATA_NOT_MOVED, f"`{name}` is made in {where}, and nothing moves it to {clash.expected} after that."
    maker, called = made.at(made.node.func).text, called_name(made.node)
    is_sized = called in words.LEGACY_TYPES and re.search(r"size|shape|\(\d", made.text)
    kind = Kind.DATA_NOT_MOVED if called in _DATA_FACTORIES and not is_sized else Kind.BORN_ON_CPU
    rule = f"`{maker}` makes its tensors on {clash.device}" + " unless it is given a device" * (
        called in words.FACTORIES
    )
    if name.startswith(maker):
        return kind, f"{rule}."
    return kind, f"`{name}` {'holds a tensor that starts' if is_inside else 'starts'} in {where}, and {rule}."


def not_moved(clash: Clash) -> Finding:
    """The last resort for a tensor: say where it comes from, and move it as near to there as is safe."""
    trail = moves.trimmed(clash.trail)
    move = moves.plan(trail, clash.request)
    step = subject(trail, move.index if move else None)
    while is_only_read(trail[-1]) and len(trail) < len(clash.trail):  # an item comes from where its container does
        trail = clash.trail[: len(trail) + 1]
    made = origin(trail)
    if step.binding and live.is_mapping(trail[-1].value) and not moves.is_batch(trail[-1]):
        made = step.binding.target
    name, is_inside = step.name, live.is_model(step.value)
    kind, note = _story(name, trail[-1], made, clash, is_inside=is_inside)
    notes = [note, route(clash, name)]
    if isinstance(clash.site.node, ast.Subscript) and clash.site.node.value is clash.use.node:
        kind = Kind.CPU_TABLE
        notes.append("A GPU tensor accepts CPU indices, but a CPU tensor does not accept GPU indices.")
        is_fetched = "cpu" in [getattr(each.node, "attr", "") for each in usage.chain(clash.site)]
        is_packed = words.LENGTHS.search(clash.use.text) and any(clash.program.mentioning("pack_pad", clash.use.scope))
        if clash.other and (usage.needs_host(clash.site) or is_fetched or is_packed):
            indices = [each for each in operands(clash.site) if values.devices(each) == {clash.expected}]
            changes = [patch for each in indices for patch in rewrites.to_host(each)]
            return Finding(
                kind, name, made, notes, "the result is wanted on the CPU, so take the indices there.", changes
            )
    if clash.device != CPU:
        kind = Kind.WRONG_GPU
        notes.append("PyTorch never copies between two GPUs by itself.")
    known = None if is_only_read(trail[-1]) and made == trail[-1].expr else made
    if move is None:
        return Finding(kind, name, known, notes, f"put `{short(name)}` on {clash.expected} before this line.")
    verb = "make" if move.is_birth and "device=" in move.how else "move"
    goal = f"on {clash.expected}" if verb == "make" else f"to {clash.expected}"
    what = "that tensor" if is_inside else "it" if "(" in name else listed(move.names or [name])
    return Finding(kind, name, known, notes, f"{verb} {what} {goal} {move.how}.", move.patches, moved=move.names)


def legacy_type(clash: Clash) -> Finding | None:
    """`.type(torch.LongTensor)` casts and also moves."""
    last = clash.trail[-1].expr
    given = values.device_argument(last) if called_name(last.node) == "type" else None
    legacy = values.legacy_type(given) if given else None
    if given is None or legacy is None or legacy[1] != clash.device or moves.trimmed(clash.trail)[-1].expr != last:
        return None
    assert isinstance(last.node, ast.Call)
    source, method = values.receiver(last), f".{words.LEGACY_TYPES[legacy[0]][0]}()"
    if source and values.devices(source) == {clash.device}:
        method += target(last, clash.expected, beside=clash.other).move
    note = f"`.type({given.text})` in {label(last)} does more than cast: `{legacy[0]}` is a CPU type."
    name = subject(clash.trail).name
    change = patches.drop_method(last.unit, last.node, method)
    advice = f"cast with `{method}`, which does not send the tensor to the CPU."
    return Finding(Kind.LEGACY_TYPE, name, last, [note, route(clash, name)], advice, [change])


def sent_astray(clash: Clash) -> Finding | None:
    """An explicit move, or `device=`, that names the wrong device."""
    trail = moves.trimmed(clash.trail)
    last = trail[-1].expr
    given, node = values.device_argument(last), last.node
    goes_to = live.as_device(value(given)) if given else values.destination(last)
    if not isinstance(node, ast.Call) or goes_to != clash.device or called_name(node) == "load":
        return None
    if given and (live.is_data(value(given)) or is_tensors_device(given)):
        return None
    name = subject(trail).name
    spelled = (
        f".{called_name(node)}({given.text if given else ''})"
        if not keyword(node, "device")
        else f"device={given and given.text}"
    )
    notes = [f"`{spelled}` in {label(last)} puts it on {clash.device}.", route(clash, name)]
    kind = Kind.MOVED_TO_CPU if clash.device == CPU else Kind.WRONG_GPU
    if given and (remembered := _remembered(clash, given, last, name if name.isidentifier() else last.text)):
        return remembered
    if given is None and clash.device != CPU:
        notes.insert(1, "`.cuda()` means the current GPU, whatever the rest of the code uses.")
    covered = frozenset(step.expr.statement for step in trail)
    is_pipeline = clash.device != CPU and not live.is_model(trail[0].value) and _is_consumed(trail)
    if is_pipeline or any(
        step.others or (step.binding and not step.holder and moves.disturbed(step, covered)) for step in trail
    ):
        if live.is_model(trail[0].value):
            return None
        return replace(not_moved(clash), kind=kind, notes=notes)
    to, source = target(last, clash.expected, beside=clash.other), values.receiver(last)
    if (
        source
        and values.destination(last)
        and not live.is_model(trail[-1].value)
        and values.devices(source) == {clash.expected}
    ):
        change, advice = patches.drop_method(last.unit, node), f"leave it on {clash.expected}."
    elif given and called_name(node) != "cuda":
        change, advice = patches.replace(last.unit, given.node, to.text), f"send it to `{to.text}` instead."
    else:
        blocking = keyword(node, "non_blocking")
        method = f".to({to.text}, non_blocking={last.at(blocking).text})" if blocking else to.move
        change, advice = patches.drop_method(last.unit, node, method), f"move it with `{method}` instead."
    return Finding(kind, name, last, notes, advice, [change])


def _is_consumed(trail: Trail) -> bool:
    """Whether the value went through a layer on its way, as in a model that is split across GPUs."""
    return any(live.is_model(values.callee(step.expr)) for step in trail)


def is_tensors_device(given: Expr) -> bool:
    node = given.node
    return isinstance(node, ast.Attribute) and node.attr == "device" and live.is_data(value(given.at(node.value)))


def _remembered(clash: Clash, given: Expr, call: Expr, name: str) -> Finding | None:
    """The device comes from an attribute or a default, which no move updates."""
    trail = follow(given, clash.device)
    first = trail[0]
    if first.binding and first.binding.how == "default" and (caller := given.scope.caller):
        if not isinstance(caller.node, ast.Call):
            return None
        to = target(caller, clash.expected)
        call_text = f"`{given.scope.name}` is called without `{given.text}` in {label(caller)}"
        notes = [f"{call_text}, so it uses its default, {clash.device}."]
        change = patches.set_keyword(caller.unit, caller.node, given.text, to.text)
        return Finding(Kind.REMEMBERED_DEVICE, name, call, notes, f"pass `{given.text}={to.text}`.", change)
    held = next((step for step in trail if step.holder), None)
    if held is None or held.expr.scope.receiver is None:
        return None
    made = held.binding.target if held.binding else None
    notes = [
        f"It is put on `{held.name}` in {label(call)}.",
        f"`{held.name}`{f', set in {label(made)},' if made else ''} still says {clash.device}: "
        "it is an ordinary attribute, which moving the model does not update.",
    ]
    text, readings = _present_device(clash, held)
    changes = [patches.replace(held.expr.unit, node, text) for node in readings if held.expr.scope.name != "__init__"]
    advice = f"ask where things are now, with `{text}`."
    also = Culprit(held.name, clash.device, clash.expected, made.place if made else None)
    return Finding(Kind.REMEMBERED_DEVICE, name, made or call, notes, advice, changes, more=[also])


def _present_device(clash: Clash, held: Step) -> tuple[str, list[ast.AST]]:
    """What to read instead of a stale `self.device`, and the readings for which that holds."""
    assert held.holder
    at, owner = held.expr, held.holder.owner
    has_parameters = live.is_model(owner) and any(each.role == "parameter" for each in at.program.tensors(owner))
    if not has_parameters or at.program.devices(owner) != {clash.expected}:
        return target(at, clash.expected, beside=clash.other, neighbourly=True).text, [at.node]
    home = next(each for each in at.unit.ancestors(at.node) if isinstance(each, ast.ClassDef))
    readings: list[ast.AST] = [
        node
        for node in at.unit.index.attributes[held.holder.name]
        if isinstance(node.ctx, ast.Load) and holds(home, node) and at.at(node).text == held.name
        if getattr(at.unit.function(node), "name", "") != "__init__"
    ]
    return f"next({at.scope.receiver}.parameters()).device", readings


def hard_coded(clash: Clash, rest: Clash) -> Finding | None:
    """Everything runs on the CPU, by the user's `device` or by its inputs, but for one stray `.cuda()`."""
    last = moves.trimmed(clash.trail)[-1].expr
    given, source = values.device_argument(last), values.receiver(last)
    is_literal = isinstance(given.node, ast.Constant) if given else called_name(last.node) == "cuda"
    if not is_literal or not live.is_data(value(last)) or not isinstance(last.node, ast.Call):
        return None
    chosen = values.device_argument(rest.trail[-1].expr)
    by_choice = (
        chosen is not None and chosen.text == "device" and live.as_device(last.scope.globals.get("device")) == CPU
    )
    owners = (scope.locals.get(scope.receiver or "") for scope in clash.program.stack if scope is last.scope)
    inputs = {each for given_in in last.scope.arguments.values() for each in values.devices(given_in)}
    made = follow(source, CPU)[-1].expr if source and values.destination(last) else last
    is_born = values.is_factory(made) and made.scope is last.scope
    if not by_choice and not (is_born and inputs == {CPU} and any(map(live.is_model, owners))):
        return None
    to = target(last, CPU, beside=clash.other, neighbourly=not by_choice)
    change = (
        patches.replace(last.unit, given.node, to.text)
        if given and called_name(last.node) != "cuda"
        else patches.drop_method(last.unit, last.node, to.move)
    )
    why = "`device` is the CPU" if by_choice else "the model and its inputs are on the CPU"
    note = f"It is sent to the GPU in {label(last)}, although {why}."
    return Finding(
        Kind.LEFT_ON_GPU, subject(clash.trail).name, last, [note], f"follow the rest, with `{to.text}`.", [change]
    )


def left_on_gpu(clash: Clash, why: str) -> Finding:
    """The rest of the work is on the CPU on purpose, and this tensor has not followed."""
    step = subject(clash.trail, 0)
    strays = [each for each in operands(clash.site) if values.devices(each) == {clash.device}]
    changes = [patch for each in strays if not usage.is_mutated(each) for patch in rewrites.to_host(each)]
    if any(live.is_model(value(each)) or usage.is_mutated(each) for each in strays):
        changes = []
    made = step.binding.target if step.binding else step.expr
    return Finding(
        Kind.LEFT_ON_GPU, step.name, made, [why], f"bring `{short(step.name)}` to the CPU too, with `.cpu()`.", changes
    )
