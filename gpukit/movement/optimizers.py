"""Moving an optimizer's state to where PyTorch would have made it."""

from collections.abc import Callable
from typing import Any

import torch

# Scalars that Python reads at every step. On a GPU each read would be a wait.
_COUNTERS = ("step", "mu_product")


def move_optimizer(optimizer: torch.optim.Optimizer, move: Callable[[Any], Any]) -> None:
    """`move` takes a parameter or a piece of state to the device."""
    for group in optimizer.param_groups:
        parameters = group["params"]
        for position, parameter in enumerate(parameters):
            moved = parameters[position] = move(parameter)
            if moved is not parameter and parameter in optimizer.state:
                optimizer.state[moved] = optimizer.state.pop(parameter)
            state = optimizer.state.get(moved, {})
            for name, value in state.items():
                state[name] = value.cpu() if _stays_on_host(optimizer, group, name, value) else move(value)
        for name, value in group.items():
            if isinstance(value, torch.Tensor) and not _stays_on_host(optimizer, group, "step", value):
                group[name] = move(value)


def settle_counters(optimizer: torch.optim.Optimizer) -> None:
    """Put each counter on the host, or beside its parameter, as a fresh optimizer would have it."""
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for name in _COUNTERS:
                if isinstance(value := state.get(name), torch.Tensor):
                    state[name] = value.to("cpu" if _stays_on_host(optimizer, group, name, value) else parameter.device)


def _stays_on_host(optimizer: torch.optim.Optimizer, group: dict[str, Any], name: str, value: object) -> bool:
    counts_on_device = group.get("capturable") or group.get("fused") or isinstance(optimizer, torch.optim.ASGD)
    return name in _COUNTERS and isinstance(value, torch.Tensor) and value.dim() == 0 and not counts_on_device
