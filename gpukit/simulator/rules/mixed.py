"""The verdict on a call whose operands are on several devices."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpukit.simulator.machine import Gpu, machine
from gpukit.simulator.rules.checks import SAME_DEVICE, Refused
from gpukit.simulator.rules.rehearsal import rehearse
from gpukit.simulator.tags import gpu_of, name_of, tensors_in

# PyTorch's own checks name the doubles' device. Other errors that mention it are the rehearsal's own failures.
_DEVICE_WORDS = re.compile(r"\b(meta|Meta|META)(?=\b|[A-Z][a-z]+Type)")
_ABOUT_DEVICES = re.compile(r"\b[Dd]evices?\b|\b(cpu|CPU)\b")
_OWN_FAILURES = re.compile(r"meta tensor|DispatchStub|Could not run|Multiple dispatch failed|data pointer")


@dataclass(frozen=True)
class Verdict:
    places: tuple[int | None, ...] = ()  # of the results; the last holds for any further ones
    error: tuple[type[Exception], str] | None = None

    def place_of(self, position: int) -> Gpu | None:
        index = self.places[min(position, len(self.places) - 1)]
        return None if index is None else machine.gpus[index]


_allowed: dict[Any, Verdict] = {}


def _signature(value: Any) -> Any:
    """What of an argument can bear on the verdict."""
    if isinstance(value, Tensor):
        gpu = gpu_of(value)
        return gpu and gpu.index, value.dim(), value.dtype, min(value.numel(), 2), value.layout
    if isinstance(value, list | tuple):
        return tuple(map(_signature, value))
    return value if value is None or isinstance(value, bool | str) else type(value)


def judge(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Verdict:
    with torch._C.DisableTorchFunction():
        key = (func, _signature(args), tuple(kwargs), _signature(tuple(kwargs.values())))
        if key in _allowed:
            return _allowed[key]
        tensors = list(tensors_in((args, kwargs)))
        home = next(filter(None, map(gpu_of, tensors)))
        if any(t.layout is not torch.strided or t.is_nested or t.is_quantized or not t.is_cpu for t in tensors):
            return _general_rule(tensors, home)
    try:
        verdict = Verdict(tuple(rehearse(func, args, kwargs, home.index)) or (home.index,))
    except Refused as refusal:
        return Verdict(error=(refusal.kind, str(refusal)))
    except Exception as error:
        text = str(error)
        if _ABOUT_DEVICES.search(text) and not _OWN_FAILURES.search(text):
            return Verdict(error=(type(error), _DEVICE_WORDS.sub(lambda m: "cuda" if m[1] == "meta" else "CUDA", text)))
        return Verdict((home.index,))  # not about devices: the real run raises it, if it is real
    if len(_allowed) > 4096:
        _allowed.clear()
    _allowed[key] = verdict
    return verdict


def _general_rule(tensors: list[Tensor], home: Gpu) -> Verdict:
    """For layouts that have no double: one device, CPU scalars aside."""
    for tensor in tensors:
        gpu = gpu_of(tensor)
        if gpu is not home and (gpu or (tensor.dim() and tensor.is_cpu)):
            return Verdict(error=(RuntimeError, f"{SAME_DEVICE}found at least two devices, {home} and {name_of(gpu)}!"))
    return Verdict((home.index,))
