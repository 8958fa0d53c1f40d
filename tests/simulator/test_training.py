"""Training on the simulated GPU gives the CPU's numbers."""

import copy
import inspect
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gpukit

OPTIMIZERS = [kind for _, kind in inspect.getmembers(torch.optim, inspect.isclass) if kind is not torch.optim.Optimizer]


def train(model, optimizer, inputs, targets, steps=3):
    def closure():
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(steps)]


def cnn():
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(36, 3))


@pytest.mark.usefixtures("same_draws")
def test_a_cnn_trains_bit_for_bit(gpu):
    model, inputs, targets = cnn(), torch.randn(8, 1, 8, 8), torch.randint(3, (8,))
    results = []
    for device in ("cpu", gpu):
        twin = copy.deepcopy(model).to(device)
        torch.manual_seed(1)
        losses = train(twin, torch.optim.SGD(twin.parameters(), 0.1), inputs.to(device), targets.to(device))
        results.append((losses, twin[0].weight.tolist()))
    assert results[0] == results[1]


@pytest.mark.parametrize("variant", [{}, {"foreach": False}, {"fused": True}, {"capturable": True}], ids=str)
def test_every_optimizer(gpu, variant):
    kinds = [kind for kind in OPTIMIZERS if variant.keys() <= inspect.signature(kind).parameters.keys()]
    if "fused" in variant and torch.__version__ < "2.13":
        kinds.remove(torch.optim.Adagrad)  # older releases refuse it on CUDA
    assert len(kinds) >= 3
    for kind in kinds:
        sparse = kind is torch.optim.SparseAdam
        model = nn.Embedding(4, 3, sparse=True) if sparse else nn.Linear(2, 3, bias=False)
        inputs, targets = torch.arange(4) if sparse else torch.randn(4, 2), torch.tensor([0, 1, 2, 0])
        twin = copy.deepcopy(model).to(gpu)
        expected = train(model, kind(model.parameters()), inputs, targets)
        got = train(twin, kind(twin.parameters(), **variant), inputs.to(gpu), targets.to(gpu))
        assert got == pytest.approx(expected, abs=1e-3), kind
        assert twin.weight.is_cuda and twin.weight.grad.is_cuda


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_mixed_precision_learns(gpu, dtype):
    torch.manual_seed(0)
    model, inputs, targets = cnn().to(gpu), torch.randn(8, 1, 8, 8, device=gpu), torch.randint(3, (8,), device=gpu)
    optimizer, scaler, losses = torch.optim.Adam(model.parameters(), 0.03), torch.amp.GradScaler(), []
    for _ in range(20):
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype):
            logits = model(inputs)
            loss = F.cross_entropy(logits, targets)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        losses.append(loss.item())
    assert (logits.dtype, loss.dtype) == (dtype, torch.float32)
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_replays_the_gpus_dropout(gpu, reentrant):
    model, inputs = nn.Sequential(nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 1)).to(gpu), torch.randn(4, 8, device=gpu)
    gradients = []
    for run in (model, lambda x: checkpoint(model, x, use_reentrant=reentrant)):
        torch.manual_seed(0)
        leaf = inputs.clone().requires_grad_()
        run(leaf).sum().backward()
        gradients.append(leaf.grad)
    assert gradients[0].equal(gradients[1])


def test_a_custom_function_passes_gradcheck(gpu):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3, x.sum()

        @staticmethod
        def backward(ctx, gradient, total):
            return 3 * ctx.saved_tensors[0] ** 2 * gradient + total * torch.ones(
                3, dtype=total.dtype, device=gradient.device
            )

    point = torch.randn(3, dtype=torch.float64, device=gpu, requires_grad=True)
    assert torch.autograd.gradcheck(Cube.apply, point, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(Cube.apply, point)


def test_a_custom_backward_is_checked_where_apply_goes_straight_to_cpp(monkeypatch):
    class Careless(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * torch.ones(2))

    monkeypatch.setattr(torch.autograd.Function, "apply", vars(torch._C._FunctionBase)["apply"])
    with gpukit.simulate(), pytest.raises(RuntimeError, match="same device"):
        Careless.apply(torch.ones(2, device="cuda", requires_grad=True)).sum().backward()


def test_a_custom_function_whose_apply_was_looked_up_beforehand():
    class Scale(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * torch.full((2,), 2.0, device="cuda"))

    scale = Scale.apply
    with gpukit.simulate():
        leaf = torch.ones(2, device="cuda", requires_grad=True)
        scale(leaf).sum().backward()
        assert leaf.grad.is_cuda and leaf.grad.tolist() == [2, 2]


def test_per_sample_gradients(gpu):
    model, inputs = nn.Linear(3, 1), torch.randn(5, 3)

    def gradients(model, inputs):
        def loss(parameters, row):
            return torch.func.functional_call(model, parameters, row).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(dict(model.named_parameters()), inputs)["weight"]

    expected, got = gradients(model, inputs), gradients(model.to(gpu), inputs.to(gpu))
    assert got.is_cuda and got.cpu().equal(expected)


def test_a_hook_follows_its_parameter_to_the_gpu(gpu):
    model, seen = nn.Linear(2, 2), []
    model.weight.register_hook(lambda gradient: seen.append(gradient.device))
    model.to(gpu)(torch.ones(2, device=gpu)).sum().backward()
    assert seen == [gpu]


def test_data_parallel_gives_one_gpus_gradients(gpu):
    model, inputs = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1)).to(gpu), torch.randn(6, 3)
    twin, seen = copy.deepcopy(model), set()
    twin[0].register_forward_hook(lambda layer, args, output: seen.add(str(output.device)))
    model(inputs.to(gpu)).sum().backward()
    output = nn.DataParallel(twin)(inputs)
    output.sum().backward()
    assert seen == {"cuda:0", "cuda:1"} and output.device == gpu
    torch.testing.assert_close(twin[0].weight.grad, model[0].weight.grad)


def test_data_parallel_leaves_a_plain_attribute_on_the_first_gpu(gpu):
    model = nn.Linear(2, 2).to(gpu)
    model.scale = torch.ones(2, device=gpu)
    model.register_forward_hook(lambda layer, args, output: output * layer.scale)
    with pytest.raises(RuntimeError, match=r"(?s)replica 1 on device 1.*cuda:1 and cuda:0"):
        nn.DataParallel(model)(torch.ones(4, 2))


def test_a_model_split_across_gpus(gpu):
    first, second = nn.Linear(2, 2).to("cuda:0"), nn.Linear(2, 2).to("cuda:1")
    second(first(torch.ones(2, device=gpu)).to("cuda:1")).sum().backward()
    assert (first.bias.grad.get_device(), second.bias.grad.get_device()) == (0, 1)


def test_half_precision_kernels_that_only_cuda_has(gpu):
    signal = torch.randn(8, device=gpu)
    spectrum = torch.fft.fft(signal.half())
    assert spectrum.is_cuda and spectrum.dtype == torch.complex32
    torch.testing.assert_close(spectrum.cfloat(), torch.fft.fft(signal), atol=0.02, rtol=0)


def test_a_wrapper_subclass_made_beside_a_gpu_tensor(gpu):
    class Wrapper(torch.Tensor):
        @staticmethod
        def __new__(cls, inner):
            wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)
            wrapper.inner = inner
            return wrapper

        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            args = [arg.inner if isinstance(arg, cls) else arg for arg in args]
            return cls(func(*args, **(kwargs or {})))

    leaf = Wrapper(torch.ones(2, device=gpu)).requires_grad_()
    (leaf * 3).sum().backward()
    assert leaf.is_cuda and leaf.grad.is_cuda and leaf.grad.inner.tolist() == [3, 3]


def test_subclasses_and_nested_tensors_keep_their_device(gpu):
    class Image(torch.Tensor):
        pass

    doubled = torch.ones(2).as_subclass(Image).to(gpu) * 2
    assert type(doubled) is Image and doubled.is_cuda
    for layout in (torch.strided, torch.jagged):
        with warnings.catch_warnings(action="ignore"):
            nested = torch.nested.nested_tensor([torch.ones(1, 2), torch.ones(3, 2)], layout=layout, device=gpu)
        assert all(part.is_cuda for part in (nested * 2).unbind())
        assert not nested.cpu().is_cuda


def test_data_parallel_uses_gpus_that_a_later_simulation_adds():
    for count in (2, 3):
        with gpukit.simulate(gpus=count):
            assert nn.DataParallel(nn.Linear(2, 1).cuda())(torch.ones(6, 2)).shape == (6, 1)


@pytest.mark.parametrize("name", ["mse_loss", "smooth_l1_loss", "huber_loss", "cross_entropy", "l1_loss"])
@pytest.mark.parametrize("transform", ["per sample", "hessian"])
def test_backward_formulas_that_pytorch_writes_in_python(gpu, name, transform):
    def run(device):
        inputs = torch.linspace(-1, 1, 12).view(3, 2, 2).to(device)
        targets = torch.tensor([[0, 1]] * 3, device=device) if name == "cross_entropy" else inputs.flip(0)

        def loss(weight, x, y):
            return getattr(torch.nn.functional, name)(x @ weight, y)

        weight = torch.eye(2, device=device)
        if transform == "hessian":
            return torch.func.hessian(loss)(weight, inputs[0], targets[0])
        return torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))(weight, inputs, targets)

    found = run(gpu)
    assert found.device == gpu
    torch.testing.assert_close(found.cpu(), run("cpu"))


def test_jagged_tensors_train(gpu):
    weight = torch.ones(2, 3, device=gpu, requires_grad=True)
    rows = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged, device=gpu)
    torch.nn.functional.linear(rows, weight).values().sum().backward()
    assert weight.grad.device == gpu and weight.grad.tolist() == [[3] * 3] * 2


def test_a_causal_bias_goes_with_any_device(gpu):
    from torch.nn.attention.bias import causal_lower_right

    def attend(keys):
        attention = torch.nn.functional.scaled_dot_product_attention
        return attention(keys[:, :, :2], keys, keys, attn_mask=causal_lower_right(2, 3))

    keys = torch.rand(1, 1, 3, 8)
    assert attend(keys.to(gpu)).device == gpu
    torch.testing.assert_close(attend(keys.to(gpu)).cpu(), attend(keys))


def test_a_tensor_subclass_with_kernels_of_its_own_trains(gpu):
    from torch.testing._internal.two_tensor import TwoTensor

    scale = torch.full((2,), 3.0, device=gpu)
    pair = TwoTensor(torch.ones(2, device=gpu), torch.ones(2, device=gpu)).requires_grad_()
    (pair * scale).sum().backward()
    assert pair.grad.device == gpu and pair.grad.a.tolist() == [3, 3]
