"""Moves that were written but did nothing: the result was dropped, or the method never called."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from types import BuiltinMethodType, MethodType
from typing import Any

from gpukit.diagnosis import live, moves, usage, values
from gpukit.diagnosis.bindings import bindings, is_local
from gpukit.diagnosis.causes.tensors import not_moved
from gpukit.diagnosis.clash import Clash
from gpukit.diagnosis.findings import Finding, Kind, label, short
from gpukit.diagnosis.scopes import Expr, Program
from gpukit.diagnosis.trail import Step, follow, last_named
from gpukit.diagnosis.values import unchained, value
from gpukit.placement.looking import is_module, is_tensor
from gpukit.source import patches
from gpukit.source.patches import Patch
from gpukit.source.units import called_name

_COPY = "A tensor's `.to()` and `.cuda()` return a moved copy; only modules move in place."


def _idle_moves(clash: Clash) -> Iterator[Expr]:
    """Statements such as `x.to(device)` and `net.cuda`, and `v = v.to(device)` as a loop's last word."""
    for unit, variables in clash.program.mentioning(r"\.(to|cuda)\b", clash.site.scope):
        for method in reversed([*unit.index.attributes.get("to", ()), *unit.index.attributes.get("cuda", ())]):
            node = parent if isinstance(parent := unit.parent(method), ast.Call) and parent.func is method else method
            statement = unit.statement(node)
            whole = getattr(statement, "value", None)
            is_bare = isinstance(statement, ast.Expr) and node in getattr(whole, "elts", [whole])
            loop = unit.parent(statement)
            is_last = isinstance(statement, ast.Assign) and isinstance(loop, ast.For) and loop.body == [statement]
            if is_bare or (is_last and whole is node and isinstance(statement.targets[0], ast.Name)):  # type: ignore[attr-defined]
                yield from (run for run in clash.program.runs(unit, variables, node) if usage.ran(run))


def _object(move: Expr) -> Expr:
    node = move.node
    return unchained(move) if isinstance(node, ast.Call) else move.at(getattr(node, "value", node))


def _is_about(moved: Expr, step: Step) -> bool:
    if step.binding and isinstance(moved.node, ast.Name):
        found = next(bindings(moved.node.id, moved), None)
        if found and found.target.node is step.binding.target.node:
            return True
    is_live = is_tensor(step.value) or is_module(step.value)
    return (is_live and value(moved) is step.value) or (moved.text == step.name and moved.scope is step.expr.scope)


def discarded(clash: Clash) -> Finding | None:
    trail = moves.trimmed(clash.trail)
    for move in _idle_moves(clash):
        moved = _object(move)
        step = next((step for step in trail if _is_about(moved, step)), None)
        if not isinstance(move.node, ast.Call):
            if step:
                change = patches.surround(
                    move.unit, move.node, "" if live.is_model(step.value) else f"{moved.text} = ", "()"
                )
                note = f"`{move.text}` in {label(move)} has no brackets, so it is never called."
                return Finding(Kind.MOVE_NOT_CALLED, step.name, move, [note], f"call it: `{move.text}()`.", change)
        elif values.destination(move) == clash.expected and not live.is_model(value(moved)):
            finding = _through_loop(clash, move, moved) or (_dropped(clash, move, moved, step) if step else None)
            if finding:
                return finding
    return None


def _dropped(clash: Clash, move: Expr, moved: Expr, step: Step) -> Finding | None:
    notes = [f"`{short(move.text)}` in {label(move)} makes a copy on {clash.expected}, and drops it.", _COPY]
    is_elsewhere = moved.scope.function is not None and moved.scope.now is None and isinstance(moved.node, ast.Name)
    is_on_trail = any(each.expr.scope is moved.scope for each in clash.trail)
    if (is_elsewhere and not is_on_trail) or moves.is_trainable(step) or isinstance(move.statement, ast.Assign):
        return replace(not_moved(clash), kind=Kind.MOVE_DISCARDED, notes=notes, origin=move)
    changes = [patch for statement in usage.block_of(move) for patch in _kept(move.at(statement), move)]
    advice = f"keep the result: `{moved.text} = {short(move.text)}`."
    return Finding(Kind.MOVE_DISCARDED, step.name, move, notes, advice, changes)


def _kept(statement: Expr, sure: Expr) -> list[Patch]:
    """Assign the results of a statement that is nothing but moves of tensors."""
    if not isinstance(statement.node, ast.Expr):
        return []
    calls = [statement.at(each) for each in getattr(statement.node.value, "elts", [statement.node.value])]
    for call in calls:
        moved = unchained(call)
        is_place = isinstance(moved.node, ast.Name | ast.Attribute | ast.Subscript) and moved != call
        is_tensor_move = values.destination(call) not in (None, live.CPU) and live.is_data(value(moved))
        if not is_place or not (is_tensor_move or call == sure) or live.tensor_field(value(moved), "requires_grad"):
            return []
    return patches.surround(statement.unit, statement.node, f"{', '.join(unchained(c).text for c in calls)} = ", "")


def _through_loop(clash: Clash, move: Expr, moved: Expr) -> Finding | None:
    """`for v in batch.values(): v = v.to(device)` moves only the loop's variable."""
    loop = next(bindings(moved.node.id, moved), None) if isinstance(moved.node, ast.Name) else None
    statement = move.unit.parent(move.statement)
    if loop is None or loop.source is None or not isinstance(statement, ast.For) or statement.body != [move.statement]:
        return None
    over = values.receiver(loop.source) or loop.source
    members = [over.at(each) for each in getattr(over.node, "elts", [over.node])]
    step = next(
        (step for step in clash.trail for each in members if _is_about(each, step) or value(each) is step.value), None
    )
    if step is None or loop.how != "loop":
        return None
    assert isinstance(move.node, ast.Call)
    suffix = move.text.removeprefix(moved.text)
    if isinstance(over.node, ast.List | ast.Tuple):
        text = f"{', '.join(each.text for each in members)} = {', '.join(each.text + suffix for each in members)}"
    elif called_name(loop.source.node) in ("items", "values"):
        text = f"{over.text} = {{key: {move.text} for key, {moved.text} in {over.text}.items()}}"
    else:
        text = f"{over.text} = [{move.text} for {moved.text} in {over.text}]"
    notes = [
        f"The loop in {label(loop.target)} moves only its own variable `{moved.text}`; `{step.name}` stays as it was.",
        _COPY,
    ]
    if not all(map(_can_be_set, members)) or (over.scope is not step.expr.scope and over.scope.function):
        return replace(not_moved(clash), kind=Kind.MOVE_DISCARDED, notes=notes, origin=move)
    change = patches.replace(move.unit, statement, text)
    return Finding(Kind.MOVE_DISCARDED, step.name, move, notes, "keep the moved copies.", [change])


def _can_be_set(expr: Expr) -> bool:
    """Assigning to an outer variable inside a function would make it a new, local one."""
    if isinstance(expr.node, ast.Name):
        return expr.scope.function is None or is_local(expr.node.id, expr.scope)
    return isinstance(expr.node, ast.Attribute)


def _is_uncalled(held: Any) -> bool:
    if type(held) is not MethodType and type(held) is not BuiltinMethodType:
        return False
    return held.__name__ in ("cuda", "cpu") and (is_tensor(held.__self__) or is_module(held.__self__))


def never_called(program: Program) -> Finding | None:
    """A value that is the method `.cuda` itself."""
    for running in program.running():
        for node in ast.walk(running.node.iter if isinstance(running.node, ast.For) else running.node):
            use = running.at(node)
            if isinstance(node, ast.Name | ast.Attribute | ast.Call | ast.Subscript) and (found := _method_behind(use)):
                method, name = found
                assert isinstance(method.node, ast.Attribute)
                block = [each for part in usage.block_of(method) for each in ast.walk(part)]
                alike = [each for each in block if isinstance(each, ast.Attribute) and _is_bare_method(method.at(each))]
                return Finding(
                    Kind.MOVE_NOT_CALLED,
                    name,
                    method,
                    [f"`{short(method.text)}` in {label(method)} has no brackets, so it is never called."],
                    f"call it: `.{method.node.attr}()`.",
                    [patch for each in [method.node, *alike] for patch in patches.append(method.unit, each, "()")],
                    message=f"`{short(name)}` is the method `.{method.node.attr}` itself, not its result.",
                    site=use if running == program.site else program.site,
                )
    return None


def _is_bare_method(expr: Expr) -> bool:
    node = expr.node
    if (
        not isinstance(node, ast.Attribute)
        or node.attr not in ("cuda", "cpu")
        or getattr(expr.parent, "func", None) is node
    ):
        return False
    owner = value(expr.at(node.value))
    is_unknown = owner is live.UNKNOWN and "torch" not in expr.text
    return live.is_data(owner) or live.is_model(owner) or is_unknown


def _method_behind(use: Expr) -> tuple[Expr, str] | None:
    if _is_bare_method(use):
        return use, use.text
    held = value(use)
    if (
        getattr(use.parent, "func", None) is use.node
        and isinstance(use.node, ast.Attribute)
        and use.node.attr in ("cuda", "cpu")
    ):
        return None
    if not _is_uncalled(held) and not (held is live.UNKNOWN and isinstance(use.node, ast.Call)):
        return None
    trail = follow(use, live.CPU)
    for index, step in enumerate(trail):
        if _is_bare_method(step.expr):
            return step.expr, last_named(trail[:index] or trail).name
    return None
