"""Checks for lesson 7."""

from typing import Any

import torch

from gpukit.exercises.trying import need, need_values, on_each_device


def _padding_mask(padding_mask: Any) -> None:
    def attempt(device: torch.device) -> None:
        mask = padding_mask(torch.tensor([1, 3], device=device), 3)
        need_values(mask, torch.tensor([[False, True, True], [False, False, False]], device=device))

    on_each_device(attempt)


def _stack(stack: Any) -> None:
    model = stack(4, 3).cuda()
    count = len(list(model.parameters()))
    need(count == 6, f"Three layers have 6 parameters, but the module knows of {count}.")
    need(model(torch.ones(4, device="cuda")).is_cuda, "Its output should be on the GPU.")


def _waves(waves: Any) -> None:
    def attempt(device: torch.device) -> None:
        module = waves(5, 2).to(device)
        need(module.table.device == device, f"After .to('{device}'), the table is on {module.table.device}.")
        need(not module.state_dict(), "The table moves, but it would also be saved.")
        expected = torch.tensor([[[0.0, 0.0], [1.0, 0.5]]], device=device).sin()
        need_values(module(torch.zeros(1, 2, 2, device=device)), expected)

    on_each_device(attempt)


EXERCISES = (_padding_mask, _stack, _waves)
