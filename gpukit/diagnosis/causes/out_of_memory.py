"""Out of memory: which variables hold it, and how to free it without a restart."""

import ast
import re

import torch

from gpukit.diagnosis.cause import Finding, Symptom, cause
from gpukit.diagnosis.evidence import live, values
from gpukit.diagnosis.evidence.bindings import bindings
from gpukit.diagnosis.evidence.facts import Evidence
from gpukit.diagnosis.evidence.memory import bytes_held, keepers, kept_graphs
from gpukit.diagnosis.evidence.scopes import Expr
from gpukit.diagnosis.evidence.values import value
from gpukit.diagnosis.fixes.safety import review
from gpukit.diagnosis.wording import label, listed, short
from gpukit.report import Culprit
from gpukit.source import patches
from gpukit.source.patches import Patch
from gpukit.source.units import holds

_SHOWN = 4
# A holder is worth naming from one part in this many.
_SHARE = 20
_FORGET = "import sys; sys.last_value = sys.last_traceback = sys.last_exc = get_ipython().InteractiveTB.tb = None"
_GENERAL = ("The GPU ran out of memory.", "work in smaller batches, or `del` tensors that you no longer need.")


@cause("out-of-memory", Symptom(RuntimeError, r"(CUDA|MPS backend|XPU|HIP) (error: )?out of memory"), general=_GENERAL)
def out_of_memory(evidence: Evidence) -> Finding | None:
    number = re.search(r"GPU (\d+)", evidence.message)
    device = (
        "mps:0"
        if "MPS" in evidence.message
        else f"{'xpu' if 'XPU' in evidence.message else 'cuda'}:{number[1] if number else 0}"
    )
    wanted = re.search(r"Tried to allocate ([\d.]+ \w+)", evidence.message)
    roots, places = keepers(evidence.program)
    held, graphs, also = bytes_held(roots, device)
    kept = next(kept_graphs(roots, places, graphs), None)
    is_counted = device.startswith("cuda") and torch.cuda.is_initialized()
    total = max(torch.cuda.memory_allocated(device) if is_counted else 0, held.total())
    names = [name for name, count in held.most_common(_SHOWN) if count and count * _SHARE >= total]
    shares = [f"`{name}` ({_size(held[name])})" for name in names]
    if (rest := total - held.total()) and rest * _SHARE >= total:
        shares.append(f"graphs kept for a backward pass, and other tensors without a name ({_size(rest)})")
    notes = [f"Held by {', '.join(shares)}." if shares else ""]
    outputs = [name for name in names if name.startswith("Out[")] + [
        each for name in names for each in also.get(name, ())
    ]
    if outputs:
        notes.append(f"The notebook keeps the results it displays, such as `{outputs[0]}`; `%reset -f out` frees them.")
    if evidence.site.unit.file is None:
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

    made = [
        next((each.target for each in bindings(name, places[name])), None) if name in places else None for name in names
    ]
    return Finding(
        names[0] if names else "",
        kept[1] if kept else next(iter(made), None),
        notes,
        advice,
        changes,
        message=f"Out of memory on {device}" + (f": there is no room for another {wanted[1]}." if wanted else "."),
        site=evidence.site,
        device=device,
        more=[
            Culprit(short(name), device, None, at.place if at else None)
            for name, at in zip(names[1:], made[1:], strict=True)
        ],
    )


@cause("out-of-memory", Symptom(RuntimeError, r"^Invalid buffer size: [\d.]+ \w+"), general=_GENERAL)
def too_large(evidence: Evidence) -> Finding:
    """MPS limits the size of one tensor, however much memory is free."""
    site, wanted = evidence.site, evidence.message.partition(": ")[2].strip()[:20]
    return Finding(
        site.text,
        site,
        ["The limit is on a single tensor, so freeing other memory does not help."],
        "make that tensor smaller: use smaller batches, shorter sequences or smaller images, or work in chunks.",
        message=f"`{short(site.text)}` needs a tensor of {wanted}, which is more than this Mac's GPU allows.",
        site=site,
        device="mps:0",
    )


def _detached(name: str, given: Expr) -> list[Patch]:
    """Only where the collection plainly is a record: its items had their own backward pass, or there is none."""
    calls = (given.at(each) for each in given.unit.index.calls.get("backward", ()))
    passes = [
        values.receiver(each) for each in calls if not given.scope.function or holds(given.scope.function, each.node)
    ]
    added = {given.at(node).text for node in ast.walk(given.node) if isinstance(node, ast.expr)} - {name}
    if any(each is None or each.text not in added for each in passes):
        return []
    changes = patches.append(given.unit, given.node, ".item()" if live.is_scalar(value(given)) else ".detach()")
    return review(changes, f"No gradient can then flow back through what `{name}` collects.")


def _size(count: float) -> str:
    for unit in ("bytes", "KiB", "MiB", "GiB"):
        if count < 1024 or unit == "GiB":
            break
        count /= 1024
    return f"{count:.0f} {unit}" if unit == "bytes" else f"{count:.1f} {unit}"
