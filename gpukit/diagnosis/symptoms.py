"""Tell by an error's class and text what sort of device mistake it may be, and hand it to that sort's causes."""

import re
from collections.abc import Callable
from dataclasses import replace
from types import TracebackType

from gpukit.diagnosis import mismatch
from gpukit.diagnosis.causes import containers, generators, host, ineffective, leaves, loading, machine, memory, mps
from gpukit.diagnosis.clash import devices_named
from gpukit.diagnosis.findings import Finding, Kind, site_of, to_report
from gpukit.diagnosis.scopes import Program
from gpukit.diagnosis.trail import follow, see_through_partials
from gpukit.diagnosis.values import arguments
from gpukit.placement import DeviceMismatchError
from gpukit.report import Fix, Report
from gpukit.source import record
from gpukit.source.units import called_name

# Tests set this, so that a fault in a cause is raised instead of covered by the general report.
STRICT = False

Cause = Callable[[Program, str], Finding | None]

_MISMATCH = (
    r"(?i)same device|two (different )?devices|on (a )?different devices?|expected device"
    r"|too many CPU scalars|CPU Scalar support"
    r"|Input type \(.*\) and (weight|bias) type|must have its parameters and buffers on device"
    r"|assign a gradient (with device type|located on)|Placeholder storage has not been allocated"
    r"|is on \w+(:\d+)?,? but expected (it to be )?on|Expected object of (device type|backend)"
    r"|not on the expected device"
    r"|to be on (the )?(cuda|gpu|mps)|mps tensor.*(cpu|expected)|Passed CPU tensor to MPS"
)
# A mistake of dtype is worded so too, or the words need not be PyTorch's: the operands have to bear these out.
_PERHAPS_MISMATCH = (
    r"Mismatched Tensor types in NNPack|(be|not) (an? |on (the )?)?MPS\b|expected MPS tensors|MPS device expected"
)
# The first match decides. Where the text alone proves a device mistake, a kind stands by in case no cause is found.
_SYMPTOMS: tuple[tuple[type[BaseException], str, Cause, Kind | None], ...] = (
    (RuntimeError, r"(CUDA|MPS backend|XPU|HIP) (error: )?out of memory", memory.out_of_memory, Kind.OUT_OF_MEMORY),
    (RuntimeError, r"^Invalid buffer size: [\d.]+ \w+", memory.too_large, Kind.OUT_OF_MEMORY),
    (
        Exception,
        r"MPS framework doesn't support float64|float64 is not supported on MPS",
        mps.float64,
        Kind.MPS_FLOAT64,
    ),
    (RuntimeError, r"operator '.*' is not current(ly)? implemented for the MPS", mps.operator, Kind.MPS_OPERATOR),
    (
        RuntimeError,
        r"Storage device not recognized: mps|restore data location.*tagged with mps",
        machine.checkpoint,
        Kind.MPS_CHECKPOINT,
    ),
    (
        RuntimeError,
        r"not linked with support for mps|without (MPS backend|ATen_mps)|MPS backend is supported on [mM]acOS"
        r"|'aten::empty[\w.]*' with arguments from the 'MPS' backend|type MPS is not supported for torch.Generator",
        machine.no_mps,
        Kind.NO_MPS,
    ),
    (TypeError, r"can't convert (?!meta)\S+ device type tensor to numpy", host.to_numpy, Kind.NEEDS_CPU),
    (
        RuntimeError,
        r"'lengths' argument should be.*got 1D (cuda|mps|xpu)|tensor_split expected.*on cpu",
        host.lengths,
        Kind.NEEDS_CPU,
    ),
    (TypeError, r"RNG state must be a torch.ByteTensor|expected a torch.ByteTensor", host.random_state, None),
    (
        Exception,
        r"legacy constructor expects device|expected TensorOptions\(.*device=cpu.*device=(?!cpu)|expected CPU \(got",
        host.legacy_constructor,
        None,
    ),
    (
        RuntimeError,
        r"re-initialize CUDA in forked|(?s:DataLoader worker.*CUDA error: initialization error)",
        loading.in_worker,
        Kind.CUDA_IN_WORKER,
    ),
    (RuntimeError, r"(?i)only dense CPU tensors can be pinned", loading.pinned, None),
    (
        RuntimeError,
        r"device type for generator but found|generator device but found",
        generators.wrong_generator,
        Kind.GENERATOR_DEVICE,
    ),
    (RuntimeError, r"Attempting to deserialize object on (a )?CUDA device", machine.checkpoint, Kind.CUDA_CHECKPOINT),
    (
        Exception,
        r"not compiled with CUDA|Found no NVIDIA driver|No CUDA GPUs are available"
        r"|torch\.cuda\.\w+ not available|Cannot initialize CUDA without",
        machine.no_cuda,
        Kind.NO_CUDA,
    ),
    (Exception, r"invalid device ordinal|Invalid device id", machine.no_such_gpu, Kind.WRONG_GPU),
    (
        AttributeError,
        r"^'(?!NoneType|builtin_function|method|function)[\w.]+' object has no attribute '(to|cuda|cpu)'",
        containers.cannot_move,
        None,
    ),
    (ValueError, r"can't optimize a non-leaf Tensor|optimizer got an empty parameter list", leaves.not_a_leaf, None),
    (TypeError, r"cannot assign 'torch\.\w+\.\w+' as parameter", leaves.reassigned_parameter, None),
    (TypeError, r"NoneType", leaves.not_a_leaf, None),
    (AttributeError, r"^'NoneType'", leaves.not_a_leaf, None),
    (RuntimeError, _MISMATCH, mismatch.explain, Kind.UNEXPLAINED),
    (ValueError, r"same device|on (a )?different devices?", mismatch.explain, None),
    (Exception, _PERHAPS_MISMATCH, mismatch.explain, None),
    (
        TypeError,
        r"method|function|torch\.device|Invalid device",
        lambda program, _: ineffective.never_called(program),
        None,
    ),
    (
        AttributeError,
        r"^'(builtin_function_or_method|method|function)' object",
        lambda program, _: ineffective.never_called(program),
        None,
    ),
    (
        Exception,
        r"^Invalid device|cuda\(\).*(argument|device)",
        lambda program, _: ineffective.never_called(program),
        None,
    ),
)
_GENERAL = {
    Kind.OUT_OF_MEMORY: (
        "The GPU ran out of memory.",
        "work in smaller batches, or `del` tensors that you no longer need.",
    ),
    Kind.NEEDS_CPU: ("A tensor is on a GPU, where it has to be on the CPU.", "call `.cpu()` on it first."),
    Kind.CUDA_IN_WORKER: (
        "A forked process tried to use the GPU.",
        "keep the data on the CPU in workers, or use `num_workers=0`.",
    ),
    Kind.GENERATOR_DEVICE: (
        "A random generator is on another device than its numbers.",
        "make it with `torch.Generator(device=...)`.",
    ),
    Kind.CUDA_CHECKPOINT: ("A checkpoint was saved from a GPU that is not here.", 'load it with `map_location="cpu"`.'),
    Kind.NO_CUDA: ("CUDA is not available on this machine.", "use the CPU, or call `gpukit.simulate()` first."),
    Kind.MPS_CHECKPOINT: ("A checkpoint was saved from a Mac's GPU.", 'load it with `map_location="cpu"`.'),
    Kind.NO_MPS: ("MPS, a Mac's GPU, is not available here.", "choose the device with `gpukit.device()`."),
    Kind.MPS_FLOAT64: ("A Mac's GPU has no float64.", "use float32 there, or keep this work on the CPU."),
    Kind.MPS_OPERATOR: ("PyTorch lacks this operator on a Mac's GPU.", mps.FALLBACK),
    Kind.WRONG_GPU: (
        "The code asks for a GPU that this machine does not have.",
        "choose one that exists; they are numbered from 0.",
    ),
    Kind.UNEXPLAINED: (
        "Device mismatch: an operation met tensors on two devices.",
        "see where everything is with `gpukit.where()`.",
    ),
}


def diagnose(error: BaseException, traceback: TracebackType | None) -> Report | None:
    if isinstance(error, DeviceMismatchError):
        return _located(error, traceback)
    message = " ".join(each for each in error.args if type(each) is str)[:20_000]
    symptom = next((each for each in _SYMPTOMS if isinstance(error, each[0]) and re.search(each[1], message)), None)
    # "Input type ... and weight type ..." is also how a mix of dtypes is worded.
    if symptom is None or (
        message.startswith("Input type") and len(devices_named(message.partition(" should")[0])) < 2
    ):
        return None
    _, _, cause, kind = symptom
    if kind is Kind.UNEXPLAINED and not re.search(r"(?i)tensor|cuda|cpu|mps|inputs", message):
        return None
    program = Program(record.current(), traceback)
    try:
        site = site_of(program.site) if program.stack else None
        try:
            see_through_partials(program)
            if finding := cause(program, message) if program.stack else None:
                return to_report(finding)
        except Exception:
            # A cause that trips over unusual code must not cost the user the general report.
            if STRICT:
                raise
        return Report(kind.value, "error", _GENERAL[kind][0], site, fix=Fix(_GENERAL[kind][1])) if kind else None
    finally:
        program.close()


def _located(error: DeviceMismatchError, traceback: TracebackType | None) -> Report:
    """`assert_same_device` knows its culprits; the source adds where they come from."""
    report, program = error.report, Program(record.current(), traceback)
    try:
        if not program.stack:
            return report
        given = arguments(program.site) if called_name(program.site.node) else []
        culprits = []
        for culprit in report.culprits:
            use = next((each for each in given if re.match(rf"{re.escape(each.text)}(?!\w)", culprit.name)), None)
            last = follow(use, culprit.device or "")[-1] if use else None
            origin = (last.binding.target if last.binding else last.expr).place if last else culprit.origin
            culprits.append(replace(culprit, origin=origin))
        return replace(report, site=site_of(program.site), culprits=tuple(culprits))
    finally:
        program.close()
