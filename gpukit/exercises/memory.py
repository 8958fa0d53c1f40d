"""Checks for lesson 8."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from gpukit.exercises.trying import need, need_values


def _mean_loss(mean_loss: Any) -> None:
    model = nn.Sequential(nn.Linear(1, 1024), nn.Tanh(), nn.Linear(1024, 1)).cuda()
    inputs, targets = torch.ones(256, 1, device="cuda"), torch.full((256, 1), 5.0, device="cuda")
    expected = (model(inputs) - targets).square().mean().item()
    readings = []

    class Watched(list[Any]):
        def __iter__(self) -> Iterator[Any]:
            for batch in super().__iter__():
                readings.append(torch.cuda.memory_allocated())
                yield batch

    mean = mean_loss(model, Watched([(inputs, targets)] * 6))
    need(abs(mean - expected) < 0.01, "It should return the mean of the batches' losses.")
    need(len(readings) > 1, "It should loop over the batches.")
    need(readings[-1] - readings[1] < 2**20, "The memory in use grows with each batch.")


def _keep_first(keep_first: Any) -> None:
    row = keep_first(torch.arange(1000.0, device="cuda").view(100, 10))
    need_values(row, torch.arange(10.0, device="cuda"))
    need(row.untyped_storage().nbytes() == row.nbytes, "The row is a view, which keeps the whole table alive.")


def _training_bytes(training_bytes: Any) -> None:
    need(training_bytes(nn.Linear(9, 10)) == 1600, "100 float32 parameters should come to 1,600 bytes.")
    need(training_bytes(nn.Linear(9, 10).double()) == 3200, "It is wrong for a float64 model.")


EXERCISES = (_mean_loss, _keep_first, _training_bytes)
