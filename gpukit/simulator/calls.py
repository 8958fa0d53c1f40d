"""The long way through one operation: every case that the mode's short path leaves."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DisableTorchFunction

from gpukit.simulator import activations, autocast, capacity, randomness
from gpukit.simulator.machine import Gpu, as_device, cuda_error, machine
from gpukit.simulator.names import operator_name
from gpukit.simulator.rules import kernels, mixed
from gpukit.simulator.tags import PINNED, gpu_of, storage_of, tag, tensors_in, type_name

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_NO_HALF_KERNEL = re.compile(r"not implemented for '(Half|BFloat16|ComplexHalf)'|Unsupported dtype Half")
_HOST_FULL = re.compile(r"DefaultCPUAllocator: (?:can't allocate|not enough) memory: you tried to allocate (\d+)")
_TYPE_NAMES = re.compile(r"\btorch\.(\w+Tensor)\b")


def differs_on_cuda(error: RuntimeError) -> bool:
    """Whether CUDA would have succeeded, or failed in other words."""
    text = str(error)
    return bool(_NO_HALF_KERNEL.search(text) or _HOST_FULL.search(text) or _TYPE_NAMES.search(text))


def run(func: Any, args: Args, kwargs: Kwargs) -> Any:
    __tracebackhide__ = True
    if kwargs.get("device") is not None or kwargs.get("pin_memory"):
        first = next(tensors_in(args), None)
        return create(func, args, kwargs, None if first is None else gpu_of(first))
    places = {gpu_of(tensor) for tensor in tensors_in((args, kwargs))}
    if len(places) > 1:
        return _run_mixed(func, args, kwargs)
    gpu = places.pop() if places else None
    return finish(execute(func, args, kwargs, gpu), gpu)


def create(func: Any, args: Args, kwargs: Kwargs, gpu: Gpu | None) -> Any:
    """Run a factory: on the device that it names, or else on `gpu`."""
    __tracebackhide__ = True
    if kwargs.get("device") is not None:
        device = as_device(kwargs["device"])
        if device.type not in ("cpu", "cuda"):
            return func(*args, **kwargs)
        gpu = machine.at(device.index) if device.type == "cuda" else None
        kwargs = {**kwargs, "device": "cpu"}
    if pinned := kwargs.get("pin_memory"):
        if gpu:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        kwargs = {**kwargs, "pin_memory": False}
    if gpu:
        capacity.check_factory(func, args, kwargs, gpu)
    result = finish(execute(func, args, kwargs, gpu), gpu)
    if pinned:
        storage_of(result)._gpukit = PINNED
    return result


def finish(result: Any, gpu: Gpu | None) -> Any:
    __tracebackhide__ = True
    tag(result, gpu)
    if gpu and machine.counting:
        activations.count_saved(result, gpu)
    return result


def _run_mixed(func: Any, args: Args, kwargs: Kwargs) -> Any:
    __tracebackhide__ = True
    verdict = mixed.judge(func, args, kwargs)
    if verdict.error:
        raise verdict.error[0](verdict.error[1])
    on_host = [storage_of(tensor) for tensor in tensors_in((args, kwargs)) if not gpu_of(tensor)]
    result = execute(func, args, kwargs, verdict.place_of(0))
    for position, tensor in enumerate(tensors_in(result)):
        storage = storage_of(tensor)
        if not any(storage is other for other in on_host):
            finish(tensor, verdict.place_of(position))
    return result


def execute(func: Any, args: Args, kwargs: Kwargs, gpu: Gpu | None) -> Any:
    """Compute on the CPU what `gpu` would."""
    __tracebackhide__ = True
    name = operator_name(func)
    randomness.check_generator(kwargs.get("generator"), gpu)
    if gpu is None:
        return func(*args, **kwargs)
    if machine.forked:
        raise cuda_error("initialization error", code=3)
    with contextlib.ExitStack() as stack:
        if torch._C._is_any_autocast_enabled():
            if autocast.looks_inside(func):
                return autocast.run_inside(func, args, kwargs)
            stack.enter_context(autocast.cpu_autocast_off())
            args, kwargs = autocast.cast(name, args, kwargs)
        if refusal := kernels.refusal(name, args, kwargs):
            raise refusal
        if machine.limited:
            capacity.check_operation(func, args, kwargs, gpu)
        if randomness.draws(name):
            kwargs = stack.enter_context(randomness.drawing_on(gpu, func, kwargs))
        try:
            return func(*args, **kwargs)
        except RuntimeError as error:
            if size := _HOST_FULL.search(str(error)):
                raise gpu.out_of_memory(int(size[1])) from None
            if not _NO_HALF_KERNEL.search(str(error)) or not kernels.has_half_kernel(name):
                if all(map(gpu_of, tensors_in((args, kwargs)))):
                    error.args = (_cuda_type_names(str(error), args),)
                raise
        return _in_single_precision(func, args, kwargs)


def _cuda_type_names(text: str, args: Args) -> str:
    names = {type_name(tensor) for tensor in tensors_in(args)}
    return _TYPE_NAMES.sub(lambda m: name if (name := f"torch.cuda.{m[1]}") in names else m[0], text)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return torch.utils._pytree.tree_map_only(Tensor, change, value)


def _in_single_precision(func: Any, args: Args, kwargs: Kwargs) -> Any:
    """CUDA has half-precision kernels that the CPU lacks."""
    wider = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.complex32: torch.complex64}
    with DisableTorchFunction():
        dtypes = {tensor.dtype for tensor in tensors_in(args)}
        half = torch.bfloat16 if torch.bfloat16 in dtypes else torch.float16
        narrower = {torch.float32: half, torch.complex64: torch.complex32}
        out = kwargs.get("out")
        kwargs = {key: value for key, value in kwargs.items() if key != "out"}
        wide_args, kwargs = map_tensors(lambda t: t.to(wider.get(t.dtype, t.dtype)), (args, kwargs))
        result = func(*wide_args, **kwargs)
        if wide_args and result is wide_args[0]:
            return args[0].copy_(result)
        result = map_tensors(lambda t: t.to(narrower.get(t.dtype, t.dtype)), result)
        return out.resize_as_(result).copy_(result) if isinstance(out, Tensor) else result
