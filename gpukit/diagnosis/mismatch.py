"""Explain an operation that met tensors on two devices."""

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import replace

from gpukit.diagnosis import clash as clashes
from gpukit.diagnosis import listed_frames, live, usage, values
from gpukit.diagnosis.causes import ineffective, layers, missed, optimizers, replicas, returned, stale, tensors
from gpukit.diagnosis.clash import Clash
from gpukit.diagnosis.findings import Finding, Kind, culprit_of, label, listed, short
from gpukit.diagnosis.live import CPU
from gpukit.diagnosis.scopes import Expr, Program, Scope
from gpukit.diagnosis.spelling import target
from gpukit.diagnosis.trail import follow
from gpukit.diagnosis.values import devices, value
from gpukit.diagnosis.vocabulary import LENGTHS
from gpukit.placement.looking import type_name
from gpukit.report import Counterpart
from gpukit.source.patches import append, to_edits
from gpukit.source.units import Function, called_name, start

# The more specific first.
_CAUSES: tuple[Callable[[Clash], Finding | None], ...] = (
    stale.template_closure,
    ineffective.discarded,
    missed.missed,
    returned.never_returned,
    layers.in_forward,
    stale.stale_model,
    stale.early_copy,
    tensors.legacy_type,
    tensors.sent_astray,
    layers.replaced,
    layers.not_moved,
    stale.unused_copy,
)
_TENSORS = (Kind.DATA_NOT_MOVED, Kind.BORN_ON_CPU, Kind.CPU_TABLE)
# Kinds whose fixes only add a move, so that several can be offered as one.
_PLAIN = (*_TENSORS, Kind.MODEL_NOT_MOVED, Kind.MOVE_DISCARDED)
_MOST_EXTRAS = 6
_LOOKAHEAD = 400
# Under `torch.compile`.
_TRACED = re.compile(
    r"(?P<error>(Expected all tensors|found two different|Input type).*)(?s:.*?from user code:(?P<frames>.*))"
)


def explain(program: Program, message: str) -> Finding | None:
    if finding := optimizers.left_behind(program):
        return finding
    if found := replicas.off_the_first_gpu(program, message):
        return found if isinstance(found, Finding) else _completed(_cause(found), found)
    if traced := _TRACED.search(message):
        listed_frames.enter(program, traced["frames"], values.callee(program.site))
        message = traced["error"]
    replica = replicas.enter_replica(program, message)
    site = program.site
    pair = clashes.sides(site, message.rstrip().rpartition("\n")[2] if replica else message)
    if pair is None:
        return None
    if replica and CPU not in pair:
        return _in_replica(site, *(pair if pair[1] == replica else pair[::-1]))
    clash = clashes.clash_at(site, *pair)
    if called_name(site.node) in ("backward", "grad") and (clash is None or pair[0] not in devices(clash.use)):
        clash = _in_forward_pass(site, *pair)
    if clash is None or pair[0] not in devices(clash.use):
        clash = _from_callback(site, *pair) or clash
    if clash is None:
        return _unexplained(site, *pair)
    if clash.device != CPU:
        clash = clashes.between_gpus(clash)
    elif (other := clashes.flipped(clash)) and (finding := tensors.hard_coded(other, clash)):
        return _completed(finding, other)
    elif (why := _reason_to_stay(clash)) and (other := clashes.flipped(clash)):
        return _completed(tensors.left_on_gpu(other, why), other)
    finding = _cause(returned.past_offloaded(clash))
    is_stuck = finding.kind in _TENSORS and not finding.patches and usage.is_mutated(clash.use)
    if is_stuck and (other := clashes.flipped(clash)):
        why = f"`{short(finding.name)}` is on the CPU and is needed there, so what goes into it has to come to the CPU."
        return _completed(tensors.left_on_gpu(other, why), other)
    return _with_the_next(_completed(finding, clash), clash)


def _in_replica(site: Expr, device: str, replica: str) -> Finding:
    clash = replicas.tied_to_one_gpu(site, device, replica)
    if clash is None:
        return _unexplained(site, device, replica)
    finding = _completed(missed.left_out(clash) or _cause(clash), clash)
    finding = replace(finding, kind=Kind.WRONG_GPU, notes=[*finding.notes, replicas.NOTE])
    if not any(replica in patch.text for patch in finding.patches):
        return finding
    # A fix that names this GPU would be wrong in the other replicas.
    to = target(clash.use, replica, beside=clash.other, neighbourly=True)
    if not to.follows or usage.is_mutated(clash.use):
        return replace(finding, advice="take the device from the input, as in `.to(x.device)`.", patches=())
    change = append(site.unit, clash.use.node, to.move)
    return replace(finding, advice=f"move it where it is used, with `{to.move}`.", patches=change)


def _reason_to_stay(clash: Clash) -> str | None:
    if clashes.is_brought_home(clash):
        name = short(tensors.subject(clash.trail, 0).name)
        return f"`{name}` was brought to the CPU on purpose, in {label(clash.trail[-1].expr)}."
    return returned.is_wanted_on_cpu(clash)


def _cause(clash: Clash) -> Finding:
    return next((found for cause in _CAUSES if (found := cause(clash))), None) or tensors.not_moved(clash)


def _completed(finding: Finding, clash: Clash) -> Finding:
    counterpart = Counterpart(short(clash.other.text), clash.expected) if clash.other else None
    other = f"`{counterpart.name}` is" if counterpart and counterpart.name != finding.name else "the rest is"
    if clash.expected not in clashes.devices_seen(clash.site):
        other = "it is needed"
    message = f"Device mismatch: `{short(finding.name)}` is on {clash.device}, but {other} on {clash.expected}."
    site = clash.use if clash.site == clash.program.site and clash.use.scope is clash.site.scope else clash.program.site
    return replace(
        finding, message=message, site=site, device=clash.device, expected=clash.expected, counterpart=counterpart
    )


def _unexplained(site: Expr, device: str, expected: str) -> Finding:
    function = site.at(getattr(site.node, "func", site.node)).text.partition("\n")[0]
    return Finding(
        Kind.UNEXPLAINED,
        "",
        None,
        [f"Nothing that this line passes in is known to be on {device}, so that tensor may be made or kept inside."],
        "see where everything is with `gpukit.where()`, and look for a `device` argument.",
        message=f"Device mismatch inside `{short(function)}`: one tensor is on {device}, and another is on {expected}.",
        site=site,
    )


def _from_callback(site: Expr, device: str, expected: str) -> Clash | None:
    """A solver or another library may have tripped over what one of the user's functions returned to it."""
    for given in values.arguments(site) if isinstance(site.node, ast.Call) else ():
        function = value(given)
        method = live.attribute(function, "forward" if live.is_model(function) else "__call__")
        scope = site.program.enter(getattr(method, "__func__", function), receiver=function)
        if isinstance(given.node, ast.Lambda):
            scope = Scope(site.program, site.unit, given.node, site.scope.globals)
        for result in values.results(scope)[0] if scope else ():
            if scope and devices(result) == {device}:
                scope.caller = site
                return Clash(site, follow(result, device), device, expected, clashes.on(site, expected, device))
    return None


def _in_forward_pass(site: Expr, device: str, expected: str) -> Clash | None:
    """A backward pass fails on what the forward pass let through: look for a mix in how the loss was computed."""
    pending = [each for each in (values.receiver(site), *values.arguments(site)) if each]
    seen: set[Expr] = set()
    while pending and len(seen) < _LOOKAHEAD:
        expr = pending.pop(0)
        if expr in seen:
            continue
        seen.add(expr)
        if isinstance(expr.node, ast.Name):
            pending += [made.source for made in list(values.taken(expr.node.id, expr))[:1] if made.source]
            continue
        given = clashes.operands(expr) if isinstance(expr.node, ast.expr) else []
        if isinstance(expr.node, ast.Call) and (scope := values.entered(expr)):
            pending += values.results(scope)[0]
        elif values.destination(expr) is None and {device, expected} <= {
            each for one in given for each in devices(one)
        }:
            return clashes.clash_at(expr, device, expected)
        pending += given
    return None


def _with_the_next(finding: Finding, clash: Clash) -> Finding:
    """Add the moves that the lines after this one would ask for, one failure at a time."""
    if finding.kind not in _PLAIN or not finding.patches:
        return finding
    changes, moved = list(finding.patches), {*finding.moved}
    more: dict[str, Finding] = {}
    for later in _upcoming(clash):
        if any(step.name in moved or step.expr == clash.trail[-1].expr for step in later.trail):
            continue
        found = _cause(later)
        is_new = found.name != finding.name and found.name not in more and not set(found.patches) & set(changes)
        if found.kind in _PLAIN and found.patches and to_edits([*changes, *found.patches]):
            if is_new:
                changes += found.patches
                moved.update(found.moved)
            if found.name != finding.name:
                more.setdefault(found.name, replace(found, device=clash.device, expected=clash.expected))
        if len(more) == _MOST_EXTRAS:
            break
    unsaid = [name for name in more if f"`{name}`" not in finding.advice]
    advice = f"{finding.advice} Do the same for {listed(unsaid)}, which would fail next." if unsaid else finding.advice
    return replace(finding, advice=advice, patches=changes, more=[culprit_of(each) for each in more.values()])


def _upcoming(clash: Clash) -> Iterator[Clash]:
    """Operations from the failing one on that, by the source, mix devices where PyTorch allows no mix."""
    if clash.device != CPU:
        return
    for running in clash.program.running():
        region = running.scope.function or running.unit.tree
        first = start(running.statement)
        nodes = (
            node
            for node in ast.walk(region)
            if isinstance(node, ast.Call | ast.BinOp | ast.Compare) and start(node) >= first
        )
        for _, node in zip(range(_LOOKAHEAD), nodes, strict=False):
            site = running.at(node)
            if (
                running.unit.function(node) is not running.scope.function
                or not _is_strict(site)
                or values.is_skipped(site, running)
            ):
                continue
            given = clashes.operands(site)
            other = next((each for each in given if devices(each) == {clash.expected}), None)
            for use in given if other else ():
                held = value(use)
                if use != clash.use and live.is_data(held) and devices(use) == {CPU} and not live.is_scalar(held):
                    trail = follow(use, CPU)
                    if not LENGTHS.search(use.text) and values.destination(trail[-1].expr) is None:
                        yield Clash(site, trail, CPU, clash.expected, other)


def _is_strict(site: Expr) -> bool:
    if not isinstance(site.node, ast.Call):
        return not isinstance(site.node, Function)
    function = values.callee(site)
    if "ctc" in site.text.lower() or re.search("CTC|DataParallel", type_name(function)):
        return False
    if live.is_model(function):
        return values.entered(site) is None or (len(site.node.args) == 1 and not site.node.keywords and _is_whole(site))
    name = called_name(site.node)
    return name in ("cat", "stack", "eq", "where", "matmul") or live.package(function) == "torch.nn.functional"


def _is_whole(site: Expr) -> bool:
    """Whether a user's module needs its input beside its weights: it moves nothing itself."""
    scope = values.entered(site)
    assert scope and scope.function
    moves_input = any(called_name(node) in ("to", "cuda", "cpu", "numpy") for node in ast.walk(scope.function))
    return not moves_input
