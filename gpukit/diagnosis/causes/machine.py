"""Code or a checkpoint that asks for a GPU which this machine does not have."""

import ast
import re
from dataclasses import replace

import torch

from gpukit.diagnosis import live, rewrites, values
from gpukit.diagnosis.bindings import bindings, is_local
from gpukit.diagnosis.findings import Finding, Kind, label, short
from gpukit.diagnosis.scopes import Expr, Program, outermost
from gpukit.diagnosis.spelling import unused
from gpukit.diagnosis.trail import follow, last_named
from gpukit.source import patches
from gpukit.source.patches import Patch
from gpukit.source.units import called_name, keyword

_HOMES = {"cuda": "cuda", "mps": "backends.mps"}
_NO_DRIVER = "PyTorch finds no NVIDIA GPU or driver."
_SIMULATE = "To run GPU code on this machine, call `gpukit.simulate()` first: it simulates a GPU on the CPU."


def checkpoint(program: Program, message: str) -> Finding | None:
    site = program.site
    node = site.node
    if not isinstance(node, ast.Call):
        return None
    number = re.search(r"on CUDA device (\d+)", message)
    is_mps = "mps" in message.lower()
    saved_on = f"cuda:{number[1]}" if number else "a Mac's GPU (MPS)" if is_mps else "a CUDA GPU"
    is_load = values.callee(site) is torch.load
    name = short(site.text)
    notes = ["A checkpoint remembers each tensor's device, and `torch.load` puts the tensors back there."]
    changes: list[Patch] = []
    if is_load and len(node.args) < 2:
        changes = patches.set_keyword(site.unit, node, "map_location", '"cuda:0"' if number else '"cpu"')
        if given := keyword(node, "map_location"):
            notes = [f"`map_location={site.at(given).text}` asks for a GPU that is not here."]
    advice = f'say where the tensors should go, with `map_location="{"cuda:0" if number else "cpu"}"`.'
    if live.package(values.callee(site)).partition(".")[0] in ("pickle", "_pickle", "joblib", "dill"):
        notes = ["A pickled tensor remembers its device, and only `torch.load` can be told to put it elsewhere."]
        advice = "where the file was made, save it again with `torch.save`, or with its tensors on the CPU."
    return Finding(
        Kind.MPS_CHECKPOINT if is_mps else Kind.CUDA_CHECKPOINT,
        name,
        site,
        [*notes, "" if number or is_mps else _SIMULATE],
        advice,
        changes,
        message=f"`{name}` wants to put tensors on {saved_on}, which this machine does not have.",
        site=site,
        device=saved_on if number else "mps" if is_mps else "cuda",
        expected="cuda:0" if number else live.CPU,
    )


def _asked(site: Expr) -> tuple[str, Expr | None]:
    """The name under which a call asks for a device, and the literal behind it."""
    given = (
        values.device_argument(site) or next(iter(values.arguments(site)), None)
        if isinstance(site.node, ast.Call)
        else None
    )
    if given is None:
        return short(site.text), None
    trail = follow(given, "")
    last = trail[-1].expr
    while called_name(last.node) == "device" and values.arguments(last):
        last = follow(values.arguments(last)[0], "")[-1].expr
    if isinstance(last.node, ast.IfExp):  # the branch that names the device which was chosen
        chosen = live.as_device(values.value(given))
        branches = [each for each in ast.walk(last.node) if live.as_device(getattr(each, "value", None)) == chosen]
        last = last.at(branches[0]) if chosen and len(branches) == 1 else last
    literal = last if isinstance(last.node, ast.Constant) and live.as_device(last.node.value) else None
    named = tuple(step for step in trail if step.value is trail[0].value and not live.is_data(step.value))
    return last_named(named).name if named and named[0].is_named else short(site.text), literal


def no_cuda(program: Program, message: str) -> Finding | None:
    reason = "This build of PyTorch has no CUDA in it." if "not compiled" in message else _NO_DRIVER
    reason += " If there should be a GPU, `gpukit doctor` says why it is not found."
    if _has_mps():
        reason = "Macs have no CUDA. PyTorch calls this one's own GPU `mps`."
    return _absent(program.site, "cuda", Kind.NO_CUDA, [reason, _SIMULATE])


def no_mps(program: Program, message: str) -> Finding | None:
    if values.callee(program.site) is torch.load:
        return checkpoint(program, message)
    reason = "MPS is a Mac's own GPU, and this build of PyTorch is without it."
    if needed := re.search(r"supported on [mM]acOS ([\d.]+)\+", message):
        reason = f"This PyTorch needs macOS {needed[1]} or newer to use a Mac's GPU."
    return _absent(program.site, "mps", Kind.NO_MPS, [reason])


def _has_mps() -> bool:
    return bool(torch.backends.mps.is_available())


def _has_cuda() -> bool:
    """Without starting CUDA's driver, which `is_available` would."""
    return bool(torch.cuda.is_initialized() or (torch.backends.cuda.is_built() and torch.cuda._device_count_nvml() > 0))


def _absent(site: Expr, backend: str, kind: Kind, notes: list[str]) -> Finding:
    name, literal = _asked(site)
    stored = getattr(site.statement, "targets", [None])[0]
    if name == short(site.text) and isinstance(stored, ast.Name | ast.Attribute):
        name = site.at(stored).text
    # The GPU that the code asks for, else the one that this machine has, else the CPU.
    present = [each for each, has in (("cuda", _has_cuda), ("mps", _has_mps)) if each != backend and has()]
    top = rewrites.torch_name(site)
    tests = (f'"{each}" if {top}.{_HOMES[each]}.is_available() else' for each in (backend, *present))
    is_variable = literal is not None and literal.statement is not site.statement
    finding = Finding(
        kind,
        name,
        literal or site,
        notes,
        "use the GPU only where there is one." if not present else "choose whichever GPU the machine has.",
        _portable(site, literal if is_variable else None, backend, f'{" ".join(tests)} "cpu"'),
        message=f"`{short(name)}` needs {backend.upper()}, which is not available on this machine.",
        site=site,
        device=backend,
        expected=f"{present[0]}:0" if present else live.CPU,
    )
    if test := _uncalled_test(site, backend):
        note = f"`{test.text}` in {label(test)} has no brackets, so it is never called, and always counts as true."
        change = patches.append(test.unit, test.node, "()")
        return replace(finding, origin=test, notes=[note, *finding.notes], advice="call it.", patches=change)
    return finding


def _uncalled_test(site: Expr, backend: str) -> Expr | None:
    """An `if torch.cuda.is_available:` that chose this call, or the device that it is given."""
    given = values.device_argument(site)
    chosen = [*site.program.running(), *(step.expr for step in (follow(given, "") if given else ()))]
    for expr in chosen:
        around = (expr.node, *expr.unit.ancestors(expr.node))
        inside = ast.walk(expr.node) if called_name(expr.node) == "device" else ()
        for branch in (each for each in (*around, *inside) if isinstance(each, ast.If | ast.IfExp)):
            for node in branch.test.values if isinstance(branch.test, ast.BoolOp) else [branch.test]:
                if expr.at(node).text.endswith(f"{backend}.is_available"):
                    return expr.at(node)
    return None


def _portable(site: Expr, literal: Expr | None, backend: str, choice: str) -> list[Patch]:
    """Choose the device once, and use that choice wherever the code says `.cuda()` or `"cuda"`."""
    program, top = site.program, outermost(site)
    changes: list[Patch] = []
    variable = None
    if literal:
        spelled = choice.replace(f'"{backend}"', literal.text, 1)
        if isinstance(literal.parent, ast.IfExp | ast.BoolOp):  # the user's own branches stay as they are
            spelled = f"({spelled})"
        changes.append(patches.replace(literal.unit, literal.node, spelled))
        named = getattr(literal.statement, "targets", [None])[0]
        variable = named.id if isinstance(named, ast.Name) and not literal.scope.function else None
    elif (own := live.as_device(top.scope.globals.get("device"))) and next(bindings("device", top), None):
        variable = None if own.startswith(backend) else "device"
    chosen = variable or unused(top, "device", "run_on")
    asks = []
    for unit, variables in program.mentioning(backend, top.scope):
        for call in (call for calls in unit.index.calls.values() for call in calls):
            run = next(program.runs(unit, variables, call))
            given = values.device_argument(run)
            is_guarded = any(isinstance(each, ast.If | ast.IfExp) for each in unit.ancestors(call))
            if unit.file != top.unit.file or (is_guarded and call is not site.node) or is_local(chosen, run.scope):
                continue
            if called_name(call) == backend and values.receiver(run):
                asks.append(patches.drop_method(unit, call, f".to({chosen})"))
            elif given and isinstance(given.node, ast.Constant) and str(given.node.value).startswith(backend):
                asks.append(patches.replace(unit, given.node, chosen))
    if asks and variable is None:
        statement = [each for each in (top.statement, *top.unit.ancestors(top.node)) if isinstance(each, ast.stmt)][-1]
        if top.scope.function or literal:
            return changes
        changes.append(patches.insert_before(top.unit, statement, f"{chosen} = {choice}"))
    return changes + asks


def no_such_gpu(program: Program, message: str) -> Finding | None:
    site = program.site
    name, literal = _asked(site)
    count = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    asked = live.as_device(getattr(literal.node, "value", None)) if literal else None
    changes = []
    if literal and count == 1:
        changes = [patches.replace(literal.unit, literal.node, "0" if literal.text.isdigit() else '"cuda:0"')]
    has = {0: "", 1: "This machine has one GPU, cuda:0."}.get(
        count, f"This machine has {count} GPUs, cuda:0 to cuda:{count - 1}."
    )
    return Finding(
        Kind.WRONG_GPU,
        name,
        literal or site,
        [
            f"The number comes from {label(literal)}." if literal and literal.statement is not site.statement else "",
            has,
        ],
        "choose a GPU that exists; they are numbered from 0.",
        changes,
        message=f"`{short(name)}` asks for {asked or 'a GPU'}, which this machine does not have.",
        site=site,
        device=asked,
    )
