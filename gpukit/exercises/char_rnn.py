"""Checks for lesson 5."""

from typing import Any

import torch

from gpukit.exercises.trying import need_values, no_transfers, on_each_device


def _shift_right(shift_right: Any) -> None:
    def attempt(device: torch.device) -> None:
        codes = torch.tensor([[5, 6, 7], [1, 2, 3]], device=device)
        with no_transfers():
            shifted = shift_right(codes)
        need_values(shifted, torch.tensor([[0, 5, 6], [0, 1, 2]], device=device))

    on_each_device(attempt)


def _one_hot(one_hot: Any) -> None:
    def attempt(device: torch.device) -> None:
        codes = torch.tensor([2, 0], device=device)
        with no_transfers():
            encoded = one_hot(codes, 4)
        need_values(encoded, torch.tensor([[0.0, 0, 1, 0], [1, 0, 0, 0]], device=device))

    on_each_device(attempt)


def _pack(pack: Any) -> None:
    sentences, lengths = torch.tensor([[1, 2, 3], [4, 0, 0]]).cuda(), torch.tensor([3, 1]).cuda()
    need_values(pack(sentences, lengths).data, torch.tensor([1, 4, 2, 3]).cuda())


EXERCISES = (_shift_right, _one_hot, _pack)
