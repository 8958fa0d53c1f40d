import collections
import dataclasses
import types

import numpy as np
import pytest
import torch
from torch import distributions as dist
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_packed_sequence
from torch.utils.data import TensorDataset

import gpukit
from tests.movement.support import NESTS, Holder, Sample, devices, members

pytestmark = pytest.mark.usefixtures("gpu")


@pytest.mark.parametrize(
    ("device", "expected"), [("cuda", "cuda:0"), ("cuda:1", "cuda:1"), (1, "cuda:1"), (torch.device("cpu"), "cpu")]
)
def test_every_spelling_of_a_device(device, expected):
    assert str(gpukit.to(torch.ones(2), device).device) == expected


@pytest.mark.parametrize("device", [torch.float16, None, torch.nn.ReLU(), True])
def test_what_is_no_device_is_refused(device):
    with pytest.raises(TypeError, match="device"):
        gpukit.to(torch.ones(2), device)


def test_gradients_flow_back_through_a_move():
    x = torch.ones(2, requires_grad=True)
    gpukit.to([x], "cuda")[0].sum().backward()
    assert x.grad.tolist() == [1, 1]


@pytest.mark.parametrize("make", NESTS.values(), ids=NESTS)
def test_a_batch_keeps_its_type_and_is_not_changed(make):
    tensor = torch.arange(3)
    batch = make(tensor, ["text", 2.5, None])
    moved = gpukit.to(batch, "cuda")
    assert type(moved) is type(batch)
    assert members(moved)[0].is_cuda and members(moved)[0].tolist() == [0, 1, 2]
    assert members(moved)[1] == ["text", 2.5, None]
    assert members(batch)[0] is tensor and tensor.is_cpu


def test_containers_keep_their_settings():
    x = torch.ones(1)
    assert gpukit.to(NESTS["defaultdict"](x, x), "cuda")["new"] == []
    assert gpukit.to(NESTS["deque"](x, x), "cuda").maxlen == 5
    assert gpukit.to(torch.nn.BatchNorm1d(1).state_dict(), "cuda")._metadata[""]["version"] == 2


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(**items)
        self.__dict__ = self


class Lookup(dict):
    __getattr__ = dict.__getitem__


class Tagged(list):
    def __init__(self, first, tag):
        super().__init__([first])
        self.tag = tag


def test_subclasses_with_constructors_and_tricks_of_their_own():
    x = torch.ones(1)
    attributes, lookup, tagged = gpukit.to([Attributes(x=x), Lookup(x=x), Tagged(x, x + 1)], "cuda")
    assert attributes.x.is_cuda and lookup.x.is_cuda and tagged[0].is_cuda and tagged.tag.is_cuda
    attributes.y = 2
    assert attributes["y"] == 2


def test_rarer_containers():
    x = torch.ones(2, 2)
    batch = [x.max(dim=0), {x}, frozenset([x]), types.MappingProxyType({"x": x}), collections.ChainMap({"x": x})]
    moved = gpukit.to(batch, "cuda")
    assert list(map(type, moved)) == list(map(type, batch))
    assert (devices(moved), devices(batch)) == ({"cuda:0"}, {"cpu"})


def test_a_dataclass_is_not_initialised_again():
    @dataclasses.dataclass
    class Scaled:
        x: torch.Tensor
        to: str = "a field, not a method"
        total: torch.Tensor = dataclasses.field(init=False)

        def __post_init__(self):
            self.x = self.x * 2
            self.total = self.x.sum()

    moved = gpukit.to(Scaled(torch.ones(2)), "cuda")
    assert moved.x.tolist() == [2, 2] and moved.total.is_cuda


def test_a_batch_encoding_is_not_changed():
    BatchEncoding = pytest.importorskip("transformers").BatchEncoding
    batch = BatchEncoding({"input_ids": torch.ones(2, 3), "ragged": [torch.ones(1)]}, n_sequences=1)
    moved = gpukit.to(batch, "cuda")
    assert type(moved) is BatchEncoding and moved.n_sequences == 1
    assert moved.input_ids.is_cuda and moved["ragged"][0].is_cuda
    assert devices(batch) == {"cpu"}


def test_a_packed_sequence_keeps_its_sizes_on_the_host():
    packed = gpukit.to(pack_sequence([torch.ones(1, 2), torch.ones(3, 2)], enforce_sorted=False), "cuda")
    assert type(packed) is PackedSequence
    assert packed.data.is_cuda and packed.sorted_indices.is_cuda and packed.batch_sizes.is_cpu
    assert pad_packed_sequence(packed)[1].tolist() == [1, 3]


DISTRIBUTIONS = {
    "normal": lambda x: dist.Normal(x, x),
    "categorical": lambda x: dist.Categorical(probs=x),
    "beta": lambda x: dist.Beta(x, x),
    "independent": lambda x: dist.Independent(dist.Uniform(x, x + 1), 1),
    "multivariate": lambda x: dist.MultivariateNormal(x, torch.diag(x)),
    "transformed": lambda x: dist.TransformedDistribution(dist.Normal(x, x), [dist.AffineTransform(x, x).inv]),
    "mixture": lambda x: dist.MixtureSameFamily(dist.Categorical(x), dist.Normal(x, x)),
}


@pytest.mark.parametrize("make", DISTRIBUTIONS.values(), ids=DISTRIBUTIONS)
def test_distributions(make):
    original = make(torch.tensor([0.25, 0.75]))
    sample = original.sample()
    expected = original.log_prob(sample)
    moved = gpukit.to(original, "cuda")
    assert type(moved) is type(original) and moved.sample().is_cuda
    assert moved.log_prob(sample.cuda()).tolist() == expected.tolist()
    assert devices(original) == {"cpu"}


@pytest.mark.parametrize("returns_itself", [True, False])
def test_an_own_to_is_used_but_cannot_change_the_original(returns_itself):
    class Graph:
        def __init__(self):
            self.features, self.inner, self.lengths = {"x": torch.ones(2)}, Holder(torch.ones(2)), torch.ones(2)

        def to(self, device):
            self.features["x"] = self.features["x"].to(device)
            self.inner.value = self.inner.value.to(device)
            return self if returns_itself else None

    graph = Graph()
    moved = gpukit.to({"graph": graph}, "cuda")["graph"]
    assert moved.features["x"].is_cuda and moved.inner.value.is_cuda and moved.lengths.is_cpu
    assert devices(graph) == {"cpu"}


def test_what_appears_twice_is_moved_once():
    x, shared = torch.ones(4), []
    with gpukit.transfers() as table:
        moved = gpukit.to({"a": x, "b": Sample([x], shared), "c": shared}, "cuda")
    assert moved["a"] is moved["b"].x[0] and moved["b"].y is moved["c"]
    assert table.to_device.count == 1


def test_a_nest_may_contain_itself():
    node = Sample(torch.ones(1), [])
    node.y.append(node)
    moved = gpukit.to(node, "cuda")
    assert moved.y[0] is moved and moved.x.is_cuda


def test_a_bottomless_nest_is_refused():
    nest = torch.ones(1)
    for _ in range(5000):
        nest = [nest]
    with pytest.raises(ValueError, match="`nest` is nested too deeply"):
        gpukit.to(nest, "cuda")


def test_things_without_tensors_ride_along():
    array, note = np.ones(2), Holder("note")
    moved = gpukit.to([torch.ones(1), array, note, len], "cuda")
    assert moved[1] is array and moved[2] is note and moved[3] is len


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_a_tensor_out_of_reach_is_named(device):
    batch = {"ok": torch.ones(1), "extras": [Holder({"mask": torch.ones(1)})]}
    with pytest.raises(TypeError) as raised:
        gpukit.to(batch, device)
    assert '`batch["extras"][0].value["mask"]`' in str(raised.value)
    assert "Give Holder a `.to(device)` method" in str(raised.value)


@pytest.mark.parametrize(
    ("obj", "advice"),
    [
        (np.ones(2), "torch.as_tensor"),
        ({"x": np.ones(2)}, r'`obj\["x"\]`.*torch.as_tensor'),
        (TensorDataset(torch.ones(2)), "wrap it in a DataLoader"),
        ([torch.ones(1), TensorDataset(torch.ones(2))], r"`obj\[1\]`.*DataLoader"),
        (torch.nn.Linear(1, 1).parameters(), r"list\(...\)"),
        ([1, 2], "Nothing to move"),
        ("model.pt", "Nothing to move"),
        (None, "Nothing to move"),
    ],
)
def test_nothing_movable_is_an_error(obj, advice):
    with pytest.raises(TypeError, match=advice):
        gpukit.to(obj, "cuda")


def test_keys_cannot_drive_the_terminal():
    with pytest.raises(TypeError) as raised:
        gpukit.to({"\x1b[2J\u202e": Holder(torch.ones(1))}, "cuda")
    assert str(raised.value).isprintable()
