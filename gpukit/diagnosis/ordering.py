"""Mistakes of order: find the statement that moves a model, and put it before another."""

import ast
from typing import Any

from gpukit.diagnosis import usage, values
from gpukit.diagnosis.bindings import Binding, bindings, uses
from gpukit.diagnosis.scopes import Expr
from gpukit.diagnosis.spelling import target
from gpukit.diagnosis.values import unchained, value
from gpukit.placement.looking import is_module
from gpukit.source import patches
from gpukit.source.patches import Patch


def move_of(model: Any, near: Expr, device: str) -> Expr | None:
    """The latest call that took a live module, or a module with the given tensor, to a device."""
    program = near.program
    wanted = {id(each.value) for each in program.tensors(model)} if is_module(model) else {id(model)}
    found = []
    for name in ("to", "cuda"):
        for call in program.calls(name, near.scope):
            moved = None if isinstance(unchained(call).node, ast.Call) else value(unchained(call))
            is_move = is_module(moved) and values.destination(call) == device and program.has_run(call, loops=True)
            if (
                is_move
                and not values.is_skipped(call)
                and any(id(each.value) in wanted for each in program.tensors(moved))
            ):
                found.append(call)
                break
    return max(found, key=program.moment, default=None)


def readings(assignment: Expr) -> list[Expr]:
    """The uses of the variable that an assignment binds."""
    variable = getattr(assignment.node, "targets", [None])[0]
    return list(uses(Binding("other", assignment.at(variable)))) if isinstance(variable, ast.Name) else []


def is_unused_so_far(assignment: Expr) -> bool:
    """Whether a statement binds one variable, which no code that ran has read."""
    is_simple = isinstance(getattr(assignment.node, "targets", [None])[0], ast.Name)
    return is_simple and not any(map(usage.ran, readings(assignment)))


def reordered(move: Expr, early: Expr) -> list[Patch]:
    """Make a model's move happen before a statement that now precedes it."""
    model, destination = unchained(move), values.destination(move)
    statement = usage.outer_statement(early) if early.scope.function is None else early.statement
    before = early.at(statement)
    root = next(node for node in ast.walk(model.node) if isinstance(node, ast.Name))
    if values.named(root.id, before) is not value(model.at(root)) or next(bindings(root.id, before), None) is None:
        return []
    if type(destination) is not str or _runs_between(model.at(root), before, move):
        return []
    to = target(before, destination)
    given = values.device_argument(move)
    is_known = given is None or all(
        next(bindings(n.id, before), None) for n in ast.walk(given.node) if isinstance(n, ast.Name)
    )
    whole = move.statement
    is_plain = getattr(whole, "value", None) is move.node and move.scope.function is early.scope.function
    is_plain = is_plain and (
        isinstance(whole, ast.Expr) or move.at(getattr(whole, "targets", [whole])[0]).text == model.text
    )
    if is_plain and is_known and not isinstance(move.unit.parent(whole), ast.If):
        return [patches.insert_before(before.unit, statement, move.at(whole).text), patches.delete(move.unit, whole)]
    if to.early and is_plain and is_unused_so_far(before):
        return [patches.delete(before.unit, statement), patches.insert_after(move.unit, whole, before.text)]
    return [patches.insert_before(before.unit, statement, model.text + to.move)]


def _runs_between(model: Expr, first: Expr, last: Expr) -> bool:
    """Whether the model is run between two places, and so was meant to be where it was."""
    made, program = next(bindings(model.text, first), None), model.program
    between = (
        (use for use in uses(made) if program.moment(first) < program.moment(use) < program.moment(last))
        if made
        else ()
    )
    return any(usage.runs_model(use) for use in between if use.statement is not first.node)
