"""A device that comes from an attribute or a default, which no move updates."""

import ast

from gpukit.diagnosis.cause import Finding, clash_cause
from gpukit.diagnosis.evidence import live, values
from gpukit.diagnosis.evidence.clash import Clash
from gpukit.diagnosis.evidence.culprits import subject, trimmed
from gpukit.diagnosis.evidence.moves import astray
from gpukit.diagnosis.evidence.trail import Step, follow
from gpukit.diagnosis.fixes.moving import device_passed, device_read
from gpukit.diagnosis.fixes.spelling import target
from gpukit.diagnosis.wording import label
from gpukit.report import Culprit
from gpukit.source.units import holds


@clash_cause("remembered-device", rank=28)
def remembered_device(clash: Clash) -> Finding | None:
    call = astray(clash)
    given = values.device_argument(call) if call else None
    if call is None or given is None:
        return None
    name, trail, caller = subject(trimmed(clash.trail)).name, follow(given, clash.device), given.scope.caller
    name = name if name.isidentifier() else call.text
    if trail[0].binding and trail[0].binding.how == "default" and caller and isinstance(caller.node, ast.Call):
        to = target(caller, clash.expected)
        note = f"`{given.scope.name}` is called without `{given.text}` in {label(caller)}"
        note += f", so it uses its default, {clash.device}."
        return Finding(name, call, [note], f"pass `{given.text}={to.text}`.", device_passed(caller, given.text, to))
    held = next((step for step in trail if step.holder), None)
    if held is None or held.expr.scope.receiver is None:
        return None
    made = held.binding.target if held.binding else None
    notes = [
        f"It is put on `{held.name}` in {label(call)}.",
        f"`{held.name}`{f', set in {label(made)},' if made else ''} still says {clash.device}: "
        "it is an ordinary attribute, which moving the model does not update.",
    ]
    text, readings = _present_device(clash, held)
    changes = device_read(held.expr, readings, text) if held.expr.scope.name != "__init__" else []
    also = Culprit(held.name, clash.device, clash.expected, made.place if made else None)
    return Finding(name, made or call, notes, f"ask where things are now, with `{text}`.", changes, more=[also])


def _present_device(clash: Clash, held: Step) -> tuple[str, list[ast.AST]]:
    """What to read instead of a stale `self.device`, and the readings for which that holds."""
    assert held.holder
    at, owner = held.expr, held.holder.owner
    has_parameters = live.is_model(owner) and any(each.role == "parameter" for each in at.program.tensors(owner))
    if not has_parameters or at.program.devices(owner) != {clash.expected}:
        return target(at, clash.expected, beside=clash.other, neighbourly=True).text, [at.node]
    home = next(each for each in at.unit.ancestors(at.node) if isinstance(each, ast.ClassDef))
    readings: list[ast.AST] = [
        node
        for node in at.unit.index.attributes[held.holder.name]
        if isinstance(node.ctx, ast.Load) and holds(home, node) and at.at(node).text == held.name
        if getattr(at.unit.function(node), "name", "") != "__init__"
    ]
    return f"next({at.scope.receiver}.parameters()).device", readings
