"""Differential tests on PyTorch's own samples of its operators and modules."""

import copy
import json
import re

import pytest
import torch
from torch.utils._pytree import tree_map_only

import gpukit
from tests.simulator import opinfo
from tests.simulator.opinfo import module_db, op_db
from tests.simulator.sampling import sample

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("same_draws")]

UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
RESULT_ON_CPU = {"cpu", "to"}
STAYS_ON_CPU = {"tensor_split": 1}  # as on CUDA


def test_mixed_calls_agree_with_the_cuda_build(on_cuda_build, tmp_path):
    if torch.cuda.is_available():
        pytest.skip("with real CUDA nothing is simulated")
    on_cuda_build("-m", "tests.simulator.opinfo", tmp_path / "cuda.json")
    rows = opinfo.compare(json.loads((tmp_path / "cuda.json").read_text()), opinfo.record(simulated=True))
    differing = [row for row in rows if (row[1][0] == "ok") != (row[2][0] == "ok")]
    exact = sum(cuda == simulator for _, cuda, simulator in rows)
    print(f"{len(rows) - len(differing)} of {len(rows)} agree on ok-or-error, {exact} on wording or devices too")
    assert len(rows) > 200
    assert len(differing) <= 0.02 * len(rows), differing[:20]


def assert_same_on_gpu(got, expected, *, values=True, anywhere=False):
    got, expected = opinfo.tensors(got), opinfo.tensors(expected)
    assert anywhere or all(tensor.is_cuda for tensor in got)
    assert [(tensor.shape, tensor.dtype) for tensor in got] == [(tensor.shape, tensor.dtype) for tensor in expected]
    if values:
        torch.testing.assert_close([tensor.cpu() for tensor in got], expected, equal_nan=True)


def runs_on_both(op):
    """Not jiterator's custom CUDA kernels, nor samples that read memory outside the tensor, which no move copies."""
    alone = op.name.startswith("jiterator") or opinfo.label(op) == "as_strided.partial_views"
    return opinfo.common_dtype(op) is not None and not alone


@pytest.mark.parametrize("op", sample(filter(runs_on_both, op_db), 0.25), ids=opinfo.label)
def test_an_operator_gives_the_cpus_values_on_cuda(op):
    samples = opinfo.samples_of(op)
    assert samples
    for on_cpu in samples:
        args, kwargs = tree_map_only(torch.Tensor, torch.clone, on_cpu)
        torch.manual_seed(0)
        expected = op(*args, **kwargs)
        with gpukit.simulate():
            args, kwargs = opinfo.moved(on_cpu, STAYS_ON_CPU.get(op.name))
            torch.manual_seed(0)
            got = op(*args, **kwargs)
            anywhere = op.name in RESULT_ON_CPU or (op.is_factory_function and "device" not in kwargs)
            assert_same_on_gpu(got, expected, values=op.name not in UNINITIALISED, anywhere=anywhere)


# Kernels that only CUDA has at all, and sums that skip NaNs in complex numbers.
NOT_SIMULATED = ("jiterator", "torch.", "nanmean", "nansum")


def only_cuda_has(op):
    dtypes = set(op.supported_dtypes("cuda")) - set(op.supported_dtypes("cpu"))
    return sorted((each for each in dtypes if not re.search("complex32|float8", str(each))), key=str)


@pytest.mark.parametrize(
    "op",
    [op for op in op_db if runs_on_both(op) and only_cuda_has(op) and not op.name.startswith(NOT_SIMULATED)],
    ids=opinfo.label,
)
def test_dtypes_that_opinfo_lists_for_cuda_alone_raise_no_false_error(op, gpu):
    for dtype in only_cuda_has(op):
        for each in opinfo.spread(op.sample_inputs("cuda", dtype), 3):
            assert all(t.is_cuda for t in opinfo.tensors(op(each.input, *each.args, **each.kwargs)))


def derivatives(op, args, kwargs):
    """Ways to differentiate an operator by its first operand."""
    first, func = args[0], torch.func

    def total(x):
        return sum(t.real.sum() for t in opinfo.tensors(op(x, *args[1:], **kwargs)) if t.requires_grad)

    def twice():
        leaf = first.detach().clone().requires_grad_()
        torch.autograd.grad(total(leaf) ** 2, leaf, create_graph=True)[0].sum().backward()
        return leaf.grad

    return [
        twice,
        lambda: func.vmap(func.grad(total))(torch.stack([first, first])),
        lambda: func.jvp(func.grad(total), (first,), (torch.ones_like(first),))[1],
    ]


def is_differentiable(op):
    return runs_on_both(op) and op.supports_autograd and op.name not in RESULT_ON_CPU


@pytest.mark.parametrize("part", range(4))
def test_derivatives_that_work_on_the_cpu_work_on_cuda(part):
    tried = 0
    for op in sample(filter(is_differentiable, op_db), 0.15)[part::4]:
        for on_cpu in opinfo.samples_of(op)[1:3]:
            for way in range(3):
                try:
                    expected = derivatives(op, *tree_map_only(torch.Tensor, torch.clone, on_cpu))[way]()
                except Exception:  # PyTorch has no such derivative
                    continue
                with gpukit.simulate():
                    got = derivatives(op, *opinfo.moved(on_cpu, STAYS_ON_CPU.get(op.name)))[way]()
                    assert_same_on_gpu(got, expected, values=False)
                tried += 1
    assert tried > 50


def forward_and_backward(module, args, kwargs):
    torch.manual_seed(0)
    outputs = opinfo.tensors(module(*args, **kwargs))
    if losses := [output.sum() for output in outputs if output.requires_grad]:
        sum(losses).backward()
    return outputs, [parameter.grad for parameter in module.parameters()], list(module.buffers())


def to_gpu(value):
    def move(item):
        return item.cuda() if isinstance(item, torch.Tensor | torch.nn.utils.rnn.PackedSequence) else item

    return torch.utils._pytree.tree_map(move, value, is_leaf=lambda x: isinstance(x, torch.nn.utils.rnn.PackedSequence))


@pytest.mark.parametrize("info", sample(module_db, 0.3), ids=lambda info: info.name)
def test_a_module_gives_the_cpus_values_and_gradients_on_cuda(info):
    torch.manual_seed(0)
    dtype = torch.float64 if "Fractional" in info.name else torch.float32  # as its stored random samples are
    inputs = info.module_inputs_func(info, device="cpu", dtype=dtype, requires_grad=False, training=True)
    for each in opinfo.spread(inputs, opinfo.SAMPLES_PER_OPERATOR):
        made = each.constructor_input
        torch.manual_seed(0)
        module = info.module_cls(*made.args, **made.kwargs)
        call = each.forward_input.args, each.forward_input.kwargs
        if any(map(torch.nn.parameter.is_lazy, module.state_dict(keep_vars=True).values())):
            module(*call[0], **call[1])
        twin, twin_call = copy.deepcopy((module, call))
        expected = forward_and_backward(module, *call)
        with gpukit.simulate():
            got = forward_and_backward(twin.cuda(), *to_gpu(twin_call))
            # A packed sequence's batch sizes stay on the CPU.
            packed = any(isinstance(arg, torch.nn.utils.rnn.PackedSequence) for arg in call[0])
            assert_same_on_gpu(got, expected, anywhere=packed)
