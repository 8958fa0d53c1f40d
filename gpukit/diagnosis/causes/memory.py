"""Out of memory: which variables hold it, and how to free it without a restart."""

import ast
import re
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

import torch

from gpukit.diagnosis import live, values
from gpukit.diagnosis.bindings import bindings
from gpukit.diagnosis.findings import Finding, Kind, culprit_of, label, listed, short
from gpukit.diagnosis.holders import fillers
from gpukit.diagnosis.scopes import Expr, Program
from gpukit.placement import authorship, looking
from gpukit.placement.walker import walk
from gpukit.source import patches
from gpukit.source.patches import Patch

_SHOWN = 4
# A holder is worth naming from one part in this many.
_SHARE = 20
_TRACEBACK = "sys.last_traceback"
_CACHE = re.compile(r"_{1,3}|_\d+|_oh|_i{1,3}|_i\d+|_ih|_dh|In|Out|exit|quit|get_ipython|__\w+__")
_FORGET = "import sys; sys.last_value = sys.last_traceback = sys.last_exc = get_ipython().InteractiveTB.tb = None"


def size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"


def _roots(program: Program) -> tuple[dict[str, Any], dict[str, Expr]]:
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
        frame.f_locals
        for frame in frames
        if frame.f_locals is not frame.f_globals and authorship.is_users_file(frame.f_code.co_filename)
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


def _holders(roots: dict[str, Any], device: str) -> tuple[Counter[str], Counter[str], dict[str, list[str]]]:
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


def _kept_graphs(roots: dict[str, Any], places: dict[str, Expr], graphs: Counter[str]) -> Iterator[tuple[str, Expr]]:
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


def _detached(name: str, given: Expr) -> list[Patch]:
    """Only where the collection plainly is a record: its items had their own backward pass, or there is none."""
    text = given.unit.source(given.scope.function or given.unit.tree) if given.scope.function else given.unit.text
    passes = re.findall(r"(\S+)\.backward\(", text)
    if any(each not in given.text or each == name for each in passes):
        return []
    return patches.append(given.unit, given.node, ".item()" if live.is_scalar(values.value(given)) else ".detach()")


def out_of_memory(program: Program, message: str) -> Finding | None:
    number = re.search(r"GPU (\d+)", message)
    device = "mps:0" if "MPS" in message else f"{'xpu' if 'XPU' in message else 'cuda'}:{number[1] if number else 0}"
    wanted = re.search(r"Tried to allocate ([\d.]+ \w+)", message)
    roots, places = _roots(program)
    held, graphs, also = _holders(roots, device)
    kept = next(_kept_graphs(roots, places, graphs), None)
    is_counted = device.startswith("cuda") and torch.cuda.is_initialized()
    total = max(torch.cuda.memory_allocated(device) if is_counted else 0, held.total())
    names = [name for name, count in held.most_common(_SHOWN) if count and count * _SHARE >= total]
    shares = [f"`{name}` ({size(held[name])})" for name in names]
    if (rest := total - held.total()) and rest * _SHARE >= total:
        shares.append(f"graphs kept for a backward pass, and other tensors without a name ({size(rest)})")
    notes = [f"Held by {', '.join(shares)}." if shares else ""]
    outputs = [name for name in names if name.startswith("Out[")] + [
        each for name in names for each in also.get(name, ())
    ]
    if outputs:
        notes.append(f"The notebook keeps the results it displays, such as `{outputs[0]}`; `%reset -f out` frees them.")
    if program.site.unit.file is None:
        notes.append(f"The notebook also keeps the last error's variables. To free them, run `{_FORGET}`.")
    variables = [name for name in names if name in places and places[name].scope.function is None]
    advice = f"`del` what you no longer need ({listed(variables)}), or work" if variables else "work"
    empty_cache = f"torch.{device.partition(':')[0]}.empty_cache()"
    advice += f" in smaller batches. Then, in a new cell, run `import gc; gc.collect(); {empty_cache}`."
    changes: list[Patch] = []
    if kept:
        names = [kept[0], *(name for name in names if name != kept[0])]
        notes.insert(
            0,
            f"`{kept[0]}` collects results in {label(kept[1])}, and each keeps its whole graph, with every activation.",
        )
        advice, changes = (
            f"collect results without their graphs (`.item()` or `.detach()`), and `del {kept[0]}`.",
            _detached(*kept),
        )

    def holder(name: str) -> Finding:
        made = next(bindings(name, places[name]), None) if name in places else None
        return Finding(Kind.OUT_OF_MEMORY, name, made.target if made else None, [], "", device=device)

    found = [holder(name) for name in names]
    return Finding(
        Kind.OUT_OF_MEMORY,
        names[0] if names else "",
        kept[1] if kept else found[0].origin if found else None,
        notes,
        advice,
        changes,
        message=f"Out of memory on {device}" + (f": there is no room for another {wanted[1]}." if wanted else "."),
        site=program.site,
        device=device,
        more=[culprit_of(each) for each in found[1:]],
    )


def too_large(program: Program, message: str) -> Finding:
    """MPS limits the size of one tensor, however much memory is free."""
    site, wanted = program.site, message.partition(": ")[2].strip()[:20]
    return Finding(
        Kind.OUT_OF_MEMORY,
        site.text,
        site,
        ["The limit is on a single tensor, so freeing other memory does not help."],
        "make that tensor smaller: use smaller batches, shorter sequences or smaller images, or work in chunks.",
        message=f"`{short(site.text)}` needs a tensor of {wanted}, which is more than this Mac's GPU allows.",
        site=site,
        device="mps:0",
    )
