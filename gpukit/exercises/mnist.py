"""Checks for lesson 2."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from gpukit.exercises.trying import need, need_values, on_each_device


def _always_says(digit: int) -> nn.Module:
    layer = nn.Linear(28 * 28, 10)
    layer.load_state_dict({"weight": torch.zeros(10, 28 * 28), "bias": torch.eye(10)[digit]})
    return nn.Sequential(nn.Flatten(), layer)


def _count_correct(count_correct: Any) -> None:
    images, labels = torch.zeros(4, 1, 28, 28), torch.tensor([7, 7, 7, 2])
    for digit, right in ((7, 3), (2, 1)):
        counted = count_correct(_always_says(digit), images, labels)
        need(counted == right, "The count does not depend on the model that is passed in.")
    need(count_correct(_always_says(7).cuda(), images.cuda(), labels.cuda()) == 3, "The count is wrong on the GPU.")


def _classify(classify: Any) -> None:
    def attempt(device: torch.device) -> None:
        model = _always_says(4).to(device)
        digit = classify(model, torch.zeros(1, 28, 28))
        need(type(digit) is int and digit == 4, "It should return the model's guess as an int.")
        need(next(model.parameters()).device == device, "It moved the model. Move the picture instead.")

    on_each_device(attempt)


def _gpu_twin(gpu_twin: Any) -> None:
    model = nn.Linear(2, 1)
    twin, optimizer = gpu_twin(model)
    need(twin.weight.is_cuda and not model.weight.is_cuda, "The copy should be on the GPU, and the model stay put.")
    before = twin.weight.detach().clone()
    twin(torch.ones(2, device="cuda")).sum().backward()
    optimizer.step()
    need(not twin.weight.equal(before), "A step leaves the copy as it was. Whose parameters does the optimizer have?")


def _weighted_loss(weighted_loss: Any) -> None:
    def attempt(device: torch.device) -> None:
        scores, labels = torch.eye(10, device=device)[:2], torch.tensor([0, 5], device=device)
        weights = torch.arange(1.0, 11.0, device=device)
        need_values(weighted_loss(scores, labels, weights.tolist()), F.cross_entropy(scores, labels, weight=weights))

    on_each_device(attempt)


EXERCISES = (_count_correct, _classify, _gpu_twin, _weighted_loss)
