"""Checks for lesson 3."""

from typing import Any

import torch

from gpukit.exercises.trying import need, need_values
from gpukit.movement import transfers


def _move_batch(move_batch: Any) -> None:
    ids = torch.tensor([3, 1])
    batch = {"ids": ids, "text": ["three", "one"]}
    moved = move_batch(batch, torch.device("cuda"))
    need(moved["ids"].is_cuda, "The tensors are still on the CPU.")
    need_values(moved["ids"], ids.cuda())
    need(moved.get("text") == ["three", "one"], "What is not a tensor should stay as it was.")
    need(batch["ids"] is ids, "It changed the dictionary that it was given.")


def _on_device(on_device: Any) -> None:
    source = ((torch.full((2,), float(index)), torch.tensor([index])) for index in range(4))
    batches = iter(on_device(source, torch.device("cuda")))
    images, labels = next(batches)
    need_values(images, torch.zeros(2, device="cuda"))
    need_values(labels, torch.tensor([0], device="cuda"))
    need(next(source, None) is not None, "It moved every batch before handing over the first.")
    need(len(list(batches)) == 2, "It should go on to the last batch.")


def _count_matches(count_matches: Any) -> None:
    pairs = [(torch.tensor([1, 2, 3]).cuda(), torch.tensor([1, 0, 3]).cuda())] * 5
    with transfers() as seen:
        count = count_matches(pairs)
    need(type(count) is int and count == 10, "It should return the number of matches as an int.")
    need(seen.to_host.count == 1, f"It reads from the GPU {seen.to_host.count} times for 5 pairs. Add up there first.")


EXERCISES = (_move_batch, _on_device, _count_matches)
