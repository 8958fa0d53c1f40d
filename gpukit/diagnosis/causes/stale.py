"""References and copies from before a move, which still lead to the old place."""

import ast
from typing import Any

from gpukit.diagnosis import live, moves, ordering, usage, values
from gpukit.diagnosis.bindings import bindings, is_local, parameters
from gpukit.diagnosis.causes.layers import live_model, model_trail
from gpukit.diagnosis.causes.tensors import subject
from gpukit.diagnosis.clash import Clash
from gpukit.diagnosis.findings import Finding, Kind, label
from gpukit.diagnosis.holders import holder
from gpukit.diagnosis.scopes import Expr, Program, outermost
from gpukit.diagnosis.trail import Step
from gpukit.diagnosis.values import value
from gpukit.placement import looking
from gpukit.placement.looking import is_module, is_tensor
from gpukit.placement.parts import is_optimizer
from gpukit.source import patches
from gpukit.source.patches import Patch
from gpukit.source.units import called_name, holds


def is_twin(program: Program, one: Any, other: Any) -> bool:
    """Whether two modules are separate copies of the same architecture."""
    if type(one) is not type(other) or one is other:
        return False
    ours, theirs = program.tensors(one), program.tensors(other)
    pairs = list(zip(ours, theirs, strict=False))[: live.SAMPLE]
    is_alike = all(
        a.steps == b.steps and looking.facts(a.value).shape == looking.facts(b.value).shape for a, b in pairs
    )
    return bool(pairs) and len(ours) == len(theirs) and is_alike and ours[0].value is not theirs[0].value


def trainers(program: Program, variables: Any, module: Any) -> list[str]:
    """The names of the optimizers that hold any of a module's parameters."""
    own = {id(each.value) for each in program.tensors(module)}
    optimizers = [(name, each) for name, each in list(variables.items()) if is_optimizer(each) and name[:1] != "_"]
    return [name for name, each in optimizers if any(id(one) in own for one in live.optimized(each))]


def _failing_code(program: Program) -> list[Expr]:
    """The names read by the functions on the stack, and by the top-level statement that called them."""
    regions = [each.at(each.scope.function or usage.outer_statement(each)) for each in program.running()]
    return [each.at(node) for each in regions for node in ast.walk(each.node) if isinstance(node, ast.Name)]


def stale_model(clash: Clash) -> Finding | None:
    """The code reaches a CPU model, while a twin on the GPU is the one that is meant."""
    trail, program = model_trail(clash), clash.program
    model = live_model(trail, clash.device) if trail else None
    at_top = [
        step
        for step in trail
        if isinstance(step.expr.node, ast.Name) and step.binding and not step.binding.target.scope.function
    ]
    if model is None or not at_top:
        return None
    step, variables = at_top[0], at_top[0].expr.scope.globals
    twins = [
        name
        for name, each in list(variables.items())
        if name[:1] != "_" and is_twin(program, model, each) and program.devices(each) == {clash.expected}
    ]
    twins.sort(key=lambda name: (name != step.name, not trainers(program, variables, variables[name])))
    assert step.binding
    top = outermost(clash.site)
    made = next(bindings(twins[0], top), None) if twins else None
    if made is None or made.source is None or program.moment(made.target) < program.moment(step.binding.target):
        return None
    twin = twins[0]
    # A teacher beside its student, or a target network, is used together with its twin and is simply not moved.
    reader = step.expr.scope
    is_own = reader.locals.get(reader.receiver or "") is variables[twin]
    beside = [each for each in ast.walk(reader.function or reader.unit.tree) if isinstance(each, ast.Name)]
    is_apart = (
        reader.function
        and not usage.runs_model(step.expr)
        and all(value(step.expr.at(each)) is not variables[twin] for each in beside)
    )
    if twin != step.name and _is_run(variables[twin], program) and not (is_own or is_apart):
        return None
    trained, also = trainers(program, variables, variables[twin]), trainers(program, variables, model)
    is_copy = any(getattr(node, "id", None) == step.name for node in ast.walk(made.source.node))
    is_used = usage.is_training(clash.site) or step.expr.scope.function is not None
    is_meant = (trained and is_used and not _steps(also, program)) or twin == step.name or is_own
    if not is_meant and not (is_copy and not also and (trained or values.destination(made.source))):
        return None
    return _stale(clash, step, twin, made.target, trained)


def _is_run(model: Any, program: Program) -> bool:
    return any(value(each) is model and usage.runs_model(each) for each in _failing_code(program))


def _steps(optimizers: list[str], program: Program) -> bool:
    return any(each.text in optimizers for each in _failing_code(program))


def _stale(clash: Clash, step: Step, twin: str, twin_made: Expr, trained: list[str]) -> Finding:
    assert step.binding
    use, name, made = step.expr, step.name, step.binding.target
    reader = use.scope.name
    is_captured = clash.program.moment(use) < clash.program.moment(twin_made)
    if is_captured:
        first = f"`{name}` was captured in {label(use)}, while it was still the model on {clash.device}."
        changes, advice = (
            _recaptured(clash, use, twin, twin_made),
            f"build it from `{twin}`, once that is on {clash.expected}.",
        )
    elif given := next((each for each, held in use.scope.locals.items() if held is use.scope.globals[twin]), None):
        first = f"`{reader}` has the model as `{given}`, but reads the global `{name}`, made in {label(made)}."
        changes, advice = _renamed(use, use.scope.function or use.node, given), f"use `{given}` here."
    elif reader:
        first = f"`{reader}` reads the global `{name}`, made in {label(made)}."
        changes, advice = _as_argument(use, twin, twin_made), f"pass the model to `{reader}` as an argument."
    else:
        first = f"`{name}`, made in {label(made)}, was never moved."
        changes, advice = _renamed(use, usage.outer_statement(use), twin), f"use `{twin}` here."
    if not changes and not is_captured and reader and not _was_called_before(use, twin_made):
        assert use.scope.function
        changes, advice = _renamed(use, use.scope.function, twin), f"use `{twin}` here."
    if twin == name:
        second = f"Since {label(twin_made)}, `{twin}` is another model, on {clash.expected}"
    else:
        is_copy = any(getattr(node, "id", None) == name for node in ast.walk(twin_made.statement))
        second = f"Its {'copy' if is_copy else 'twin'} `{twin}` is on {clash.expected}"
    second += f", and that is the one `{trained[0]}` trains." if trained else "."
    return Finding(Kind.STALE_REFERENCE, name, made, [first, second], advice, changes)


def _renamed(use: Expr, within: ast.AST, name: str) -> list[Patch]:
    return [patches.replace(use.unit, node, name) for node in use.unit.index.names[use.text] if holds(within, node)]


def _was_called_before(use: Expr, made: Expr) -> bool:
    program = use.program
    calls = program.calls(use.scope.name, use.scope)
    return any(program.moment(call) < program.moment(made) for call in calls)


def _as_argument(use: Expr, twin: str, twin_made: Expr) -> list[Patch]:
    """Give a function a first parameter for the model, and each of its calls the model that it means."""
    function, program, name = use.scope.function, use.program, use.text
    if not isinstance(function, ast.FunctionDef) or not isinstance(use.unit.parent(function), ast.Module):
        return []
    changes = [patches.first_argument(use.unit, function, name)]
    for unit, variables in program.mentioning(rf"\b{function.name}\b", use.scope):
        for node in unit.index.names.get(function.name, ()):
            run = next(program.runs(unit, variables, node))
            if is_local(node.id, run.scope) or value(run) is not use.scope.globals.get(node.id):
                continue
            call = run.parent
            if not isinstance(call, ast.Call) or call.func is not node:
                return []  # handed to something that calls it with a signature of its own
            is_early = program.moment(run) < program.moment(twin_made)
            on_cpu = {each for given in values.arguments(run.at(call)) for each in values.devices(given)} == {live.CPU}
            if is_local(twin, run.scope) or (is_early and run.scope.function and not _only_early(run, twin_made)):
                return []
            changes.append(
                patches.first_argument(unit, call, name if is_early or (on_cpu and usage.ran(run)) else twin)
            )
    return changes


def _only_early(run: Expr, made: Expr) -> bool:
    program = run.program
    return all(
        program.moment(each) < program.moment(made) for each in program.runs(run.unit, run.scope.globals, run.node)
    )


def _recaptured(clash: Clash, use: Expr, twin: str, twin_made: Expr) -> list[Patch]:
    """Repeat, after the twin is made, the statement that captured the old model."""
    statement = use.statement
    default = next((step for step in clash.trail if step.binding and step.binding.how == "default"), None)
    if default and (caller := default.expr.scope.caller) and isinstance(caller.node, ast.Call):
        return patches.set_keyword(caller.unit, caller.node, default.name, twin)
    if not isinstance(statement, ast.Assign) or use.scope.function or not isinstance(statement.targets[0], ast.Name):
        return []
    source, first = use.unit.source(statement), use.unit.offset((statement.lineno, statement.col_offset))
    for node in sorted(
        (n for n in use.unit.index.names[use.text] if holds(statement.value, n)), key=lambda n: -n.col_offset
    ):
        at = use.unit.offset((node.lineno, node.col_offset)) - first
        source = source[:at] + twin + source[at + len(use.text) :]
    top = outermost(clash.site)
    changes = [patches.insert_before(top.unit, usage.outer_statement(top, twin_made), source)]
    return changes + [patches.delete(use.unit, statement)] * ordering.is_unused_so_far(use.at(statement))


def template_closure(clash: Clash) -> Finding | None:
    """`deepcopy` copies a module's layers but not its functions, which go on calling the original's."""
    for inner, outer in zip(clash.program.stack[1:], clash.program.stack, strict=False):
        call, owner = inner.caller, outer.locals.get(outer.receiver or "")
        node = getattr(call.node, "func", None) if call else None
        if call is None or not is_module(owner) or not isinstance(node, ast.Attribute) or inner.receiver:
            continue
        captured = [each for each in inner.locals.values() if is_module(each) and each is not owner]
        is_held = value(call.at(node.value)) is owner and clash.program.devices(owner) == {clash.expected}
        own = {id(each.value) for each in clash.program.tensors(owner)}
        strays = [each for each in captured if any(id(found.value) not in own for found in clash.program.tensors(each))]
        made = next(iter(holder(owner, node.attr, call).assignments), None)
        if not is_held or not strays or made is None or made.source is None or not model_trail(clash):
            continue
        name = call.at(node).text
        notes = [
            f"`{name}` is a function, made in {label(made.target)}, that holds on to the layers it was made with.",
            "This module is a copy, but a function is not copied: it still calls the original's layers.",
        ]
        advice = "look the layer up on `self` at each call."
        return Finding(
            Kind.STALE_REFERENCE, name, made.target, notes, advice, _unbound(made.target, made.source, node.attr)
        )
    return None


def _unbound(made: Expr, source: Expr, attribute: str) -> list[Patch]:
    """Turn a stored lambda into a method, or repeat the stored expression at each use."""
    unit, scope, node = made.unit, made.scope, source.node
    own = parameters(node).keys() if isinstance(node, ast.Lambda) else set()
    read = {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} - {scope.receiver, *own}
    if scope.function is None or any(is_local(name, scope) for name in read):
        return []
    changes = [patches.delete(unit, made.statement)]
    if isinstance(node, ast.Lambda):
        head = f"def {attribute}({', '.join(filter(None, [scope.receiver, ast.unparse(node.args)]))}):"
        return [*changes, patches.add_method(unit, scope.function, head, f"\treturn {source.at(node.body).text}")]
    readings = [each for each in unit.index.attributes[attribute] if isinstance(each.ctx, ast.Load)]
    return changes + [patches.replace(unit, each, source.text) for each in readings]


def early_copy(clash: Clash) -> Finding | None:
    """Tensors, such as a running average, that were copied from a model before it moved."""
    trail = clash.trail
    index = next((n for n, step in enumerate(trail) if n and is_module(step.value)), None)
    if index is None or clash.program.devices(trail[index].value) != {clash.expected}:
        return None
    model, taken = trail[index].value, trail[index].expr
    moved = (n for n, step in enumerate(trail[:index]) if n and values.devices(step.expr) == {clash.expected})
    name = subject(trail[: next(moved, index)]).name
    notes = [f"`{name}` was copied from the model in {label(taken)}, while the model was on {clash.device}."]
    move = ordering.move_of(model, taken, clash.expected)
    if move is None:
        return None
    notes.append(f"The model moved in {label(move)}; its copies did not.")
    changes = ordering.reordered(move, outermost(taken))
    return Finding(
        Kind.COPIED_BEFORE_MOVE, name, outermost(taken), notes, "move the model first, and copy it afterwards.", changes
    )


def unused_copy(clash: Clash) -> Finding | None:
    """`x_gpu = x.to(device)`, and then `x` is used all the same."""
    for step in moves.trimmed(clash.trail):
        use = step.expr
        is_variable = isinstance(use.node, ast.Name) and is_tensor(step.value) and not usage.is_mutated(use)
        if is_variable and (made := _moved_copy(step, clash.expected)):
            note = f"Its copy `{made.text}`, made in {label(made)}, is on {clash.expected}; the original stayed."
            change = patches.replace(use.unit, use.node, made.text)
            return Finding(Kind.STALE_REFERENCE, step.name, made, [note], f"use `{made.text}` here.", [change])
    return None


def _moved_copy(step: Step, device: str) -> Expr | None:
    """The variable beside this one that was made by moving it."""
    scope = step.expr.scope
    for name, held in list((scope.locals if scope.function else scope.globals).items()):
        if is_tensor(held) and name[:1] != "_" and live.device(held) == device:
            made = next(bindings(name, step.expr), None)
            move = made.source if made and not made.path else None
            source = values.receiver(move) if move and called_name(move.node) in ("to", "cuda") else None
            if made and source and source.text == step.name and value(source) is step.value:
                return made.target
    return None
