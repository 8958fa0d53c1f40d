"""`nn.DataParallel`: it wants the model on its first GPU, and runs a replica on each, whose frames survive as text."""

import ast
import re
from collections.abc import Iterator
from typing import Any

import torch

from gpukit.diagnosis import live, values
from gpukit.diagnosis.bindings import parameters
from gpukit.diagnosis.causes.tensors import is_tensors_device, subject
from gpukit.diagnosis.clash import Clash, failed_layer, operands
from gpukit.diagnosis.findings import Finding, Kind, label, short
from gpukit.diagnosis.holders import methods
from gpukit.diagnosis.scopes import Expr, Program, Scope, bind
from gpukit.diagnosis.trail import Trail, follow
from gpukit.diagnosis.values import value
from gpukit.placement.authorship import is_users_file
from gpukit.placement.looking import is_a, is_module
from gpukit.source import patches
from gpukit.source.units import called_name, end, start

NOTE = "`DataParallel` runs a replica on each GPU, and copies only parameters and buffers to it."
_FRAME = re.compile(r'^  File "(.*)", line \d+, in (\w+)\n    (.*)\n(?:    ( *)([~^]+)\n)?', re.MULTILINE)


def _wrapper(program: Program) -> Any:
    layer = failed_layer(program)
    return layer if is_a(layer, torch.nn.DataParallel) else None


def off_the_first_gpu(program: Program, message: str) -> Finding | Clash | None:
    """The model is on another GPU than `device_ids[0]`. If that one is not listed at all, the model has to move."""
    named = re.search(r"on device (cuda:\d+) \(device_ids\[0\]\) but found one of them on device: (cuda:\d+)", message)
    wrapper, site = _wrapper(program), program.site
    use = next((each for each in operands(site) if value(each) is wrapper), None) if wrapper is not None else None
    if named is None or use is None:
        return None
    first, found = named.groups()
    trail, listed = follow(use, found), live.attribute(wrapper, "device_ids")
    index = int(found.partition(":")[2])
    if index not in listed or program.devices(wrapper) != {found}:
        return Clash(site, trail, found, first, None)
    moves = [step.expr for step in trail]
    made = next((each for each in map(values.unchained, moves) if called_name(each.node) == "DataParallel"), None)
    order, name, changes = str([index, *(each for each in listed if each != index)]), subject(trail).name, []
    if made and isinstance(made.node, ast.Call) and len(made.node.args) == 1:
        changes = patches.set_keyword(made.unit, made.node, "device_ids", order)
    return Finding(
        Kind.WRONG_GPU,
        name,
        made or trail[-1].expr,
        [f"`DataParallel`{f', in {label(made)},' if made else ''} keeps the weights on the first of its `device_ids`."],
        f"list {found} first, with `device_ids={order}`.",
        changes,
        message=f"`{short(name)}` is on {found}, but its first GPU is {first}.",
        site=use,
        device=found,
        expected=first,
    )


def enter_replica(program: Program, message: str) -> str | None:
    """Put the user's frames in a replica's error on the stack. Returns the replica's GPU, if they were all found."""
    header, wrapper = re.match(r"Caught \w+ in replica \d+ on device (\d+)", message), _wrapper(program)
    if header is None or wrapper is None:
        return None
    device, outer, entered = f"cuda:{header[1]}", program.site, []
    for filename, name, text, margin, marks in _FRAME.findall(message):
        if is_users_file(filename):
            found = ((each, _marked(each, text, margin, marks)) for each in _scopes(wrapper, outer, name))
            scope, node = next((pair for pair in found if pair[1]), (None, None))
            if scope is None or node is None:
                return None
            scope.now, outer = node, Expr(node, scope)
            entered.append(scope)
    if not entered:
        return None
    top = entered[0]
    assert top.function
    for name in parameters(top.function):  # wherever the inputs were, the replica got its share on its own GPU
        if name != top.receiver and live.is_data(values.named(name, Expr(top.function, top))):
            top.locals = {**top.locals, name: live.Guess(device)}
            top.arguments.pop(name, None)
    program.stack += entered
    program.below.clear()
    program.values.clear()
    return device


def _scopes(wrapper: Any, caller: Expr, name: str) -> Iterator[Scope]:
    """The runs that a frame of this name may be: the one that the caller's line starts, or any submodule's."""
    if (scope := values.entered(caller)) and scope.name == name:
        yield scope
    pending = [wrapper]
    for module in pending:
        yield from (bind(each, caller) for each in methods(module, caller) if each.name == name)
        pending += [each for each in live.registered(module).values() if is_module(each) and each not in pending]


def _marked(scope: Scope, text: str, margin: str, marks: str) -> ast.AST | None:
    """The expression that a traceback underlines on a line with this text. With no marks, it is the whole line's."""
    assert scope.function
    lines = scope.unit.lines
    nodes = [each for each in ast.walk(scope.function) if isinstance(each, ast.expr | ast.stmt)]
    nodes = [each for each in nodes if lines[each.lineno - 1].strip() == text.strip()]
    if not nodes or not marks:
        return getattr(nodes[0], "value", nodes[0]) if nodes else None
    line = lines[nodes[0].lineno - 1]
    left = len(line) - len(line.lstrip()) + len(margin)
    starting = [each for each in nodes if isinstance(each, ast.expr) and scope.unit.column(start(each)) == left]
    exact = (each for each in starting if scope.unit.column(end(each)) == left + len(marks))
    return next(exact, starting[0] if starting else None)


def tied_to_one_gpu(site: Expr, device: str, replica: str) -> Clash | None:
    """The operand that did not follow the replica. The live weights are on the first GPU too, but they did."""
    given = operands(site)
    for use in given:
        trail = follow(use, device)
        if device in values.devices(use) and _is_tied(trail):
            return Clash(site, trail, device, replica, next((each for each in given if each != use), None))
    return None


def _is_tied(trail: Trail) -> bool:
    last = trail[-1].expr
    chosen = values.device_argument(last)
    if any(step.holder and step.holder.is_missed for step in trail):
        return True
    if live.is_model(trail[-1].value) or any(step.holder for step in trail):
        return False
    return last.scope.function is None or (chosen is not None and not is_tensors_device(chosen))
