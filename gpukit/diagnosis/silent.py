"""Mistakes that raise nothing: looked for after a cell, in the objects that it mentions."""

import ast
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from types import CodeType, FrameType, FunctionType
from typing import Any

from gpukit.diagnosis import live, ordering, usage, values
from gpukit.diagnosis.bindings import Binding, bindings, uses
from gpukit.diagnosis.causes import leaves
from gpukit.diagnosis.causes.stale import trainers
from gpukit.diagnosis.findings import Finding, Kind, label, to_report
from gpukit.diagnosis.scopes import Expr, Program, Scope, outermost
from gpukit.placement import authorship, looking
from gpukit.placement.looking import instance_dict, is_module, is_tensor
from gpukit.placement.parts import is_optimizer
from gpukit.report import Counterpart, Report
from gpukit.source import frames, patches, record
from gpukit.source.units import holds

# Offloading: gradients are handed from the working copy to the one that the optimizer holds.
_COPIES_GRADIENTS = r"\._?grad(\.data)?(\s*\+?=\s*(?!=|\s|None)|\.(copy|add)_)"
_WORD = re.compile(r"[^\W\d]\w*")


def find(namespace: Mapping[str, Any], everything: bool, frame: FrameType | None) -> list[Report]:
    cells = record.current()
    variables = {**namespace, **frame.f_locals} if frame else namespace
    words = set(variables) if everything else _mentioned(cells.last.text if cells.last else "", variables)
    suspects = _suspects(sorted(word for word in words if word in variables and word[:1] != "_"), variables)
    if not suspects:
        return []
    program = Program(cells)
    try:
        end = _the_end(program, namespace, frame)
        found = [each for name, held in suspects.items() if end for each in _check(name, held, end, words, everything)]
        reports = {
            (each.kind, each.name, each.origin and each.origin.text): to_report(each, warning=True) for each in found
        }
    finally:
        program.close()
    if everything:
        return list(reports.values())
    fresh = [report for key, report in reports.items() if key not in cells.warned]
    cells.warned.update(reports)
    return fresh


def _the_end(program: Program, namespace: Mapping[str, Any], frame: FrameType | None) -> Expr | None:
    """A place after all the code that has run: in the last cell, the script, or a function that has returned."""
    filename = namespace.get("__file__")
    unit = program.record.last or (frames.file_unit(filename) if type(filename) is str else None)
    unit = frames.unit_of(frame.f_code, program.record) if frame else unit
    if unit is None:
        return None
    now = ast.Pass(lineno=len(unit.lines) + 1, col_offset=0)
    function = frames.definition(unit, frame.f_code) if frame else None
    if frame is None or function is None:
        return Expr(now, program.top(unit, namespace))
    program.stack.append(Scope(program, unit, function, namespace, dict(frame.f_locals), now))
    return program.site


def _suspects(names: list[str], variables: Mapping[str, Any]) -> dict[str, Any]:
    found = {name: variables[name] for name in names if _is_suspect(variables[name])}
    # A trainer or an agent stands for the modules that it holds.
    for name in names:
        if looking.home(type(held := variables[name])) == "__main__" and not is_module(held):
            parts = ((key, each) for key, each in instance_dict(held).items() if is_module(each))
            found |= {f"{name}.{key}": each for key, each in parts if _holds_copy(each)}
    return found


def _mentioned(text: str, namespace: Mapping[str, Any]) -> set[str]:
    """The words of a cell, and the names that the user's functions among them read."""
    words = set(_WORD.findall(text))
    pending = list(words)
    while pending:
        function = namespace.get(pending.pop())
        function = live.unwrapped(function) if type(function) is FunctionType else None
        if type(function) is FunctionType and function.__globals__ is namespace:
            fresh = set(_names(function.__code__)) - words
            words |= fresh
            pending += fresh
    return words


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names(constant)


def _is_suspect(held: Any) -> bool:
    """A look that is cheap enough for every cell."""
    if is_tensor(held):
        return leaves.leaf_behind(held) is not None
    if is_optimizer(held):
        return all(looking.gradient_of(each) is None for each in live.optimized(held))
    return is_module(held) and _holds_copy(held)


def _holds_copy(module: Any) -> bool:
    """Only the user's own classes can have been given such an attribute, so PyTorch's layers are passed over."""
    pending, seen = [module], {id(module)}
    is_users: dict[type, bool] = {}
    for each in pending:
        kind = type(each)
        if kind not in is_users:
            is_users[kind] = authorship.is_users_class(kind)
        held = instance_dict(each) if is_users[kind] else object.__getattribute__(each, "__dict__")
        if (is_users[kind] or each is module) and any(
            leaves.leaf_behind(part) is not None for part in _kept(held) if is_tensor(part)
        ):
            return True
        for child in children.values() if type(children := held.get("_modules")) is dict else ():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                pending.append(child)
    return False


def _kept(attributes: Mapping[str, Any]) -> Iterator[Any]:
    """A module's plain attributes, and the first item of each plain list or dict among them."""
    for name, held in attributes.items():
        yield held
        if name[:1] != "_" and type(held) in (list, tuple, dict):
            yield next(iter(held.values() if type(held) is dict else held), None)


def _check(name: str, held: Any, end: Expr, words: set[str], everything: bool) -> Iterator[Finding]:
    if is_module(held):
        yield from (replace(each, patches=leaves.with_siblings(each)) for each in leaves.module_copies(held, end))
    elif finding := _lost_leaf(name, held, end) if is_tensor(held) else _idle(name, held, end, words, everything):
        yield finding


def _lost_leaf(name: str, tensor: Any, end: Expr) -> Finding | None:
    """A copy is fine while nobody wants its gradient, or expects it to train."""
    leaf, variables, program = leaves.leaf_behind(tensor), {**end.scope.globals, **end.scope.locals}, end.program
    made = next(bindings(name, end), None)
    if made is None or made.source is None or live.tensor_field(tensor, "retains_grad"):
        return None
    move = leaves.the_move(made.source)
    moved = values.receiver(move) if move else None
    if move is None or moved is None:
        return None
    is_held = any(
        leaf is one for each in list(variables.values()) if is_optimizer(each) for one in live.optimized(each)
    )
    is_wanted = any(program.mentioning(rf"\b{re.escape(name)}\.grad\b", end.scope))
    if isinstance(moved.node, ast.Call) or moved.text == name:
        is_mistake = is_held or is_wanted or live.is_parameter(leaf)
    else:
        is_mistake = is_wanted or (is_held and _outlives_steps(made, end))
    if not is_mistake:
        return None
    finding = leaves.explain_copy(name, made.source, tensor)
    return replace(finding, patches=leaves.with_siblings(finding)) if finding else None


def _outlives_steps(made: Binding, end: Expr) -> bool:
    """Whether a copy is made once and then used in a loop that updates the original, and so never changes."""
    for use in uses(made):
        loop = usage.outer_statement(use, made.target)
        steps = (each for each in use.unit.index.calls.get("step", ()) if holds(loop, each))
        if isinstance(loop, ast.For | ast.While) and any(steps) and end.program.has_run(use):
            return True
    return False


def _idle(name: str, optimizer: Any, end: Expr, words: set[str], everything: bool) -> Finding | None:
    """An optimizer stepped with no gradients, which all went to a twin of its model."""
    program, variables = end.program, {**end.scope.globals, **end.scope.locals}
    own = live.optimized(optimizer)
    if not own or not (everything or "step" in words):
        return None
    calls = (call for call in program.calls("step", end.scope) if usage.ran(call))
    step = next((call for call in calls if (on := values.receiver(call)) and values.value(on) is optimizer), None)
    if step is None or _runs_own_model(own[0], step) or any(program.mentioning(_COPIES_GRADIENTS, end.scope)):
        return None
    shapes = [looking.facts(each).shape for each in own]
    for twin_name in sorted(words):
        twin = variables.get(twin_name)
        if not is_module(twin) or twin_name[:1] == "_" or live.device(own[0]) in program.devices(twin):
            continue
        theirs = [each.value for each in program.tensors(twin) if each.role == "parameter"]
        trained = [looking.facts(each).shape for each in theirs if looking.gradient_of(each) is not None]
        if trained and trained == shapes and not trainers(program, variables, twin):
            return _idle_finding(name, step, twin_name, own[0], theirs[0], end)
    return None


def _runs_own_model(parameter: Any, step: Expr) -> bool:
    """Whether the code around a step calls the optimizer's own model: then its gradients were merely cleared."""
    program, at = step.program, step
    regions = [at.at(at.scope.function or usage.outer_statement(at))]
    while at.scope.caller:
        at = at.scope.caller
        regions.append(at.at(at.scope.function or usage.outer_statement(at)))
    if not isinstance(regions[-1].node, ast.For | ast.While) and len(regions) == 1:
        regions = [at.at(at.unit.tree)]
    names = (each.at(node) for each in regions for node in ast.walk(each.node) if isinstance(node, ast.Name))
    models = (use for use in names if is_module(values.value(use)) and usage.runs_model(use))
    return any(each.value is parameter for use in models for each in program.tensors(values.value(use)))


def _idle_finding(name: str, step: Expr, twin: str, ours: Any, theirs: Any, end: Expr) -> Finding:
    program, device, expected = end.program, live.device(ours), live.device(theirs)
    made, twin_made = next(bindings(name, end), None), next(bindings(twin, end), None)
    source = made.source if made else None
    olds = [each for each in ast.walk(source.node) if isinstance(each, ast.Name)] if source else []
    calls = [each for each in ast.walk(source.node) if getattr(each, "attr", "") == "parameters"] if source else []
    old = next((each for each in olds if any(getattr(call, "value", None) is each for call in calls)), None)
    changes = []
    if made and source and old and twin_made and len(calls) == 1 and not made.path:
        if program.moment(twin_made.target) < program.moment(source):
            changes = [patches.replace(source.unit, old, twin)]
        else:
            statement, top = source.at(source.statement), outermost(step)
            text = statement.text.replace(f"{old.id}.parameters", f"{twin}.parameters")
            is_unused = all(
                not use.scope.function and program.moment(use) > program.moment(twin_made.target)
                for use in ordering.readings(statement)
            )
            if twin_made.target.scope.function is None and top.scope.function is None:
                changes = [patches.insert_after(twin_made.target.unit, twin_made.target.statement, text)]
                changes += [patches.delete(source.unit, source.statement)] * is_unused
    return Finding(
        Kind.IDLE_OPTIMIZER,
        name,
        made.target if made else None,
        [
            f"`{name}` was given the parameters of {f'`{old.id}`' if old else 'a model'} on {device}"
            + (f" in {label(made.target)}." if made else "."),
            f"`{twin}` is a separate copy on {expected}: it gets the gradients, and nothing updates it.",
        ],
        f"build the optimizer from `{twin}.parameters()`, after `{twin}` is made.",
        changes,
        message=f"`{name}` stepped, but none of its parameters has a gradient, so nothing is being trained.",
        site=step,
        device=device,
        expected=expected,
        counterpart=Counterpart(twin, expected),
    )
