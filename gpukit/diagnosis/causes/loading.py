"""A DataLoader's workers and its pinning need their data on the CPU."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from gpukit.diagnosis import live, rewrites, usage, values
from gpukit.diagnosis.bindings import Binding, uses
from gpukit.diagnosis.findings import Finding, Kind, label, short
from gpukit.diagnosis.holders import methods
from gpukit.diagnosis.live import CPU
from gpukit.diagnosis.operations import select
from gpukit.diagnosis.scopes import Expr, Program, Scope
from gpukit.diagnosis.spelling import Target, target
from gpukit.diagnosis.trail import Trail, follow, last_named
from gpukit.diagnosis.values import value
from gpukit.diagnosis.vocabulary import LENGTHS
from gpukit.placement.looking import is_a, is_module, is_tensor, type_name
from gpukit.placement.parts import is_loader
from gpukit.source import patches
from gpukit.source.patches import Patch
from gpukit.source.units import called_name, keyword

_NEED_WORKERS = ("persistent_workers", "prefetch_factor", "multiprocessing_context")


def failing_loader(program: Program) -> tuple[Any, Trail] | None:
    """The loader that the failing line reads from, and its trail."""
    site = program.site
    node = site.node.iter if isinstance(site.node, ast.For) else site.node
    for each in ast.walk(node):
        if isinstance(each, ast.Name | ast.Attribute | ast.Call):
            trail = follow(site.at(each), CPU)
            for index, step in enumerate(trail):
                if is_loader(step.value) or values.callee(step.expr) is torch.utils.data.DataLoader:
                    return step.value, trail[index:]
    return None


def construction(trail: Trail) -> Expr | None:
    return next((step.expr for step in trail if called_name(step.expr.node).endswith("DataLoader")), None)


def _option(program: Program, made: Expr | None, name: str, text: str) -> list[Patch]:
    """Change an option where the loader is made or, if it comes in a dict, at the one place that sets it."""
    if made is None or not isinstance(made.node, ast.Call):
        return []
    if keyword(made.node, name):
        dependent = [each for each in _NEED_WORKERS if name == "num_workers" and keyword(made.node, each)]
        dropped = [patches.drop_keyword(made.unit, made.node, each) for each in dependent]
        return [*patches.set_keyword(made.unit, made.node, name, text), *dropped]
    found = []
    for unit, _ in program.mentioning(name, made.scope):
        for node in unit.index.parents:
            if isinstance(node, ast.keyword) and node.arg == name:
                found.append(patches.replace(unit, node.value, text))
            for key, given in zip(node.keys, node.values, strict=True) if isinstance(node, ast.Dict) else ():
                found += [patches.replace(unit, given, text)] * (getattr(key, "value", None) == name)
    return found if len(found) == 1 else []


def _dataset(program: Program, loader: Any) -> Any:
    held = live.attribute(loader, "dataset")
    for frame in program.below if held is live.UNKNOWN else ():
        if (found := live.attribute(frame.f_locals.get("self"), "_dataset")) is not live.UNKNOWN:
            held = found
    while is_a(held, torch.utils.data.Subset):
        held = live.attribute(held, "dataset")
    return held


def _fetching(program: Program, loader: Any) -> Iterator[Scope]:
    """The user's functions that run for each sample or batch."""
    dataset = _dataset(program, loader)
    pending = [each for each in methods(dataset, program.site) if each.name in ("__getitem__", "__iter__")]
    pending += filter(
        None,
        (program.enter(each) for each in (live.attribute(loader, "collate_fn"), live.attribute(dataset, "transform"))),
    )
    for scope in pending:
        yield scope
        assert scope.function
        if len(pending) < 12:
            pending += filter(
                None, (values.entered(Expr(n, scope)) for n in ast.walk(scope.function) if isinstance(n, ast.Call))
            )


def _gpu_calls(program: Program, loader: Any) -> list[Expr]:
    calls = [
        Expr(n, scope)
        for scope in _fetching(program, loader)
        for n in ast.walk(scope.function or scope.unit.tree)
        if isinstance(n, ast.Call)
    ]
    moved = [call for call in calls if values.destination(call) not in (None, CPU)]
    born = [
        call
        for call in calls
        if values.is_factory(call) and values.device_argument(call) and values.devices(call) != {CPU}
    ]
    return moved + born


def _computes_on_gpu(program: Program, loader: Any) -> bool:
    """Whether making a sample reads a model or a tensor that lives on a GPU, and so cannot be done on the CPU."""
    for scope in _fetching(program, loader):
        assert scope.function
        for node in ast.walk(scope.function):
            held = value(Expr(node, scope)) if isinstance(node, ast.Name | ast.Attribute) else None
            if (is_module(held) or is_tensor(held)) and program.devices(held) - {CPU}:
                return True
    return False


def in_worker(program: Program, message: str) -> Finding | None:
    found = failing_loader(program)
    if found is None:
        return None
    loader, trail = found
    name, made, dataset = last_named(trail).name, construction(trail), _dataset(program, loader)
    calls, stored = _gpu_calls(program, loader), program.devices(dataset) - {CPU}
    notes = ["With `num_workers` above 0, samples are made in forked processes, and those cannot use CUDA."]
    finding = Finding(
        Kind.CUDA_IN_WORKER,
        name,
        made,
        notes,
        "load in the main process, with `num_workers=0`.",
        _option(program, made, "num_workers", "0"),
        message=f"The workers of `{short(name)}` tried to use the GPU.",
        site=trail[0].expr if trail[0].expr.scope is program.site.scope else program.site,
    )
    if stored or not calls:
        return replace(finding, notes=[f"Its dataset holds tensors on {min(stored)}." if stored else "", *notes])
    first = calls[0]
    where = f"{type_name(dataset)}.{first.scope.name}" if first.scope.receiver else first.scope.name or "collate_fn"
    finding = replace(
        finding, origin=first, notes=[f"`{where}` puts its result on the GPU, in {label(first)}.", *notes]
    )
    if _computes_on_gpu(program, loader):
        return replace(finding, notes=[f"`{where}` works on the GPU, in {label(first)}.", *notes])
    device = next((each for each in map(values.destination, calls) if type(each) is str), "cuda:0")
    batches = batch_moves(program.site, loader, {step.name for step in trail}, device=device, everywhere=True)
    if not batches:
        return finding
    changes = [patch for call in calls for patch in _on_cpu(call)] + batches
    return replace(finding, advice="keep the samples on the CPU, and move each batch in the loop.", patches=changes)


def _on_cpu(call: Expr) -> list[Patch]:
    assert isinstance(call.node, ast.Call)
    if values.destination(call) is None:
        return [patches.drop_keyword(call.unit, call.node, "device")]
    if len(call.node.args) > 1 or keyword(call.node, "dtype"):
        given = values.device_argument(call)
        return [patches.replace(call.unit, given.node, '"cpu"')] if given else []
    statement = call.statement
    targets = [call.at(each).text for each in getattr(statement, "targets", ())]
    if getattr(statement, "value", None) is call.node and targets == [values.unchained(call).text]:
        return [patches.delete(call.unit, statement)]
    return [patches.drop_method(call.unit, call.node)]


def batch_moves(
    near: Expr,
    loader: Any,
    names: set[str],
    *,
    device: str = "cuda:0",
    to: Target | None = None,
    everywhere: bool = False,
) -> list[Patch] | None:
    """A move at the top of each loop over a loader; None unless every batch's shape is evident.

    Loops that have run are left alone, unless `everywhere` says that they counted on a move which is going away.
    """
    program, changes = near.program, []
    for unit, variables in program.mentioning(r"\bfor\b", near.scope):
        for loop in (node for node in unit.index.parents if isinstance(node, ast.For)):
            run = next(program.runs(unit, variables, loop))
            over, pattern = run.at(loop.iter), loop.target
            while called_name(over.node) in ("enumerate", "tqdm", "iter") and values.arguments(over):
                if called_name(over.node) == "enumerate" and isinstance(pattern, ast.Tuple):
                    pattern = pattern.elts[-1]
                over = values.arguments(over)[0]
            if not (over.text in names and run.scope.function is near.scope.function) and not (
                is_loader(loader) and value(over) is loader
            ):
                continue
            if not everywhere and run.scope.function is None and program.has_run(run) and unit is not near.unit:
                continue
            spelled = to if to and (run.scope.function is near.scope.function) else target(run.at(loop.body[0]), device)
            line = _batch_line(run.at(pattern), _sample(program, loader), spelled)
            if line is None:
                return None
            changes += [patches.insert_before(unit, loop.body[0], line)] * bool(line)
    return changes


def _sample(program: Program, loader: Any) -> Any:
    """What a batch looks like, as far as the dataset or the collating function shows."""
    scopes = list(_fetching(program, loader))
    collate = program.enter(live.attribute(loader, "collate_fn"))
    for scope in [collate] if collate else scopes[:1]:
        for result in values.results(scope)[0]:
            return value(result)
    return select(loader, (live.ANY,))


def _batch_line(pattern: Expr, sample: Any, to: Target) -> str | None:
    if isinstance(pattern.node, ast.Name):
        if type(sample) is tuple:
            sample = list(sample)
        if type(sample) in (list, dict):
            sample = (
                [live.Guess(CPU)]
                if type(sample) is list
                else {"": live.Guess(CPU)} | {k: v for k, v in sample.items() if type(v) is str}
            )
        text = rewrites.moved(pattern.text, sample, to)
        return f"{pattern.text} = {text}" if text else None
    if not isinstance(pattern.node, ast.Tuple) or not all(isinstance(each, ast.Name) for each in pattern.node.elts):
        return None
    names = []
    for index, node in enumerate(pattern.node.elts):
        variable, held = pattern.at(node), live.item(sample, index)
        readings = list(uses(Binding("other", variable)))
        is_needed = any(not usage.is_harmless(each) for each in readings) and not any(map(usage.needs_host, readings))
        if type(held) is dict:
            return None
        if is_needed and type(held) is not str and not LENGTHS.search(variable.text):
            names.append(variable.text)
    return f"{', '.join(names)} = {', '.join(name + to.move for name in names)}" if names else ""


def pinned(program: Program, message: str) -> Finding | None:
    site, found = program.site, failing_loader(program)
    why = "Pinning speeds up the copy from the CPU to a GPU; data that is already there does not need it."
    if (
        found is None
        and isinstance(site.node, ast.Call)
        and values.is_factory(site)
        and keyword(site.node, "pin_memory")
    ):
        text = f"`{short(site.text)}` is made on a GPU, and only CPU tensors can be pinned."
        change = patches.drop_keyword(site.unit, site.node, "pin_memory")
        return Finding(Kind.PINNED_GPU_DATA, site.text, site, [why], "leave out `pin_memory`.", [change], text, site)
    if found is None:
        use = values.receiver(site)
        if use is None or called_name(site.node) != "pin_memory" or not isinstance(site.node, ast.Call):
            return None
        device = next(iter(values.devices(use) - {CPU}), None)
        text = f"`{short(use.text)}` is on {device or 'a GPU'}, and only CPU tensors can be pinned."
        change = patches.drop_method(site.unit, site.node)
        finding = Finding(
            Kind.PINNED_GPU_DATA, use.text, site, [why], "leave out `.pin_memory()`.", [change], text, use, device
        )
        return finding if device or "cuda" in message else None
    loader, trail = found
    name, made = last_named(trail).name, construction(trail)
    device = next(iter(program.devices(_dataset(program, loader)) - {CPU}), None)
    calls = _gpu_calls(program, loader)
    if not device and not calls and "cuda" not in message:
        return None
    return Finding(
        Kind.PINNED_GPU_DATA,
        name,
        calls[0] if calls else made,
        [f"Its samples are put on the GPU in {label(calls[0])}." if calls else "", why],
        "turn pinning off, with `pin_memory=False`.",
        _option(program, made, "pin_memory", "False"),
        message=f"`{short(name)}` has `pin_memory=True`, but its data is already on {device or 'the GPU'}.",
        site=trail[0].expr if trail[0].expr.scope is site.scope else site,
        device=device,
    )
