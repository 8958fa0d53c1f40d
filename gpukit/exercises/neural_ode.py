"""Checks for lesson 6."""

from typing import Any

import torch

from gpukit.exercises.trying import need, need_values, on_each_device


def _gravity(gravity: Any) -> None:
    def attempt(device: torch.device) -> None:
        field = gravity().to(device)
        need(field.pull.device == device, f"After .to('{device}'), pull is on {field.pull.device}.")
        need(not any(parameter.requires_grad for parameter in field.parameters()), "pull must not be trained.")
        need_values(field(0.0, torch.ones(2, device=device)), torch.tensor([-0.1, -9.9], device=device))

    on_each_device(attempt)


def _with_time(with_time: Any) -> None:
    def attempt(device: torch.device) -> None:
        for time in (torch.tensor(3.0), torch.tensor(3.0, device=device)):
            joined = with_time(time, torch.zeros(2, 1, device=device))
            need_values(joined, torch.tensor([[0.0, 3], [0, 3]], device=device))

    on_each_device(attempt)


def _learnable_rate(learnable_rate: Any) -> None:
    def attempt(device: torch.device) -> None:
        rate = learnable_rate(device)
        need(rate.is_leaf and rate.requires_grad, "An optimizer cannot train this. Make the parameter last.")
        need_values(rate, torch.ones(2, device=device))

    on_each_device(attempt)


EXERCISES = (_gravity, _with_time, _learnable_rate)
