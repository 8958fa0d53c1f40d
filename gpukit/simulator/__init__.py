"""A simulated CUDA device: real numbers on the CPU, and PyTorch's own errors where CUDA raises them.

Importing this package, `is_simulated()` and `stop()` do not import torch.
"""

import operator
import sys
from dataclasses import dataclass, field
from typing import Self

from gpukit.simulator.settings import MAX_GPUS, Settings, format_bytes, parse_bytes

__all__ = ["Simulation", "is_simulated", "simulate", "stop"]

_SESSION = "gpukit.simulator.session"


@dataclass(frozen=True, repr=False)
class Simulation:
    """What `simulate()` set up. Leaving it as a `with` block restores the state before that call."""

    _settings: Settings
    _before: Settings | None = field(compare=False)
    _real: bool

    def stop(self) -> None:
        """Turn the simulated GPU off. Tensors that were on it become CPU tensors."""
        stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        from gpukit.simulator import session

        session.apply(self._before)

    def __repr__(self) -> str:
        gpus, memory = self._settings.gpus, self._settings.memory
        if self._real:
            cap = f" This process may use {format_bytes(memory)} of each GPU." if memory else ""
            return f"This machine has real CUDA, so nothing is simulated.{cap}"
        size = f" with {format_bytes(memory)}{' each' * (gpus > 1)}" if memory else ""
        what = "1 GPU (cuda:0)" if gpus == 1 else f"{gpus} GPUs (cuda:0 to cuda:{gpus - 1})"
        return f"Simulating {what}{size}. The work runs on the CPU."


def simulate(gpus: int = 1, memory: int | str | None = None) -> Simulation:
    """Turn on a simulated GPU, so that code written for CUDA runs, and fails, as it would there.

    `memory` is each GPU's size, in bytes or as text such as "2GiB". Calling this again only applies
    the new arguments. With real CUDA nothing is simulated: `memory` then caps this process's share
    of each card, and asking for more GPUs than exist raises.
    """
    if isinstance(gpus, bool) or not hasattr(gpus, "__index__"):
        raise TypeError(f"gpus must be a whole number, not {gpus!r}")
    if not 1 <= gpus <= MAX_GPUS:
        raise ValueError(f"gpus must be from 1 to {MAX_GPUS}, not {gpus}")
    settings = Settings(operator.index(gpus), None if memory is None else parse_bytes(memory))

    from gpukit.simulator import hooks

    hooks.require_all()

    from gpukit.simulator import session

    before = session.apply(settings)
    return Simulation(settings, before, _real=not is_simulated())


def is_simulated() -> bool:
    """Whether "cuda" is the simulated GPU just now."""
    return bool(getattr(sys.modules.get(_SESSION), "simulating", False))


def stop() -> None:
    """Turn the simulated GPU off, if it is on. Tensors that were on it become CPU tensors."""
    if session := sys.modules.get(_SESSION):
        session.apply(None)
