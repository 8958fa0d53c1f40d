"""What `where` finds, and what it calls it. `meta` stands for any other device."""

import argparse
import collections
import dataclasses
import functools
import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import gpukit
from gpukit import where

CPU, META = torch.device("cpu"), torch.device("meta")
GLOBAL_TABLE = torch.ones(2)
Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Slotted:
    value: object


class Plain:
    def __init__(self, value):
        self.value = value

    def method(self):
        return self.GLOBAL_TABLE


def paths(*objects, **named):
    return [entry.path for entry in where(*objects, **named).entries]


def test_a_tensor():
    weights = torch.zeros(3, 4, dtype=torch.float64)
    placement = where(weights)
    (entry,) = placement.entries
    assert (entry.path, entry.device, entry.dtype, entry.shape, entry.nbytes) == (
        "weights",
        CPU,
        torch.float64,
        (3, 4),
        96,
    )
    assert (placement.devices, placement.mixed) == ({CPU}, False)
    assert str(placement) == "cpu: 1 tensor, 96 B\n  weights  float64  [3, 4]  96 B"


@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (lambda t: [1, t], "x[1]"),
        (lambda t: ("a", [t]), "x[1][0]"),
        (lambda t: {"ids": t}, 'x["ids"]'),
        (lambda t: {(1, "a"): t}, 'x[(1, "a")]'),
        (lambda t: {'say "да"': t}, 'x["say \\"да\\""]'),
        (lambda t: {Plain(0): t}, "x[<Plain>]"),
        (lambda t: collections.OrderedDict(a=t), 'x["a"]'),
        (lambda t: collections.defaultdict(list, {3: [t]}), "x[3][0]"),
        (lambda t: collections.UserDict(a=t), 'x["a"]'),
        (lambda t: collections.UserList([t]), "x[0]"),
        (lambda t: collections.ChainMap({"a": t}), 'x.maps[0]["a"]'),
        (lambda t: collections.deque([t]), "x[0]"),
        (lambda t: types.MappingProxyType({"a": t}), 'x["a"]'),
        (lambda t: {t}, "x{0}"),
        (lambda t: {"a": t}.values(), "x{0}"),
        (lambda t: collections.OrderedDict(a=t).items(), "x{0}[1]"),
        (lambda t: Pair(0, t), "x.right"),
        (Slotted, "x.value"),
        (Plain, "x.value"),
        (lambda t: types.SimpleNamespace(a=t), "x.a"),
        (lambda t: argparse.Namespace(a=t), "x.a"),
        (lambda t: type("Config", (), {"table": t}), "x.table"),
        (lambda t: type("Config", (), {"table": t})(), "x.table"),
        (lambda t: np.array([None, Plain(t)], dtype=object), "x[1].value"),
        (lambda t: lambda: t, "x -> t"),
        (lambda t: lambda a, scale=t: a, "x -> scale"),
        (lambda t: lambda *, scale=t: 0, "x -> scale"),
        (lambda t: functools.partial(torch.add, other=t), 'x.keywords["other"]'),
        (lambda t: functools.partial(torch.add, t), "x.args[0]"),
        (lambda t: Plain(t).method, "x -> self.value"),
        (lambda t: torch.no_grad()(lambda: t), "x -> func -> t"),
        (lambda t: functools.cache(lambda: t), "x.__wrapped__ -> t"),
        (lambda t: DataLoader(TensorDataset(t)), "x.dataset.tensors[0]"),
        (lambda t: DataLoader(Subset(TensorDataset(t), [0])), "x.dataset.dataset.tensors[0]"),
    ],
)
def test_each_way_to_hold_a_tensor(wrap, path):
    assert paths(x=wrap(torch.ones(2))) == [path]


def test_globals_are_followed_only_where_the_code_reads_them():
    assert paths(f=lambda: [GLOBAL_TABLE for _ in "a"]) == ["f -> GLOBAL_TABLE"]
    assert paths(f=Plain.method) == []


def test_a_module_with_what_to_misses():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(1, 1, bias=False))
            self.heads = nn.ModuleDict({"a": nn.Linear(1, 1, bias=False)})
            self.register_buffer("mean", torch.ones(1))
            self.mask = torch.ones(1)
            self.extra = [nn.Linear(1, 1, bias=False)]
            self.named = {"b": nn.Linear(1, 1, bias=False)}

    net = Net().to("meta")
    net.body[0].weight.grad = torch.ones(1, 1, device="meta")
    assert [(e.path, e.device.type, e.role, e.unregistered) for e in where(net).entries] == [
        ("net.mean", "meta", "buffer", False),
        ("net.body[0].weight", "meta", "parameter", False),
        ("net.body[0].weight.grad", "meta", "gradient", False),
        ('net.heads["a"].weight', "meta", "parameter", False),
        ("net.mask", "cpu", "attribute", True),
        ("net.extra[0].weight", "cpu", "parameter", True),
        ('net.named["b"].weight', "cpu", "parameter", True),
    ]
    assert where(net).mixed


def test_optimizer_state_and_the_models_names_for_its_parameters():
    net = nn.Linear(1, 1, bias=False)
    adam = torch.optim.Adam(net.parameters())
    net(torch.ones(1)).backward()
    adam.step()
    state = [f'adam.state[<param 0>]["{name}"]' for name in ("step", "exp_avg", "exp_avg_sq")]
    assert paths(adam=adam, net=net) == [*state, "net.weight", "net.weight.grad"]
    assert paths(adam=adam)[0] == 'adam.param_groups[0]["params"][0]'


def test_cycles_and_shared_weights_are_listed_once():
    net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False))
    net[1].weight = net[0].weight
    loop = [net]
    loop.append(loop)
    net.loop = loop
    assert paths(net=net) == ["net[0].weight"]
    both = where(weight=net[0].weight, net=net)
    assert [(e.path, e.repeated) for e in both.entries] == [("weight", True), ("net[0].weight", False)]
    assert both.nbytes == 16


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "shape", "nbytes"),
    [
        (lambda: nn.LazyLinear(3, bias=False), None, 0),
        (lambda: torch.empty(2**20, 2**20, device="meta"), (2**20, 2**20), 2**42),
        (lambda: torch.ones(3).expand(10**9, 3), (10**9, 3), 12),
        (lambda: torch.eye(100).to_sparse(), (100, 100), 100 * 20),
        (lambda: torch.eye(100).to_sparse_csr(), (100, 100), 101 * 8 + 100 * 12),
        (lambda: torch.quantize_per_tensor(torch.ones(5), 0.1, 0, torch.qint8), (5,), 5),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), None, 12),
        (lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)], layout=torch.jagged), None, 12),
        (lambda: torch.ones(2, requires_grad=True) * 2, (2,), 8),
    ],
)
def test_unusual_tensors(make, shape, nbytes):
    (entry,) = where(make()).entries
    assert (entry.shape, entry.nbytes) == (shape, nbytes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_a_scripted_module_is_not_confused_with_its_original():
    scripted = torch.jit.script(original := nn.BatchNorm1d(2))
    original.running_mean = torch.ones(2, device="meta")
    assert [entry.device for entry in where(scripted).entries] == [CPU] * 5


def test_cpu_scalars_do_not_make_a_mix():
    placement = where(torch.ones(2, device="meta"), torch.tensor(1.0))
    assert (placement.devices, placement.mixed) == ({CPU, META}, False)


def test_simulated_gpus_are_seen(gpu):
    placement = where(nn.Linear(1, 1).to("cuda:1"), torch.ones(2).cuda().to_sparse())
    assert placement.devices == {gpu, torch.device("cuda:1")}


def test_a_simulated_gradient_is_on_its_gpu(gpu):
    layer = nn.Linear(1, 1).to(gpu)
    layer(torch.ones(1, device=gpu)).backward()
    assert [entry.device for entry in where(layer).entries] == [gpu] * 4


def test_arguments_are_named_as_written():
    batch = {"ids": torch.ones(2)}
    placement = gpukit.where(batch["ids"], batch["ids"] + 1, torch.ones(1), torch.ones(1))
    assert [e.path for e in placement.entries] == [
        "batch['ids']",
        "(batch['ids'] + 1)",
        "torch.ones(1)",
        "torch.ones(1)#3",
    ]
    (mapped,) = list(map(where, [GLOBAL_TABLE]))
    assert mapped.entries[0].path == "GLOBAL_TABLE"


def test_no_arguments_means_the_notebooks_variables(shell):
    shell.run_cell("import torch, gpukit\nx = torch.ones(2)\n_hidden = x + 1\nrows = iter([])\nx * 2")
    placement = shell.run_cell("gpukit.where()").result
    assert ([entry.path for entry in placement.entries], placement.left_out) == (["x"], ())


def test_an_object_that_knows_the_kernel_does_not_drag_every_variable_in(shell):
    shell.run_cell("import torch\nx = torch.ones(2)")
    assert paths(holder=Plain([shell, shell.user_ns, torch])) == []


def test_a_million_numbers_do_not_hide_a_tensor():
    placement = where(data=[*range(1_000_000), torch.ones(1)])
    assert ([entry.path for entry in placement.entries], placement.left_out) == (["data[1000000]"], ())


def nested(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), torch.ones(1))


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: nested(5000), "nested more than 64 levels"),
        (lambda: [torch.ones(1)] * 1_000_000, "more than 20,000 objects"),
        (lambda: [0] * 2_000_001, "only the first 2,000,000"),
        (lambda: [[0] * 1_900_000 for _ in range(3)], "limit of 5,000,000"),
        (lambda: [[[] for _ in range(15_000)] for _ in range(15)], "stops at 200,000 objects"),
        (lambda: nn.Linear(1, 1).parameters(), "is an iterator"),
        (lambda: DataLoader(range(3)), "makes its batches as it is iterated"),
    ],
)
def test_what_is_left_out_is_said(make, said):
    placement = where(big=make(), small=torch.ones(1))
    assert said in placement.left_out[0]
    assert "Left out: `big" in str(placement)
    assert placement.entries[-1].path == "small"


def test_the_deepest_nesting_allowed():
    assert paths(x=nested(64)) == ["x" + "[0]" * 64]


@pytest.mark.parametrize("available", [("cuda", "mps", "xpu"), ("mps", "xpu"), ("xpu",), ()])
def test_device_picks_the_best(monkeypatch, available):
    for name, backend in {"cuda": torch.cuda, "mps": torch.backends.mps, "xpu": torch.xpu}.items():
        monkeypatch.setattr(backend, "is_available", lambda name=name: name in available)
    assert gpukit.device() == torch.device((*available, "cpu")[0])
