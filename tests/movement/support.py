"""Things to move, and ways to look at them."""

import collections
import dataclasses
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import gpukit

READS_OLD_FORMAT = torch.__version__ < "2.16"
ZIPPED = [True, pytest.param(False, marks=pytest.mark.skipif(not READS_OLD_FORMAT, reason="no safe loader for it"))]

Pair = collections.namedtuple("Pair", "x y")


@dataclasses.dataclass
class Sample:
    x: object
    y: object


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    y: object


class Holder:
    def __init__(self, value):
        self.value = value


NESTS = {
    "dict": lambda x, y: {"x": x, "y": y},
    "defaultdict": lambda x, y: collections.defaultdict(list, x=x, y=y),
    "OrderedDict": lambda x, y: collections.OrderedDict(x=x, y=y),
    "UserDict": lambda x, y: collections.UserDict(x=x, y=y),
    "list": lambda x, y: [x, y],
    "tuple": lambda x, y: (x, y),
    "deque": lambda x, y: collections.deque([x, y], maxlen=5),
    "UserList": lambda x, y: collections.UserList([x, y]),
    "namedtuple": Pair,
    "dataclass": Sample,
    "frozen-slotted": Frozen,
    "namespace": lambda x, y: SimpleNamespace(x=x, y=y),
}


def members(nest):
    """The two things in one of `NESTS`."""
    if isinstance(nest, Sample | Frozen | SimpleNamespace):
        return [nest.x, nest.y]
    return list(nest.values() if hasattr(nest, "values") else nest)


def devices(obj):
    return {str(device) for device in gpukit.where(obj=obj).devices}


def network(device="cpu", seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 2)).to(device)


def train(model, optimizer, steps=2, scheduler=None):
    weight = next(model.parameters())
    for _ in range(steps):
        optimizer.zero_grad()
        model(torch.randn(8, 3).to(weight)).square().mean().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
