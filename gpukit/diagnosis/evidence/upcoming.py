"""Mismatches that have not happened yet, but that the lines after a failing one would meet."""

import ast
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch

from gpukit.diagnosis.evidence import live, usage, values
from gpukit.diagnosis.evidence.clash import Clash, operands
from gpukit.diagnosis.evidence.live import CPU
from gpukit.diagnosis.evidence.scopes import Expr
from gpukit.diagnosis.evidence.trail import follow
from gpukit.diagnosis.evidence.values import devices, value
from gpukit.placement.looking import is_a
from gpukit.source.units import called_name, start

_LOOKAHEAD = 400


def later_operations(running: Expr, kinds: Any) -> Iterator[Expr]:
    """The operations of a function or cell from its running statement on, but for those that it will skip."""
    unit, function, first = running.unit, running.scope.function, start(running.statement)
    nodes = (node for node in ast.walk(function or unit.tree) if isinstance(node, kinds) and start(node) >= first)
    for site in map(running.at, islice(nodes, _LOOKAHEAD)):
        if unit.function(site.node) is function and not values.is_skipped(site, running):
            yield site


def upcoming_clashes(clash: Clash) -> Iterator[Clash]:
    """Operations from the failing one on that, by the source, mix devices where PyTorch allows no mix."""
    frames = {each.node: each for each in reversed(clash.program.running())}  # a recursion counts once
    for running in reversed(frames.values()) if clash.device == CPU else ():
        for site in filter(_is_strict, later_operations(running, ast.Call | ast.BinOp | ast.Compare)):
            given = operands(site)
            other = next((each for each in given if devices(each) == {clash.expected}), None)
            for use in filter(_is_stray, given) if other else ():
                if use != clash.use and values.destination((trail := follow(use, CPU))[-1].expr) is None:
                    yield Clash(site, trail, CPU, clash.expected, other)


def _is_stray(use: Expr) -> bool:
    is_on_cpu = live.is_data(value(use)) and devices(use) == {CPU}
    return is_on_cpu and not live.is_scalar(value(use)) and not usage.is_ctc_length(use)


def _is_strict(site: Expr) -> bool:
    if not isinstance(site.node, ast.Call):
        return True
    function = values.callee(site)
    if is_a(function, torch.nn.DataParallel, torch.nn.CTCLoss) or function is torch.nn.functional.ctc_loss:
        return False
    if live.is_model(function) and (scope := values.entered(site)) and scope.function:
        moves_input = any(called_name(node) in ("to", "cuda", "cpu", "numpy") for node in ast.walk(scope.function))
        return len(site.node.args) == 1 and not site.node.keywords and not moves_input
    is_joining = called_name(site.node) in ("cat", "stack", "eq", "where", "matmul")
    return live.is_model(function) or is_joining or live.package(function) == "torch.nn.functional"
