"""Checks for lesson 1."""

from typing import Any

import numpy as np
import torch
from torch import nn

from gpukit.exercises.trying import need, need_values, on_each_device


def _add_noise(add_noise: Any) -> None:
    def attempt(device: torch.device) -> None:
        x = torch.ones(10_000, device=device)
        noisy = add_noise(x)
        need(noisy.device == device, f"The result is on {noisy.device}, but x is on {device}.")
        need(0.08 < (noisy - 1).std() < 0.12, "The noise should keep its spread of 0.1.")

    on_each_device(attempt)


def _move_all(move_all: Any) -> None:
    moved = move_all([torch.zeros(2), torch.ones(3)], torch.device("cuda"))
    need(all(tensor.is_cuda for tensor in moved), "They are still on the CPU. What becomes of each copy?")
    need(len(moved) == 2, "There should be as many tensors as were given.")
    need_values(moved[1], torch.ones(3, device="cuda"))


def _as_array(as_array: Any) -> None:
    for tensor in (torch.ones(2, device="cuda"), torch.ones(2, device="cuda", requires_grad=True), torch.ones(2)):
        array = as_array(tensor)
        need(isinstance(array, np.ndarray) and array.tolist() == [1, 1], "It should be an array of the same values.")


def _devices_of(devices_of: Any) -> None:
    both = {torch.device("cuda:0"), torch.device("cpu")}
    need(devices_of(nn.Sequential(nn.Linear(1, 1).cuda(), nn.Linear(1, 1))) == both, "It misses a later layer.")
    with_buffers = nn.Sequential(nn.Linear(1, 1).cuda(), nn.BatchNorm1d(1, affine=False))
    need(devices_of(with_buffers) == both, "It misses the buffers.")
    need(devices_of(nn.Linear(1, 1)) == {torch.device("cpu")}, "It is wrong for a module on the CPU.")


EXERCISES = (_add_noise, _move_all, _as_array, _devices_of)
