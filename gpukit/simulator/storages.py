"""Storages that say which GPU they are on. `torch.save`, `load`, pickle and deepcopy follow from that."""

from typing import Any

import torch
from torch import UntypedStorage
from torch._C import StorageBase

from gpukit.simulator import mode
from gpukit.simulator.machine import as_device, machine
from gpukit.simulator.patches import Patches
from gpukit.simulator.tags import UNSEEN, gpu_of, tag, tag_storage

_real_device: Any = vars(StorageBase)["device"].__get__


def _device(storage: Any) -> Any:
    gpu = storage._gpukit.gpu
    return gpu.device if gpu else _real_device(storage)


def _new(cls: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    device = kwargs.get("device")
    if device is None or (device := as_device(device)).type != "cuda":
        return StorageBase.__new__(cls, *args, **kwargs)
    gpu = machine.at(device.index)
    if args and isinstance(args[0], int):
        gpu.check_room(args[0])
    storage = StorageBase.__new__(cls, *args, **{**kwargs, "device": "cpu"})
    tag_storage(storage, gpu)
    return storage


def _resize(original: Any, storage: Any, size: int) -> Any:
    result = original(storage, size)
    if gpu := storage._gpukit.gpu:
        tag_storage(storage, gpu)
    return result


def _set(original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.set_`, which modes do not see."""
    __tracebackhide__ = True
    gpu, source = gpu_of(tensor), args[0] if args else kwargs.get("source")
    if source is not None and mode.is_active():
        other = getattr(source, "_untyped_storage", source).device
        if other != tensor.device and "cuda" in (other.type, tensor.device.type):
            raise RuntimeError(
                f'Attempted to set the storage of a tensor on device "{tensor.device}" to a storage on different '
                f'device "{other}".  This is no longer allowed; the devices must match.'
            )
    return tag(original(tensor, *args, **kwargs), gpu)


def install(patches: Patches) -> None:
    patches.wrap(torch.Tensor, "set_", _set)
    patches.set(UntypedStorage, "_gpukit", UNSEEN)
    patches.set(UntypedStorage, "device", property(_device))
    patches.set(UntypedStorage, "__new__", staticmethod(_new))
    patches.wrap(UntypedStorage, "resize_", _resize)
