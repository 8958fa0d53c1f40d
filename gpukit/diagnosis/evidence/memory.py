"""Which variables keep a GPU's memory in use."""

import ast
import inspect
import re
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch

from gpukit.diagnosis.evidence import live
from gpukit.diagnosis.evidence.holders import fillers
from gpukit.diagnosis.evidence.scopes import Expr, Program
from gpukit.placement import authorship, looking
from gpukit.placement.naming import locals_of
from gpukit.placement.walker import walk

_TRACEBACK = "sys.last_traceback"
_CACHE = re.compile(r"_{1,3}|_\d+|_oh|_i{1,3}|_i\d+|_ih|_dh|In|Out|exit|quit|get_ipython|__\w+__")


def keepers(program: Program) -> tuple[dict[str, Any], dict[str, Expr]]:
    """Everything that can keep a tensor alive, under the name to blame, and where each name can be looked up."""
    roots: dict[str, Any] = {}
    places: dict[str, Expr] = {}
    running = program.running()
    for at in reversed(running):
        for name, held in [*at.scope.globals.items(), *at.scope.locals.items()]:
            if (
                not _CACHE.fullmatch(name)
                and name not in roots
                and not looking.is_a(held, ModuleType, type, FunctionType)
            ):
                roots[name], places[name] = held, at
    outputs = running[-1].scope.globals.get("Out")
    roots |= {f"Out[{number}]": held for number, held in (outputs.items() if type(outputs) is dict else ())}
    frames = [frame for frame, _ in traceback.walk_tb(getattr(sys, "last_traceback", None))]
    theirs = (
        locals_of(frame)
        for frame in frames
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and authorship.is_users_file(frame.f_code.co_filename)
    )
    roots[_TRACEBACK] = [list(each.values()) for each in theirs]
    return roots, places


def _storage(tensor: Any) -> tuple[int, int]:
    """A key for the memory behind a tensor, which its views share, and its size."""
    with torch._C.DisableTorchFunction():
        try:
            storage = torch._C.TensorBase.untyped_storage(tensor)
        except (RuntimeError, NotImplementedError):  # sparse tensors have none
            return id(tensor), looking.facts(tensor).nbytes
    return storage._cdata, storage.nbytes()


def bytes_held(roots: dict[str, Any], device: str) -> tuple[Counter[str], Counter[str], dict[str, list[str]]]:
    """Bytes by name, tensors with a graph by name, and the outputs that also hold a variable's memory."""
    held: Counter[str] = Counter()
    graphs: Counter[str] = Counter()
    owners: dict[int, str] = {}
    also: dict[str, list[str]] = {}
    for found in walk(roots).found:
        if looking.is_tensor(found.value) and live.device(found.value) == device:
            name, (key, count) = found.steps[0], _storage(found.value)
            if key not in owners:
                owners[key] = name
                held[name] += count
            elif name.startswith("Out[") and owners[key] != name:
                also.setdefault(owners[key], []).append(name)
            graphs[name] += live.tensor_field(found.value, "grad_fn") is not None
    return held, graphs, also


def kept_graphs(roots: dict[str, Any], places: dict[str, Expr], graphs: Counter[str]) -> Iterator[tuple[str, Expr]]:
    """Lists and running totals that collect results with their graphs, each with what is added to it."""
    for name, count in graphs.most_common(20):
        at = places.get(name)
        if at is None or not count:
            continue
        mentions = [node for node in at.unit.index.names.get(name, ()) if at.unit.function(node) is at.scope.function]
        if type(roots[name]) is list and count > 1 and mentions:
            yield from ((name, given) for given, several in fillers(at.at(mentions[-1]), roots[name]) if not several)
        for node in mentions:
            if isinstance(parent := at.unit.parent(node), ast.AugAssign) and parent.target is node:
                yield name, at.at(parent.value)
