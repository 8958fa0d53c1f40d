"""What a cause found, and the report that it becomes."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from gpukit.diagnosis.scopes import Expr
from gpukit.report import Counterpart, Culprit, Fix, Report, Site
from gpukit.source.patches import Patch, to_edits
from gpukit.source.units import end, start

_NAME_LIMIT = 70


class Kind(StrEnum):
    """Every kind of report. Each has a section in docs/mistakes.md, and keeps its name for ever."""

    MODEL_NOT_MOVED = "model-not-moved"
    DATA_NOT_MOVED = "data-not-moved"
    MOVE_DISCARDED = "move-discarded"
    MOVE_NOT_CALLED = "move-not-called"
    PLAIN_CONTAINER = "plain-container"
    UNREGISTERED_TENSOR = "unregistered-tensor"
    REMEMBERED_DEVICE = "remembered-device"
    LAYER_IN_FORWARD = "layer-in-forward"
    LAYER_REPLACED = "layer-replaced"
    STALE_REFERENCE = "stale-reference"
    COPIED_BEFORE_MOVE = "copied-before-move"
    MOVED_TO_CPU = "moved-to-cpu"
    BORN_ON_CPU = "born-on-cpu"
    LEGACY_TYPE = "legacy-tensor-type"
    CPU_TABLE = "cpu-table"
    OPTIMIZER_STATE = "optimizer-state"
    LEFT_ON_GPU = "left-on-gpu"
    NEEDS_CPU = "needs-cpu"
    CANNOT_MOVE = "cannot-move"
    CUDA_IN_WORKER = "cuda-in-worker"
    PINNED_GPU_DATA = "pinned-gpu-data"
    GENERATOR_DEVICE = "generator-device"
    CUDA_CHECKPOINT = "cuda-checkpoint"
    NO_CUDA = "no-cuda"
    MPS_CHECKPOINT = "mps-checkpoint"
    NO_MPS = "no-mps"
    MPS_FLOAT64 = "mps-float64"
    MPS_OPERATOR = "mps-operator"
    WRONG_GPU = "wrong-gpu"
    OUT_OF_MEMORY = "out-of-memory"
    NON_LEAF = "non-leaf"
    IDLE_OPTIMIZER = "idle-optimizer"
    MIXED_DEVICES = "mixed-devices"
    UNEXPLAINED = "device-mismatch"


@dataclass(frozen=True)
class Finding:
    """A cause. A mismatch leaves the fields from `message` on to be filled in from its operands."""

    kind: Kind
    name: str
    origin: Expr | None
    notes: Sequence[str]
    advice: str
    patches: Sequence[Patch] = ()
    message: str = ""
    site: Expr | None = None
    device: str | None = None
    expected: str | None = None
    counterpart: Counterpart | None = None
    more: Sequence[Culprit] = ()
    # The variables that the patches move, where those are more than the culprit.
    moved: Sequence[str] = ()


def short(name: str) -> str:
    """A name that fits a headline, and is still an expression where it was one."""
    if len(name) <= _NAME_LIMIT:
        return name
    head = name.partition("(")[0]
    return (
        f"{head}(...)"
        if len(head) <= _NAME_LIMIT and head.replace(".", "_").isidentifier()
        else name[:_NAME_LIMIT] + "…"
    )


def label(expr: Expr) -> str:
    return expr.place.label


def listed(names: Sequence[str]) -> str:
    """`a`, `b` and `c`."""
    quoted = [f"`{short(name)}`" for name in names]
    return quoted[0] if len(quoted) == 1 else f"{', '.join(quoted[:-1])} and {quoted[-1]}"


def site_of(expr: Expr) -> Site:
    unit, first, last = expr.unit, start(expr.node), end(expr.node)
    stop = unit.column(last) if last[0] == first[0] else len(unit.lines[first[0] - 1].rstrip())
    span = None if isinstance(expr.node, ast.stmt) else (unit.column(first), stop)
    return Site(**unit.fields(first[0]), span=span, function=expr.scope.name or None)


def culprit_of(finding: Finding) -> Culprit:
    origin = finding.origin.place if finding.origin else None
    return Culprit(short(finding.name), finding.device, finding.expected, origin)


def to_report(finding: Finding, *, warning: bool = False) -> Report:
    return Report(
        kind=finding.kind.value,
        severity="warning" if warning else "error",
        message=finding.message,
        site=site_of(finding.site) if finding.site else None,
        culprits=(culprit_of(finding), *finding.more) if finding.name else (),
        counterpart=finding.counterpart,
        notes=tuple(note for note in finding.notes if note),
        fix=Fix(finding.advice, to_edits(finding.patches)) if finding.advice else None,
    )
