"""Which variables share their memory. A moved copy shares it no longer, which matters if one of them changes."""

import ast
from collections.abc import Iterator
from itertools import islice
from types import ModuleType

from gpukit.diagnosis.evidence import usage, values
from gpukit.diagnosis.evidence import vocabulary as words
from gpukit.diagnosis.evidence.bindings import Binding, bindings, uses
from gpukit.diagnosis.evidence.live import is_model
from gpukit.diagnosis.evidence.scopes import SEARCHED_CELLS, Expr
from gpukit.diagnosis.evidence.values import value
from gpukit.placement.looking import is_a
from gpukit.source.units import called_name, start

_DEPTH = 4


def is_aliased(expr: Expr, stored: Binding | None = None) -> bool:
    """Whether an expression is a variable or a view of one, and that memory, or `stored`, is changed in place later."""
    shared = list(_sources(expr))
    return any(is_changed(each, expr) for each in [*shared, stored] if shared and each)


def has_changing_alias(variable: Expr) -> bool:
    """Whether rebinding a variable to a moved copy would part it from another that shares a later change."""
    shared = list(_sources(variable))
    has_others = len(shared) > 1 or any(_views(use) for each in shared for use in _readings(each) if usage.ran(use))
    return has_others and is_aliased(variable)


def is_changed(binding: Binding, after: Expr, depth: int = 0) -> bool:
    """Whether a variable or attribute, or a view of it, is changed in place after an expression, or in a function."""
    for use in _readings(binding):
        is_mutated = usage.is_mutated(use) or any(map(usage.is_mutated, usage.passed_on(use) or ()))
        if is_mutated and _is_later(use, after):
            return True
        if depth < _DEPTH and any(is_changed(each, after, depth + 1) for each in _views(use)):
            return True
    return False


def _sources(expr: Expr, depth: int = 0) -> Iterator[Binding]:
    """The variables whose memory an expression shares, nearest first."""
    node = expr.node
    if isinstance(node, ast.Call) and called_name(node) in words.VIEWS:
        inner = values.receiver(expr)
        inner = inner if inner and not is_a(value(inner), ModuleType) else next(iter(values.arguments(expr)), None)
        yield from _sources(inner, depth) if inner else ()
    elif isinstance(node, ast.Subscript) or (isinstance(node, ast.Attribute) and node.attr in words.VIEWS):
        yield from _sources(expr.at(node.value), depth)
    elif isinstance(node, ast.Attribute):
        yield Binding("other", expr)
    elif isinstance(node, ast.Name) and not is_model(value(expr)) and (made := next(bindings(node.id, expr), None)):
        yield made
        if made.source and made.how != "loop" and depth < _DEPTH:
            yield from _sources(made.source, depth + 1)


def _views(use: Expr) -> list[Binding]:
    """The variables that are given this value as it is, or a view of it."""
    links = list(usage.chain(use))
    is_view = all(each.node.attr in words.VIEWS for each in links[1:] if isinstance(each.node, ast.Attribute))
    return usage.stored_in(links[-1]) if is_view else []


def _readings(binding: Binding) -> list[Expr]:
    made, program = binding.target, binding.target.program
    if not isinstance(made.node, ast.Attribute):
        return list(islice(uses(binding, updates=True), SEARCHED_CELLS))
    named = (
        run
        for unit, variables in program.mentioning(rf"\.{made.node.attr}\b", made.scope)
        for node in unit.index.attributes.get(made.node.attr, ())
        if isinstance(node.ctx, ast.Load) or isinstance(unit.parent(node), ast.AugAssign)
        for run in islice(program.runs(unit, variables, node), 1)
    )
    return list(islice(named, SEARCHED_CELLS))


def _is_later(use: Expr, after: Expr) -> bool:
    if use.scope.function is after.scope.function and use.unit is after.unit:
        return start(use.node) > start(after.node)
    is_elsewhere = use.scope.function is not None and use.scope.function is not after.scope.function
    return is_elsewhere or use.program.moment(use) > use.program.moment(after)
