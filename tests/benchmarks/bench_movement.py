"""`to`, the device loader, the preloaded loader and `save`, each beside what it replaces.

    python -m tests.benchmarks.bench_movement [--device cuda] [--simulate]

The sides of each comparison take turns, in rotating order, and the ratio is the median of the rounds' ratios. All but
`save` use this process's CPU time, on one thread. `save` uses the wall clock, since waiting for the disk is part of it.
On the default device, the CPU, no copy hides gpukit's own overhead. The exit status is 1 if a goal is missed.

- to: a nested batch (dicts, lists, a named tuple, strings and numbers around 13 small tensors), and a bare pair.
- loaders: one shuffled epoch, in batches of 64, of a TensorDataset with the shapes and dtypes of MNIST's 10,000 test
  digits. The values are random, and the time does not depend on them. Preloading itself is timed with the epoch.
- save: a model and its Adam state, against `torch.save` of their state dicts with the same two fsyncs (file, folder).
"""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections import namedtuple
from pathlib import Path

import torch
from accelerate.utils import send_to_device
from lightning_fabric.utilities import move_data_to_device
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gpukit

Target = namedtuple("Target", "boxes labels")


def compare(ours, others, *, rounds, repeat=1, clock=time.process_time):
    """Our time over that of the fastest other side, and each side's median time for one call."""
    sides = [ours, *others]
    times = [[] for _ in sides]
    for turn in range(rounds + 1):
        for offset in range(len(sides)):
            index = (turn + offset) % len(sides)
            start = clock()
            for _ in range(repeat):
                sides[index]()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            if turn:  # the first round warms up
                times[index].append((clock() - start) / repeat)
    fastest = min(times[1:], key=statistics.median)
    ratio = statistics.median(a / b for a, b in zip(times[0], fastest, strict=True))
    return ratio, [statistics.median(side) for side in times]


def moving(device):
    nested = {
        "inputs": {"ids": torch.ones(8, 16), "mask": torch.ones(8, 16)},
        "images": [torch.ones(3, 8, 8) for _ in range(4)],
        "targets": [Target(torch.ones(2, 4), torch.ones(2)) for _ in range(3)],
        "meta": {"names": ["a", "b", "c"], "epoch": 3, "weight": (torch.ones(8), 0.5)},
    }
    for name, batch in (("a nested batch", nested), ("a pair", [torch.ones(8, 16), torch.ones(8)])):
        ours, *peers = (lambda f=f, b=batch: f(b, device) for f in (gpukit.to, send_to_device, move_data_to_device))
        yield f"to, {name} / faster of accelerate, Fabric", 1.0, compare(ours, peers, rounds=31, repeat=300)


def loading(device):
    digits = TensorDataset(torch.rand(10_000, 1, 28, 28), torch.randint(10, (10_000,)))
    stock = DataLoader(digits, batch_size=64, shuffle=True)

    def by_hand():
        for images, labels in stock:
            images, labels = images.to(device), labels.to(device)

    def epoch(**options):
        for _images, _labels in gpukit.to(stock, device, **options):
            pass

    yield "device loader / hand-written loop", 1.05, compare(epoch, [by_hand], rounds=41)
    yield "preloaded loader / stock loader", 1 / 5, compare(lambda: epoch(preload=True), [by_hand], rounds=15)


def saving(device, folder):
    def stock(model, optimizer):
        with open(folder / "stock.pt", "wb") as file:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())
        if os.name == "posix":
            os.fsync(descriptor := os.open(folder, os.O_RDONLY))
            os.close(descriptor)

    def sides(layers, width):
        model = nn.Sequential(*(nn.Linear(width, width) for _ in range(layers))).to(device)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(1, width, device=device)).sum().backward()
        optimizer.step()
        state = {"model": model, "optimizer": optimizer}
        return lambda: gpukit.save(state, folder / "ours.pt"), [lambda: stock(model, optimizer)]

    for name, layers, width in (("48 MiB in 32 tensors", 4, 1024), ("5 MiB in 800 tensors", 100, 64)):
        yield f"save, {name} / torch.save", 1.2, compare(*sides(layers, width), rounds=21, clock=time.perf_counter)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--simulate", action="store_true", help="use the simulated GPU")
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.simulate:
        gpukit.simulate()
    device = torch.device("cuda:0") if args.simulate else args.device
    missed = False
    with tempfile.TemporaryDirectory() as folder:
        for section in (moving(device), loading(device), saving(device, Path(folder))):
            for name, goal, (ratio, times) in section:
                missed |= ratio > goal
                each = ", ".join(f"{seconds * 1000:.4g}" for seconds in times)
                print(f"{name:52} {ratio:.3f}  goal {goal:.2f} {'met' if ratio <= goal else 'MISSED'}  ({each} ms)")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
