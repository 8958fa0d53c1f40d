"""Layers or parameters in a plain list or dict, of which their module knows nothing."""

from gpukit.diagnosis.cause import Finding, clash_cause
from gpukit.diagnosis.evidence import live
from gpukit.diagnosis.evidence.clash import Clash
from gpukit.diagnosis.evidence.live import CPU
from gpukit.diagnosis.evidence.models import first_made, holds_layers, missed_step
from gpukit.diagnosis.fixes.registering import as_container, container_stem
from gpukit.diagnosis.remedies import register_all
from gpukit.placement.looking import type_name


@clash_cause("plain-container", rank=22)
def plain_container(clash: Clash) -> Finding | None:
    step = missed_step(clash)
    if step is None or step.holder is None or not holds_layers(step.value) or CPU not in (clash.device, clash.expected):
        return None
    made, wrapper = step.binding or first_made(step.holder), "Dict" if live.is_mapping(step.value) else "List"
    notes = [
        f"`{step.name}` is a plain {type_name(step.value)}, so the module does not know what is in it.",
        "`.to()` does not move those items, the optimizer does not train them, and `state_dict()` does not save them.",
    ]
    advice = f"keep them in an `nn.{container_stem(step.value)}{wrapper}`."
    return register_all(
        clash, step, Finding(step.name, made.target if made else None, notes, advice, as_container(step))
    )
