"""The kernel's device and its GPUs' memory. Looking neither imports torch nor initialises CUDA."""

import functools
import os
import sys
import warnings
from typing import Any

import gpukit
from gpukit.placement.record import size_text


def status() -> dict[str, Any]:
    """`device` is None until the user imports torch."""
    if "torch" not in sys.modules:
        return {"device": None, "gpus": 0, "simulated": False}
    if gpukit.is_simulated():
        return {"device": "cuda", "gpus": sys.modules["torch"].cuda.device_count(), "simulated": True}
    device, gpus = _real_device()
    return {"device": device, "gpus": gpus, "simulated": False}


def _real_device() -> tuple[str, int]:
    return _detect(os.environ.get("CUDA_VISIBLE_DEVICES"), sys.modules["torch"].cuda.is_initialized())


@functools.cache
def _detect(visible: str | None, initialised: bool) -> tuple[str, int]:
    """Asked again only when an argument changes. `gpukit.device()` would start CUDA's driver, which spoils forking."""
    import torch

    if gpus := _count_gpus(initialised):
        return "cuda", gpus
    if torch.backends.mps.is_available():
        return "mps", 0
    return "xpu" if torch.xpu.is_initialized() else "cpu", 0


def _count_gpus(initialised: bool) -> int:
    import torch

    if initialised or not torch.backends.cuda.is_built():
        return torch.cuda.device_count()
    # `device_count` falls back on the driver when the management library does not answer.
    count = torch.cuda._device_count_amdsmi if torch.version.hip else torch.cuda._device_count_nvml
    with warnings.catch_warnings(action="ignore"):  # of a broken driver, in a cell that did not ask
        return max(count(), 0)


def memory() -> list[dict[str, Any]]:
    """What this kernel's tensors take on each GPU. The size of a real card is unknown until CUDA is in use."""
    now = status()
    return [_memory(index, now["simulated"]) for index in range(now["gpus"])]


def _memory(index: int, simulated: bool) -> dict[str, Any]:
    import torch

    if not (simulated or torch.cuda.is_initialized()):
        return {"device": f"cuda:{index}", "name": "", "fraction": 0, "text": "not in use yet"}
    card, used = torch.cuda.get_device_properties(index), torch.cuda.memory_allocated(index)
    return {
        "device": f"cuda:{index}",
        "name": "simulated" if simulated else card.name,
        "fraction": used / max(card.total_memory, 1),
        "text": f"{size_text(used)} of {size_text(card.total_memory)}",
    }


def switch_simulator(on: bool) -> str | None:
    """Turn the simulated GPU on or off. Returns the reason if that cannot be done."""
    from gpukit import simulator

    if not on:
        simulator.stop()
    elif not simulator.is_simulated():
        import torch

        if torch.cuda.is_available():
            return "This kernel has a real GPU, so there is nothing to simulate."
        simulator.simulate()
    return None
