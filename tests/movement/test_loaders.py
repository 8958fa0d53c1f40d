import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils import data
from torch.utils.data import DataLoader, Subset, TensorDataset

import gpukit
from tests.movement.support import Holder, devices

pytestmark = [pytest.mark.usefixtures("gpu"), pytest.mark.filterwarnings("ignore:This (DataLoader will|process)")]


def numbers(count=10):
    return TensorDataset(torch.arange(count * 2.0).view(count, 2), torch.arange(count))


def values(loader):
    return [(type(batch), [(part.dtype, part.tolist()) for part in batch]) for batch in loader]


class Stream(data.IterableDataset):
    made = 0

    def __iter__(self):
        for number in range(6):
            self.made += 1
            yield {"x": torch.tensor(number), "name": str(number)}


@pytest.mark.parametrize("preload", [False, True])
def test_it_is_still_the_same_loader(preload):
    source = DataLoader(numbers(), batch_size=4, shuffle=True)
    loader = gpukit.to(source, "cuda", preload=preload)
    assert isinstance(loader, DataLoader)
    assert (len(loader), len(iter(loader)), loader.batch_size) == (3, 3, 4)
    assert loader.dataset is source.dataset and loader.sampler is source.sampler
    for _ in range(2):
        batches = list(loader)
        assert devices(batches) == {"cuda:0"}
        assert sorted(torch.cat([y for _, y in batches]).tolist()) == list(range(10))
    assert devices(loader) == {"cuda:0"}
    assert devices(next(iter(source))) == devices(source) == {"cpu"}


def test_an_iterable_dataset_is_read_lazily():
    stream = Stream()
    batches = iter(gpukit.to(DataLoader(stream, batch_size=2), "cuda"))
    assert stream.made == 0
    batch = next(batches)
    assert stream.made == 2 and batch["x"].is_cuda and batch["name"] == ["0", "1"]


@pytest.mark.parametrize("persistent", [False, True])
def test_workers(persistent):
    loader = gpukit.to(DataLoader(numbers(), batch_size=4, num_workers=1, persistent_workers=persistent), "cuda")
    assert values(loader) == values(loader) == values(DataLoader(numbers(), batch_size=4))
    assert devices(list(loader)) == {"cuda:0"}


@pytest.mark.parametrize(
    ("pin", "device", "expected"), [(True, "cuda", True), (False, "cuda", False), (True, "cpu", False)]
)
def test_only_copies_from_pinned_memory_do_not_block(pin, device, expected):
    seen = []

    class Spy(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            if func.__name__ == "to":
                seen.append(bool((kwargs or {}).get("non_blocking")))
            return func(*args, **kwargs or {})

    loader = gpukit.to(DataLoader(numbers(), batch_size=10, pin_memory=pin), device)
    with Spy():
        list(loader)
    assert seen == [expected, expected]


def test_a_subclass_keeps_its_own_ways():
    class Doubling(DataLoader):
        factor = 2

        def __iter__(self):
            return (y * self.factor for _, y in super().__iter__())

    loader = gpukit.to(Doubling(numbers(3), batch_size=3), "cuda")
    assert loader.factor == 2
    loader.factor = 3
    assert next(iter(loader)).tolist() == [0, 3, 6]


def test_moving_it_again_does_not_go_by_way_of_the_first_device():
    loader = gpukit.to(gpukit.to({"train": DataLoader(numbers(), batch_size=10)}, "cuda:1"), "cpu")["train"]
    with gpukit.transfers(forbid=True):
        assert devices(list(loader)) == {"cpu"}


@pytest.mark.parametrize("clone", [copy.copy, copy.deepcopy, lambda loader: pickle.loads(pickle.dumps(loader))])
def test_it_can_be_copied(clone):
    assert devices(list(clone(gpukit.to(DataLoader(numbers()), "cuda")))) == {"cuda:0"}


def test_a_missing_device_is_refused_at_once():
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        gpukit.to(DataLoader(numbers()), "cuda:7")


@pytest.mark.parametrize(
    ("collate", "message"), [(Holder, r"`batch.value\[0\]\[0\]`"), (lambda _: np.ones(2), "NumPy")]
)
def test_batches_that_cannot_move_are_an_error(collate, message):
    with pytest.raises(TypeError, match=message):
        next(iter(gpukit.to(DataLoader(numbers(), collate_fn=collate), "cuda")))


LOADERS = {
    "sequential": lambda: DataLoader(numbers(), batch_size=4),
    "shuffled": lambda: DataLoader(numbers(), batch_size=4, shuffle=True),
    "drop-last": lambda: DataLoader(numbers(), batch_size=4, shuffle=True, drop_last=True),
    "drop-none": lambda: DataLoader(numbers(8), batch_size=4, drop_last=True),
    "generator": lambda: DataLoader(numbers(), 3, shuffle=True, generator=torch.Generator().manual_seed(5)),
    "weighted": lambda: DataLoader(numbers(), 4, sampler=data.WeightedRandomSampler(range(10), 15)),
    "distributed": lambda: DataLoader(numbers(), 2, sampler=data.DistributedSampler(numbers(), 2, 1)),
    "listed": lambda: DataLoader(numbers(), 2, sampler=[3, -1, 3]),
    "batch-sampler": lambda: DataLoader(numbers(), batch_sampler=[[1, 2], [0], [9, -2, 4]]),
    "unbatched": lambda: DataLoader(numbers(), batch_size=None, shuffle=True),
    "split": lambda: DataLoader(data.random_split(numbers(), [7, 3])[0], 3, shuffle=True),
    "nested-subset": lambda: DataLoader(Subset(Subset(numbers(), torch.tensor([8, 2, 5, -1])), range(1, 4)), 2),
    "empty": lambda: DataLoader(Subset(numbers(), []), 2),
    "persistent": lambda: DataLoader(numbers(), 4, shuffle=True, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_preloading_gives_the_same_batches_from_the_same_seed(make):
    def two_epochs(prepare):
        torch.manual_seed(0)
        loader = prepare(make())
        return values(loader), values(loader), torch.rand(1).item()

    assert two_epochs(lambda loader: gpukit.to(loader, "cuda", preload=True)) == two_epochs(lambda loader: loader)


def test_preloaded_data_crosses_once_and_only_the_subset():
    with gpukit.transfers() as table:
        loader = gpukit.to(DataLoader(Subset(numbers(100), range(10)), batch_size=4), "cuda", preload=True)
    assert (table.to_device.count, table.to_device.nbytes) == (2, 10 * (8 + 8))
    with gpukit.transfers(forbid=True):
        assert len(list(loader)) == 3


def test_changing_a_preloaded_batch_does_not_change_the_data():
    loader = gpukit.to(DataLoader(numbers(), batch_size=4), "cuda", preload=True)
    for x, _ in loader:
        x.zero_()
    assert values(loader) == values(DataLoader(numbers(), batch_size=4))


def test_an_endless_sampler_is_read_lazily():
    loader = gpukit.to(DataLoader(numbers(), 3, sampler=itertools.cycle(range(10))), "cuda", preload=True)
    assert next(itertools.islice(loader, 3, None))[1].tolist() == [9, 0, 1]


def test_an_index_out_of_range_is_caught_on_the_host():
    with pytest.raises(IndexError, match="index 10 is out of range"):
        list(gpukit.to(DataLoader(numbers(), 2, sampler=[1, 10]), "cuda", preload=True))


class Augmented(TensorDataset):
    def __getitem__(self, index):
        return self.tensors[0][index] + 1


@pytest.mark.parametrize(
    ("obj", "message"),
    [
        (DataLoader(Stream()), "type Stream.*only a TensorDataset"),
        (DataLoader(Subset([1, 2], [0])), "type list"),
        (DataLoader(Augmented(torch.ones(2))), "type Augmented"),
        (DataLoader(numbers(), collate_fn=list), "collate_fn"),
        (torch.ones(2), "is for a DataLoader"),
    ],
)
def test_what_cannot_be_preloaded(obj, message):
    with pytest.raises(TypeError, match=message):
        gpukit.to(obj, "cuda", preload=True)


def test_data_that_does_not_fit_is_refused_and_takes_no_memory():
    loader = DataLoader(TensorDataset(torch.ones(1024, 256), torch.ones(1024, 2048)))
    with gpukit.simulate(memory=4 << 20):
        before = torch.cuda.memory_allocated()
        with pytest.raises(torch.OutOfMemoryError, match=r"takes 9.0 MiB and does not fit.*Leave out preload"):
            gpukit.to(loader, "cuda", preload=True)
        assert torch.cuda.memory_allocated() == before
