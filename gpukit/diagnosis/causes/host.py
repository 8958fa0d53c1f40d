"""Tensors that must be on the CPU: for NumPy and the libraries built on it, as lengths, or as random state."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from gpukit.diagnosis import live, rewrites, usage, values
from gpukit.diagnosis.clash import devices_named, library_tensors, operands
from gpukit.diagnosis.findings import Finding, Kind, label, short
from gpukit.diagnosis.holders import fillers
from gpukit.diagnosis.live import CPU, UNKNOWN
from gpukit.diagnosis.scopes import Expr, Program
from gpukit.diagnosis.trail import Step, Trail, follow, passed_from
from gpukit.diagnosis.values import devices, value
from gpukit.diagnosis.vocabulary import LEGACY_TYPES
from gpukit.source import patches
from gpukit.source.patches import Patch, to_edits
from gpukit.source.units import called_name, keyword, start

_UNPACKING = ("items", "values", "zip", "enumerate")
_LIBRARIES = {
    "numpy": "NumPy",
    "matplotlib": "matplotlib",
    "sklearn": "scikit-learn",
    "scipy": "SciPy",
    "pandas": "pandas",
}


def _strays(site: Expr) -> list[Expr]:
    """The operands that are off the CPU; failing that, the one that could be."""
    given = operands(site)
    sure = [each for each in given if devices(each) - {CPU} and not live.is_model(value(each))]
    unknown = [
        each
        for each in given
        if (value(each) is UNKNOWN and each != values.receiver(site)) or called_name(site.node) == "numpy"
    ]
    return sure or (unknown if len(unknown) == 1 else [])


def _name(trail: Trail) -> Step:
    """A variable on the failing line, or the one behind it, under its name at the top of the stack."""
    index = next((n for n, step in enumerate(trail) if step.is_named and not _is_comprehension(step)), 0)
    if any(step.expr.scope is not trail[0].expr.scope or live.is_model(step.value) for step in trail[: index + 1]):
        index = 0
    return passed_from(trail, index)


def _is_comprehension(step: Step) -> bool:
    binding = step.binding
    return bool(binding and binding.source and isinstance(binding.source.parent, ast.comprehension))


def to_numpy(program: Program, message: str) -> Finding | None:
    site, device = program.site, next(iter(devices_named(message)), "cuda:0")
    program.suspect(lambda held: device in program.devices(held))
    strays = _strays(site)
    # A helper that converts whatever it is given is right as it is: its caller has to hand it CPU data.
    while strays and called_name(site.node) != "numpy" and (caller := _caller_with(site, strays[0], device)):
        site, strays = caller, _strays(caller)
    if not strays:
        text = f"`{short(site.text)}` needs a NumPy array, but got a tensor that is on {device}."
        return Finding(Kind.NEEDS_CPU, "", None, [], "call `.cpu()` on the tensor first.", message=text, site=site)
    use = strays[0]
    step = _name(follow(use, device))
    inside = [str(frame.f_globals.get("__name__")).partition(".")[0] for frame in program.below]
    reader = next((_LIBRARIES[each] for each in inside if each in _LIBRARIES), "NumPy")
    needs_grad = any(live.tensor_field(each, "requires_grad") for each in library_tensors(program))
    notes = [
        "A NumPy array lives in the CPU's memory"
        + ("." if reader == "NumPy" else f", and {reader} works on such arrays.")
    ]
    changes, advice = _fetched(site, strays, detach=needs_grad), "bring it to the CPU first, with `.cpu()`."
    origin = step.binding.target if step.binding else step.expr
    if (kept := _collected(use)) and len(strays) == 1:
        origin = kept[0]
        notes.append(f"`{step.name}` is a list of tensors, added in {label(origin)}.")
        advice = (
            "keep plain numbers, with `.item()`."
            if ".item()" in changes[-1].text
            else "bring each to the CPU as it is added."
        )
    for later in _later_conversions(site):
        if to_edits([*changes, *(more := _fetched(later, _strays(later), detach=False))]):
            changes += more
    return Finding(
        Kind.NEEDS_CPU,
        step.name,
        origin,
        notes,
        advice,
        changes,
        message=f"`{short(step.name)}` is on {device}, but {reader} can only read tensors that are on the CPU.",
        site=use,
        device=device,
        expected=CPU,
    )


def _caller_with(site: Expr, use: Expr, device: str) -> Expr | None:
    caller = site.scope.caller
    if caller is None or not isinstance(caller.node, ast.Call) or not site.scope.arguments:
        return None
    trail = follow(use, device)
    index = next((n for n, step in enumerate(trail) if step.binding and step.binding.how == "argument"), None)
    worked_on = (step.expr.node for step in trail[:index] if called_name(step.expr.node) not in _UNPACKING)
    if index is None or any(isinstance(node, ast.Call | ast.BinOp | ast.Attribute) for node in worked_on):
        return None
    parameter = trail[index].expr
    readings = (
        site.at(each)
        for each in site.unit.index.names[parameter.text]
        if site.unit.function(each) is site.scope.function
    )
    is_tensor_here = any(
        getattr(each.parent, "attr", "") in ("cpu", "detach", "size", "permute", "to", "dim") for each in readings
    )
    has_fetched = any(called_name(node) == "cpu" for node in ast.walk(site.scope.function or site.node))
    return None if is_tensor_here or has_fetched or not _strays(caller) else caller


def _collected(use: Expr) -> list[Expr]:
    """What was appended to a list of GPU tensors, where the list is only ever read on the CPU."""
    trail = follow(use, next(iter(devices(use) - {CPU}), ""))
    for step in trail:
        if type(step.value) is not list and step.value is not UNKNOWN:
            if isinstance(step.expr.node, ast.Name | ast.Attribute):
                return []
        elif found := [each for each, several in fillers(step.expr, step.value) if not several]:
            joined = re.search(rf"(cat|stack)\(\s*{re.escape(step.name)}\b", step.expr.unit.text)
            return [] if joined else [each for each in found if live.is_data(value(each)) or value(each) is UNKNOWN]
    return []


def _needs_grad(expr: Expr) -> bool:
    """Whether a tensor may be part of a graph, which NumPy refuses as well."""
    held = value(expr)
    if type(held) in (list, tuple) and held:
        held = held[0]
    if live.tensor_field(held, "requires_grad") is not None:
        return bool(live.tensor_field(held, "requires_grad"))
    if re.search(r"detach\(|\.data\b|argmax", expr.text) or "no_grad" in expr.unit.source(usage.outer_statement(expr)):
        return False
    parts = (value(expr.at(node)) for node in ast.walk(expr.node) if isinstance(node, ast.Name | ast.Attribute))
    return any(
        live.is_model(each) or type(each) is live.Guess or live.tensor_field(each, "requires_grad") for each in parts
    )


def _fetched(site: Expr, strays: list[Expr], *, detach: bool) -> list[Patch]:
    changes: list[Patch] = []
    for use in strays:
        needs = _needs_grad(use) or (detach and len(strays) == 1)
        if kept := _collected(use):
            is_number = live.is_scalar(live.item(value(use), 0))
            method = ".item()" if is_number else ".detach().cpu()" if needs else ".cpu()"
            changes += [patch for each in kept for patch in patches.append(each.unit, each.node, method)]
        elif isinstance(site.node, ast.BinOp | ast.Compare | ast.AugAssign):
            changes += patches.append(use.unit, use.node, ".detach()" * needs + ".cpu().numpy()")
        else:
            changes += rewrites.to_host(use, detach=needs)
    return changes


def _later_conversions(site: Expr) -> Iterator[Expr]:
    """Further conversions of GPU tensors in the same function or cell, which would fail one after the other."""
    region, first = site.scope.function or site.unit.tree, start(site.statement)
    calls = (node for node in ast.walk(region) if isinstance(node, ast.Call) and start(node) >= first)
    for _, node in zip(range(400), calls, strict=False):
        call = site.at(node)
        if node is site.node or site.unit.function(node) is not site.scope.function or values.is_skipped(call, site):
            continue
        is_numpy = called_name(node) == "numpy" and not keyword(node, "force")
        is_same = called_name(node) == called_name(site.node) and not is_numpy and called_name(node) != "numpy"
        if (is_numpy or is_same or usage.reads_on_host(call)) and any(devices(each) - {CPU} for each in operands(call)):
            yield call


def _argument(program: Program, use: Expr | None, device: str, needs: str, note: str = "") -> Finding | None:
    if use is None:
        return None
    trail = follow(use, device)
    step = passed_from(trail) if trail[0].is_named else trail[0]
    moved = next(
        (each.expr for each in trail if values.destination(each.expr) or values.device_argument(each.expr)), None
    )
    return Finding(
        Kind.NEEDS_CPU,
        step.name,
        moved or (step.binding.target if step.binding else use),
        [f"It was put on {device} in {label(moved)}." if moved else "", note],
        "hand over a CPU copy, with `.cpu()`.",
        rewrites.to_host(use),
        message=f"`{short(step.name)}` is on {device}, but {needs} on the CPU.",
        site=use,
        device=device,
        expected=CPU,
    )


def lengths(program: Program, message: str) -> Finding | None:
    site = program.site
    if not isinstance(site.node, ast.Call):
        return None
    device = next((each for each in devices_named(message) if each != CPU), None)
    given = keyword(site.node, "lengths") or keyword(site.node, "tensor_indices_or_sections")
    position = (
        0 if called_name(site.node) == "tensor_split" and live.is_data(value(values.receiver(site) or site)) else 1
    )
    given = given or next(iter(site.node.args[position:]), None)
    if device is None or given is None or not live.package(values.callee(site)).startswith("torch"):
        return None
    needs = "`tensor_split` needs its indices" if "tensor_split" in message else "packing a sequence needs its lengths"
    return _argument(program, site.at(given), device, needs, "The sequences themselves can stay on the GPU.")


def random_state(program: Program, message: str) -> Finding | None:
    use = (
        next((each for each in values.arguments(program.site) if devices(each) - {CPU}), None)
        if isinstance(program.site.node, ast.Call)
        else None
    )
    if use is None:
        return None
    note = (
        "`map_location` moves every tensor in a checkpoint, this one included."
        if "map_location" in use.unit.text
        else ""
    )
    finding = _argument(program, use, max(devices(use)), "a random generator's state must be", note)
    if finding is None:
        return None
    others = (
        use.at(call.args[0])
        for name in ("set_rng_state", "set_rng_state_all", "set_state")
        for call in use.unit.index.calls.get(name, ())
        if call.args
    )
    more = [
        patch
        for each in others
        if each.scope.unit.function(each.node) is use.scope.function and devices(each) - {CPU}
        for patch in rewrites.to_host(each)
    ]
    return replace(finding, patches=[*finding.patches, *more])


def legacy_constructor(program: Program, message: str) -> Finding | None:
    """`torch.FloatTensor(x)` can only make CPU tensors."""
    site = program.site
    node = site.node
    legacy = values.legacy_type(site.at(node.func)) if isinstance(node, ast.Call) else None
    if legacy is None or not isinstance(node, ast.Call) or not node.args:
        return None
    given, first, name = keyword(node, "device"), site.at(node.args[0]), site.at(node.func).text
    method, dtype = LEGACY_TYPES[legacy[0]]
    torch_name = rewrites.torch_name(site)
    if live.is_data(value(first)) and not given:
        text = f"{first.text if isinstance(first.node, ast.Name | ast.Call) else f'({first.text})'}.{method}()"
    elif given:
        sizes = type(value(first)) is int or len(node.args) > 1
        data = ", ".join(site.at(each).text for each in node.args)
        options = f"dtype={torch_name}.{dtype}, device={site.at(given).text}"
        text = f"{torch_name}.{'empty' if sizes else 'tensor'}({data}, {options})"
    else:
        return None
    return Finding(
        Kind.LEGACY_TYPE,
        short(site.text),
        site,
        [f"`{name}` is an old constructor, tied to one device."],
        f"write `{short(text)}`.",
        [patches.replace(site.unit, node, text)],
        message=f"`{name}` can only make tensors on {legacy[1]}.",
        site=site,
    )
