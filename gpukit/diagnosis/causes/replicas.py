"""`nn.DataParallel`: it wants the model on its first GPU, and runs a replica on each, whose frames survive as text."""

import ast
import re
from typing import Any

import torch

from gpukit.diagnosis import listed_frames, live, values
from gpukit.diagnosis.bindings import parameters
from gpukit.diagnosis.causes.tensors import is_tensors_device, subject
from gpukit.diagnosis.clash import Clash, failed_layer, operands
from gpukit.diagnosis.findings import Finding, Kind, label, short
from gpukit.diagnosis.scopes import Expr, Program
from gpukit.diagnosis.trail import Trail, follow
from gpukit.diagnosis.values import value
from gpukit.placement.looking import is_a
from gpukit.source import patches
from gpukit.source.units import called_name

NOTE = "`DataParallel` runs a replica on each GPU, and copies only parameters and buffers to it."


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
    device, entered = f"cuda:{header[1]}", listed_frames.enter(program, message, wrapper)
    if not entered:
        return None
    top = entered[0]
    assert top.function
    for name in parameters(top.function):  # wherever the inputs were, the replica got its share on its own GPU
        if name != top.receiver and live.is_data(values.named(name, Expr(top.function, top))):
            top.locals = {**top.locals, name: live.Guess(device)}
            top.arguments.pop(name, None)
    program.values.clear()
    return device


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
