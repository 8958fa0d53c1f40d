"""Modules that were never moved, or that got a layer after their move."""

import ast
import inspect
import re
from typing import Any

from gpukit.diagnosis import live, moves, ordering, usage, values
from gpukit.diagnosis.bindings import binding_of, is_local
from gpukit.diagnosis.causes.tensors import is_only_read, origin, route, subject, untraced
from gpukit.diagnosis.clash import Clash, failed_layer
from gpukit.diagnosis.findings import Finding, Kind, label, short
from gpukit.diagnosis.holders import fillers, methods
from gpukit.diagnosis.scopes import Expr, outermost
from gpukit.diagnosis.spelling import target
from gpukit.diagnosis.trail import Step, Trail, follow
from gpukit.diagnosis.values import value
from gpukit.placement.looking import is_a, is_module, type_name
from gpukit.placement.parts import is_optimizer
from gpukit.source import patches
from gpukit.source.patches import Patch
from gpukit.source.units import called_name

_REPEATING = ast.For | ast.While | ast.ListComp | ast.GeneratorExp | ast.DictComp
_NEW = "A new layer always starts on the CPU: an earlier `.to()` does not reach it."


def model_trail(clash: Clash) -> Trail:
    """The part of the trail that follows a module or one of its weights; empty if it follows a loose tensor."""
    trail = clash.trail
    first = next((n for n, step in enumerate(trail) if live.is_model(step.value) or _is_registered(step)), None)
    if first is None or (live.is_data(trail[-1].value) and not any(map(_is_registered, trail))):
        return ()
    return trail[first:]


def _is_registered(step: Step) -> bool:
    return step.holder is not None and is_module(step.holder.owner) and not step.holder.is_missed


def live_model(trail: Trail, device: str) -> Any:
    """The largest live module on the trail that is wholly on a device."""
    program = trail[0].expr.program
    found = [step.value for step in trail if is_module(step.value) and program.devices(step.value) == {device}]
    return found[-1] if found else None


def in_forward(clash: Clash) -> Finding | None:
    """A layer that a method of a module makes as it runs."""
    trail = model_trail(clash)
    made = trail[-1].expr if trail else None
    if made is None or not isinstance(made.node, ast.Call) or not is_a(values.callee(made), type):
        return None
    scope = made.scope
    owner = scope.locals.get(scope.receiver or "")
    if (
        scope.name == "__init__"
        or not is_module(owner)
        or not (scope.now or (scope.caller and scope.caller.scope.now and scope.caller.scope.receiver))
    ):
        return None
    named = next((step for step in reversed(trail) if step.is_named), None)
    name = named.name if named else made.text
    guard = next((each for each in made.unit.ancestors(made.node) if isinstance(each, ast.If)), None)
    notes = [f"`{short(name)}` is made inside `{scope.name}`, in {label(made)}.", _NEW]
    is_trained = any(is_optimizer(each) for each in list(scope.globals.values()))
    if guard is None:
        notes.append("It is also made anew at every call, so it could never learn.")
    elif is_trained:
        notes.append("An optimizer that was made earlier does not know of it, and would not train it.")
    layer = live_model(trail, clash.device) or failed_layer(clash.program)
    changes = _hoisted(made, named, layer, owner, guard) if guard is None or is_trained else []
    if changes or guard is None:
        return Finding(Kind.LAYER_IN_FORWARD, name, made, notes, "make it once, in `__init__`.", changes)
    to = target(made, clash.expected, beside=clash.other, neighbourly=True)
    changes = [] if is_trained else patches.append(made.unit, made.node, to.move)
    advice = "make it in `__init__`." if is_trained else f"move it as it is made, with `{to.move}`."
    return Finding(Kind.LAYER_IN_FORWARD, name, made, notes, advice, changes)


def _hoisted(made: Expr, named: Step | None, layer: Any, owner: Any, guard: ast.If | None) -> list[Patch]:
    unit, scope, statement = made.unit, made.scope, made.statement
    setup = next((each for each in methods(owner, made) if each.name == "__init__"), None)
    text = _with_sizes(made, layer)
    in_loop = any(isinstance(each, _REPEATING) for each in unit.ancestors(made.node))
    if setup is None or not isinstance(setup.function, ast.FunctionDef) or text is None or in_loop:
        return []
    # Numbers read off this instance need not hold for another.
    built = list(made.program.calls(type_name(owner), scope))
    if text != made.text and len({call.node for call in built}) > 1:
        return []
    if text != made.text and any(
        isinstance(each, _REPEATING) for call in built for each in call.unit.ancestors(call.node)
    ):
        return []
    is_whole = isinstance(statement, ast.Assign) and statement.value is made.node
    if named and named.holder and is_whole:
        attribute = named.holder.name
        is_only = guard is not None and guard.body == [statement] and not guard.orelse
        if guard and not is_only:
            return []
        changes = [patches.delete(unit, guard or statement)]
        blank = [each for each in named.holder.assignments if each.target.scope.name == "__init__" and each.source]
        if blank and blank[0].source:
            return [*changes, patches.replace(setup.unit, blank[0].source.node, text)]
    else:
        attribute = named.name if named else called_name(made.node).lower()
        while live.attribute(owner, attribute) is not live.UNKNOWN or attribute in unit.index.attributes:
            attribute += "_layer" if not attribute.endswith("_layer") else "_"
        attribute += str(made.node.lineno) * (named is None and unit.text.count(called_name(made.node) + "(") > 2)  # type: ignore[attr-defined]
        changes = [patches.replace(unit, made.node, f"{scope.receiver}.{attribute}")]
    return [
        *changes,
        patches.insert_after(setup.unit, setup.function.body[-1], f"{setup.receiver}.{attribute} = {text}"),
    ]


def _with_sizes(made: Expr, layer: Any) -> str | None:
    """A layer's construction, with what only `forward` knows replaced by the numbers it came to."""
    assert isinstance(made.node, ast.Call)
    kind, node = values.callee(made), made.node
    is_stock = live.package(kind).startswith("torch") and type(layer) is kind
    names = list(inspect.signature(kind.__init__).parameters)[1:] if is_stock else []
    given: list[tuple[str, str, ast.expr]] = [
        (names[n] if n < len(names) else "", "", each) for n, each in enumerate(node.args)
    ]
    given += [(each.arg or "", f"{each.arg}=", each.value) for each in node.keywords]
    texts = []
    children = live.entries(layer) or {} if is_stock else {}
    for position, (name, prefix, argument) in enumerate(given):
        read = {each.id for each in ast.walk(argument) if isinstance(each, ast.Name)} - {made.scope.receiver}
        if not any(is_local(each, made.scope) for each in read):
            texts.append(prefix + made.at(argument).text)
            continue
        if position in children and type(children[position]) is values.callee(made.at(argument)):
            if (inner := _with_sizes(made.at(argument), children[position])) is None:
                return None
            texts.append(inner)
            continue
        known = live.attribute(layer, name) if is_stock else value(made.at(argument))
        if not (type(known) is int or (type(known) is tuple and all(type(each) is int for each in known))):
            return None
        texts.append(f"{prefix}{known}")
    return f"{made.at(node.func).text}({', '.join(texts)})"


def replaced(clash: Clash) -> Finding | None:
    """One part of a module is misplaced, and the rest is not."""
    step = next(filter(_is_registered, model_trail(clash)), None)
    if step is None:
        return None
    root, name = _root(step), full_name(step)
    made = step.binding.source if step.binding and step.binding.target.scope.name != "__init__" else _put_in(step)
    if made is None and (root is None or not _was_moved(root, clash)):
        return _partly_moved(clash, name, root)
    strays = len(clash.program.tensors_on(root.value, clash.device)) if root else 0
    is_all = strays <= max(len(clash.program.tensors(step.value)), 1)
    built = step.binding.target.scope.caller if step.binding and made is None else None
    if built and built.scope.name != "__init__" and root and step.holder and step.holder.owner is not root.value:
        made, is_all = built, True  # a wrapper, made around a layer that had moved
    where = f" in {label(made)}," if made else ""
    notes = [f"`{name}` was added{where} after the rest of the model had moved to {clash.expected}.", _NEW]
    if (
        made
        and (is_all or called_name(made.parent) == "append")
        and (live.is_model(value(made)) or (live.is_model(step.value) and value(made) is live.UNKNOWN))
    ):
        to = target(made, clash.expected)
        change = patches.append(made.unit, made.node, to.move)
        return Finding(Kind.LAYER_REPLACED, name, made, notes, f"move the new layer too, with `{to.move}`.", change)
    advice = f"move `{root.name if root else name}` again, now that it is complete."
    is_before = made is not None and clash.program.moment(made) < (clash.program.present(made.unit)[0], (0, 0))
    changes = move_again(root, clash, every_time=not is_before) if root else []
    return Finding(Kind.LAYER_REPLACED, name, made, notes, advice, changes)


def full_name(step: Step) -> str:
    """`net.encoder` for what a method of `net` calls `self.encoder`."""
    root = _root(step) if step.holder else None
    own = {id(each.value) for each in step.expr.program.tensors(step.value)} if root else set()
    for found in step.expr.program.tensors(root.value) if root else ():
        if root and id(found.value) in own and step.holder and f".{step.holder.name}" in found.steps:
            return root.name + "".join(found.steps[: found.steps.index(f".{step.holder.name}") + 1])
    return step.name


def _root(step: Step) -> Step | None:
    """The user's variable for the outermost module around a part."""
    node = step.expr.node
    start = step.expr if step.suffix else step.expr.at(getattr(node, "value", node))
    found = None
    for _ in range(12):
        first = follow(start, "")[0]
        node = start.node
        if isinstance(node, ast.Name) and first.binding and first.binding.how in ("argument", "loop"):
            found = first if node.id != start.scope.receiver and is_module(first.value) else found
            if first.binding.source is None:
                break
            start = first.binding.source
        elif isinstance(node, ast.Attribute | ast.Subscript) and is_module(value(start.at(node.value))):
            start = start.at(node.value)
        else:
            return first if is_module(first.value) else found
    return found


def _put_in(step: Step) -> Expr | None:
    """`model.classifier[6] = ...`, `model.layers.append(...)` or `layer.weight.data = ...`."""
    assert step.holder
    program = step.expr.program
    weights = [step.value, *(each.value for each in program.tensors(step.value))]
    for unit, variables in program.mentioning(r"(\]|\.\w+)\s*=|\.(append|insert|add_module)\(", step.expr.scope):
        stores = [node for node in unit.index.parents if isinstance(getattr(node, "ctx", None), ast.Store)]
        calls = [node.func for name in ("append", "insert", "add_module") for node in unit.index.calls.get(name, ())]
        for node in (each for each in stores + calls if isinstance(each, ast.Subscript | ast.Attribute)):
            if getattr(unit.function(node), "name", "") == "__init__":
                continue
            for run in program.runs(unit, variables, node.value):
                held = value(run)
                if (held is step.holder.owner or held is step.value) and (
                    node in calls or isinstance(node, ast.Subscript)
                ):
                    given = (each for each, _ in fillers(run, held))
                    return next((each for each in given if values.devices(each) == {live.CPU}), None)
                if node in stores and isinstance(node, ast.Attribute) and any(held is each for each in weights):
                    source = binding_of(run.at(node)).source
                    if source and values.devices(source) == {live.CPU}:
                        return source
    return _set_by_name(step)


def _set_by_name(step: Step) -> Expr | None:
    """`setattr(parent, name, Layer(...))`, as in a function that swaps every layer of some class."""
    assert step.holder
    for call in step.expr.program.calls("setattr", step.expr.scope):
        given = values.arguments(call)
        if len(given) == 3 and call.scope.name != "__init__" and usage.ran(call):
            made = follow(given[2], live.CPU)[-1].expr
            if values.callee(made) is type(step.value) and values.devices(made) == {live.CPU}:
                return made
    return None


def _was_moved(root: Step, clash: Clash) -> bool:
    """Whether the source moves this whole module."""
    source = root.binding.source if root.binding else None
    if source and any(values.destination(step.expr) for step in follow(source, "")):
        return True
    calls = (call for name in ("to", "cuda") for call in clash.program.calls(name, clash.site.scope))
    return any((moved := values.receiver(call)) and value(moved) is root.value and usage.ran(call) for call in calls)


def _partly_moved(clash: Clash, name: str, root: Step | None) -> Finding:
    if root is None:
        return Finding(Kind.MODEL_NOT_MOVED, name, None, [], f"move `{name}` to {clash.expected}.")
    part = next((step for step in clash.trail if _is_registered(step) and step.binding), None)
    made = root.binding.target if root.binding else None
    note = f"Only some parts of `{root.name}` were moved to {clash.expected}; `{name}` is not among them."
    source = (
        root.binding.source if root.binding and root.binding.how == "assignment" and not root.binding.path else None
    )
    move = moves.plan((root, Step(source, root.value)) if source else (root,), clash.request)
    changes = move.patches if move else move_again(root, clash)
    weights = (each.value for each in clash.program.tensors(root.value))
    first = next((each for each in weights if live.device(each) == clash.expected), None)
    other = ordering.move_of(first, root.expr, clash.expected)
    # Within `__init__`, the line that lacks a move says more than the line that has one.
    made = other if other and other.scope.name != "__init__" else part.binding.target if part and part.binding else made
    return Finding(Kind.MODEL_NOT_MOVED, name, made, [note], f"move the whole of `{root.name}`.", changes)


def move_again(root: Step, clash: Clash, *, every_time: bool = False) -> list[Patch]:
    """Move a module just before the statement that failed."""
    use = root.expr if root.binding is None or root.binding.target.scope.function else outermost(root.expr)
    made = root.binding.target if root.binding else None
    statement = usage.outer_statement(use, made)
    # In a loop that also swaps the layer, the move has to be repeated.
    stores = (each for each in ast.walk(statement) if isinstance(each, ast.Attribute | ast.Subscript))
    if every_time or any(isinstance(each.ctx, ast.Store) for each in stores if root.name in use.at(each).text):
        statement = use.statement
    to = target(use.at(statement), clash.expected)
    return [patches.insert_before(use.unit, statement, root.name + to.move)]


def not_moved(clash: Clash) -> Finding | None:
    trail = model_trail(clash)
    if not trail:
        return None
    move = moves.plan(trail, clash.request)
    name, made = subject(trail, move.index if move else None).name, origin(trail)
    notes = [f"`{short(name)}` is made in {label(made)}, and nothing moves it to {clash.expected} after that."]
    if is_only_read(trail[-1]):
        notes = [untraced(name, trail[-1], clash.device)]
    kind = Kind.MODEL_NOT_MOVED if clash.device == live.CPU else Kind.WRONG_GPU
    if called_name(made.node) == "deepcopy":
        kind = Kind.COPIED_BEFORE_MOVE
        notes = [
            f"`{name}` is a copy, made on {clash.device} in {label(made)}.",
            "Moving the original does not move its copies.",
        ]
    elif any(clash.program.mentioning(rf"\b{re.escape(name)}\.load_state_dict", clash.site.scope)):
        notes.append("`load_state_dict` copies values into a model, but leaves the model where it is.")
    elif "Loss" in type_name(live_model(trail, clash.device)):
        notes.append("A loss that holds weights has to be moved, like any other module.")
    notes.append(route(clash, name))
    advice = f"move `{short(name)}` to {clash.expected}"
    known = None if is_only_read(trail[-1]) else made
    if move:
        return Finding(kind, name, known, notes, f"{advice} {move.how}.", move.patches)
    step = subject(trail)
    if not (step.is_named and is_module(step.value) and step.binding and isinstance(step.expr.node, ast.Name)):
        return Finding(kind, name, known, notes, f"{advice}.")
    made = step.binding.target if step.binding.how == "assignment" else made
    return Finding(kind, name, made, notes, f"{advice} before it is used.", move_again(step, clash))
