import argparse
import collections
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import gpukit
from tests.movement.support import ZIPPED, Holder, Pair, Sample, devices, network, train


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt"


def stock_load(path):
    def only_cpu(storage, location):
        assert location == "cpu"
        return storage

    return torch.load(path, map_location=only_cpu, weights_only=True)


def weights(model):
    return [tensor.tolist() for tensor in model.state_dict().values()]


def test_state_dicts_are_written_from_the_cpu_and_the_model_stays(gpu, path):
    model = network(gpu)
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    gpukit.save({"model": model, "more": [optimizer, 3]}, path)
    saved = stock_load(path)
    assert [tensor.tolist() for tensor in saved["model"].values()] == weights(model)
    assert saved["model"]._metadata == model.state_dict()._metadata
    assert saved["more"][0]["param_groups"] == optimizer.state_dict()["param_groups"]
    assert devices(model) == {"cuda:0"} and optimizer.state[model[0].weight]["exp_avg"].is_cuda


def test_tied_weights_and_views_stay_tied(gpu, path):
    model = nn.Sequential(nn.Embedding(50, 4), nn.Linear(4, 50, bias=False)).to(gpu)
    model[1].weight = model[0].weight
    gpukit.save({"model": model, "view": model[0].weight.detach().t()[1:]}, path)
    for saved in (stock_load(path), gpukit.load(path, "cuda")):
        assert (
            saved["view"].shape == (3, 50) and saved["view"].stride() == (1, 4) and saved["view"].storage_offset() == 1
        )
        assert saved["model"]["1.weight"].tolist() == model[0].weight.tolist()
        assert len({tensor.untyped_storage().data_ptr() for tensor in (*saved["model"].values(), saved["view"])}) == 1


@pytest.fixture
def process_group(monkeypatch):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    monkeypatch.setattr(sys, "excepthook", sys.excepthook)  # which PyTorch replaces
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = {
    "parallel": nn.DataParallel,
    "distributed": nn.parallel.DistributedDataParallel,
    "compiled": compiled,
    "both": lambda model: compiled(nn.DataParallel(model)),
    "inner": lambda model: nn.Sequential(compiled(model[0]), nn.DataParallel(model[1]), model[2], model[3]),
}


@pytest.mark.parametrize("name", WRAPPERS)
def test_wrappers_leave_no_prefixes(name, path, request):
    if name == "distributed":
        request.getfixturevalue("process_group")
    wrapped = WRAPPERS[name](network())
    gpukit.save(wrapped, path)
    assert list(stock_load(path)) == list(network().state_dict())
    assert stock_load(path)._metadata == network().state_dict()._metadata
    assert weights(gpukit.load(path, into=WRAPPERS[name](network(seed=1)))) == weights(wrapped)
    torch.save(wrapped.state_dict(), path)
    assert weights(gpukit.load(path, into=network(seed=1))) == weights(wrapped)


def test_a_layer_that_is_called_module_keeps_its_name(path):
    gpukit.save(nn.DataParallel(nn.ModuleDict({"module": nn.Linear(1, 1)})), path)
    assert list(stock_load(path)) == ["module.weight", "module.bias"]


def test_other_state_becomes_plain_data_and_comes_back(path):
    def state(n):
        return {
            "args": argparse.Namespace(out=Path(f"run{n}")),
            "best": np.float32(n),
            "counts": np.arange(3)[::-1] * n,
            "sample": Sample(Pair(n, b""), torch.full((2,), n)),
            "history": collections.defaultdict(list, {"loss": [0.5] * n} if n else {}),
        }

    gpukit.save(state(2) | {"torch": torch.__version__}, path)
    saved = stock_load(path)
    assert (saved["args"], saved["best"], saved["counts"].tolist()) == ({"out": "run2"}, 2.0, [4, 2, 0])
    assert saved["sample"]["x"] == (2, b"") and type(saved["torch"]) is str
    live = state(0)
    tensor = live["sample"].y
    gpukit.load(path, into=live)
    assert live["args"].out == Path("run2") and type(live["best"]) is np.float32 and live["best"] == 2
    assert type(live["counts"]) is np.ndarray and live["counts"].tolist() == [4, 2, 0]
    assert live["sample"].x.x == 2 and tensor.tolist() == [2, 2] and live["history"] == {"loss": [0.5, 0.5]}


def test_unusual_tensors(gpu, path):
    x = torch.eye(2, device=gpu)
    tensors = [x.to_sparse(), (x * 1j).conj(), x[:0], x.bfloat16(), nn.Parameter(x), x[0].expand(3, 2)]
    gpukit.save(tensors, path)
    for saved, live in zip(stock_load(path), tensors, strict=True):
        assert (type(saved), saved.dtype, saved.layout) == (type(live), live.dtype, live.layout)
        assert torch.equal(saved.to_dense(), live.cpu().to_dense())


def test_a_tensor_subclass_is_saved_as_a_plain_tensor(gpu, path):
    class Image(torch.Tensor):
        pass

    gpukit.save([torch.ones(2, device=device).as_subclass(Image) for device in ("cpu", gpu)], path)
    assert [(type(saved), saved.tolist()) for saved in stock_load(path)] == [(torch.Tensor, [1, 1])] * 2


def endless():
    nest = []
    nest.append(nest)
    return nest


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (Holder(1), r'`state\["x"\]` is of type Holder'),
        (nn.LazyLinear(2), "lazy layer"),
        (nn.Linear(1, 1, device="meta"), r'`state\["x"\]\["weight"\]` is on the meta device'),
        (endless(), "contains itself"),
        (1 << 3000, "too large"),
        ({frozenset([1]): 1}, "key of type frozenset"),
    ],
    ids=["object", "lazy", "meta", "cycle", "huge", "key"],
)
def test_what_could_not_be_loaded_is_not_saved(value, message, path):
    state = {"x": value}
    with pytest.raises(TypeError, match=message):
        gpukit.save(state, path)
    assert not list(path.parent.iterdir())


def test_layers_that_the_state_dict_lacks_are_reported(path):
    model = nn.LSTM(2, 2)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        gpukit.save(model, path)
    model.extras = [nn.Linear(2, 2)]
    with pytest.warns(UserWarning, match=r"Not saved.*`model.extras\[0\].weight`"):
        gpukit.save(model, path)


def test_arguments_in_the_wrong_order(path):
    with pytest.raises(TypeError, match=r"gpukit.save\(obj, path\)"):
        gpukit.save(path, network())


@pytest.mark.parametrize("zipped", ZIPPED)
def test_a_checkpoint_from_a_gpu_opens_anywhere(zipped, path):
    with gpukit.simulate(gpus=2):
        torch.save(network("cuda:1").state_dict(), path, _use_new_zipfile_serialization=zipped)
    assert b"cuda:1" in path.read_bytes()
    assert devices(gpukit.load(path)) == {"cpu"}
    with gpukit.simulate(gpus=1):
        assert devices(gpukit.load(path, "cuda")) == devices(gpukit.load(str(path), 0)) == {"cuda:0"}


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("Adam", torch.float32), ("SGD", torch.float32), ("NAdam", torch.float64), ("ASGD", torch.float64)],
)
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_resumed_training_continues_bit_for_bit(name, dtype, device, gpu, path):
    def fresh(seed):
        model = network(device, seed).append(nn.Dropout()).to(dtype)
        optimizer = getattr(torch.optim, name)(model.parameters(), **({"momentum": 0.9} if name == "SGD" else {}))
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])
        generators = [torch.default_generator, torch.cuda.default_generators[0]]
        return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "rng": generators}

    def go_on(state):
        train(state["model"], state["optimizer"], 3, state["scheduler"])
        return weights(state["model"])

    first = fresh(0)
    go_on(first)
    gpukit.save(first | {"epoch": 3}, path)
    expected = go_on(first)
    second = fresh(1)
    assert gpukit.load(path, into=second)["epoch"] == 3
    assert go_on(second) == expected


def test_an_accelerator_named_with_into_takes_the_model_there(gpu, path):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer)
    gpukit.save((model, optimizer), path)
    gpukit.load(path, "cuda", into=(model, optimizer))
    state = optimizer.state[model[0].weight]
    assert devices(model) == {"cuda:0"} and state["exp_avg"].is_cuda and state["step"].is_cpu


MISFITS = {
    "shape": (
        lambda m: {"other": nn.Linear(2, 3)},
        r"'weight' is a tensor of shape \[3, 2\], but in the file.*\[2, 2\]",
    ),
    "keys": (lambda m: {"other": nn.Sequential(nn.Linear(2, 2))}, "lacks '0.weight'.*also has 'weight'"),
    "absent": (lambda m: {"ema": nn.Linear(2, 2)}, "has no 'ema'.*'model', 'optimizer'"),
    "algorithm": (lambda m: {"optimizer": torch.optim.Adam(m.parameters())}, "another kind"),
    "groups": (lambda m: {"optimizer": torch.optim.SGD(m[0].parameters())}, r"groups of \[2\].*\[6\]"),
    "swapped": (lambda m: {"other": torch.optim.SGD(m.parameters())}, "is an optimizer"),
    "scheduler": (lambda m: {"other": torch.optim.lr_scheduler.StepLR(torch.optim.SGD(m.parameters()), 1)}, "StepLR"),
    "generator": (lambda m: {"other": torch.Generator()}, "generator"),
    "meta": (lambda m: {"other": nn.Linear(2, 2, device="meta")}, "to_empty"),
}


@pytest.mark.parametrize(("make", "message"), MISFITS.values(), ids=MISFITS)
def test_nothing_changes_unless_everything_fits(make, message, path):
    saved = network()
    gpukit.save({"model": saved, "optimizer": torch.optim.SGD(saved.parameters()), "other": nn.Linear(2, 2)}, path)
    model = network(seed=1)
    with pytest.raises(ValueError, match=message):
        gpukit.load(path, into={"model": model, **make(model)})
    assert weights(model) == weights(network(seed=1))


def test_a_model_that_partly_fits_is_left_as_it_was(path):
    gpukit.save(network()[:2], path)
    model = network(seed=1)
    with pytest.raises(ValueError, match="lacks"):
        gpukit.load(path, into=model)
    assert weights(model) == weights(network(seed=1))


def test_a_model_deeper_in_the_file_is_pointed_out(path):
    gpukit.save({"net": network(), "epoch": 1}, path)
    with pytest.raises(ValueError, match=r"into=\{'net': model\}"):
        gpukit.load(path, into=network())


def test_layers_may_convert_an_older_layout(path):
    torch.save({key: value for key, value in network().state_dict().items() if "tracked" not in key}, path)
    assert weights(gpukit.load(path, into=network(seed=1))) == weights(network())


def test_a_lazy_model_takes_its_shape_from_the_file(path):
    gpukit.save(nn.Linear(3, 2), path)
    assert gpukit.load(path, into=nn.LazyLinear(2)).weight.shape == (2, 3)


def test_an_into_that_cannot_be_restored_is_refused(path):
    gpukit.save(network(), path)
    with pytest.raises(TypeError, match="Nothing in `into`"):
        gpukit.load(path, into=nn.Linear)
