"""Recurrent layers, which CUDA leaves to cuDNN."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpukit.simulator.kernels import autocast
from gpukit.simulator.kernels.overrides import Run, override
from gpukit.simulator.tags import scalar_name

_DTYPES = {torch.float16, torch.float32, torch.float64} | ({torch.bfloat16} if torch.__version__ >= "2.11" else set())
_ALWAYS_HALF = torch.__version__ < "2.16.0.dev"  # under autocast, whatever its own dtype is
_TWICE = (
    "the derivative for '_cudnn_rnn_backward' is not implemented. Double backwards is not supported for CuDNN RNNs due "
    "to limitations in the CuDNN API. To run double backwards, please disable the CuDNN backend temporarily while "
    "running the forward pass of your RNN. For example: \nwith torch.backends.cudnn.flags(enabled=False):\n"
    "    output = model(inputs)"
)


class _Entrance(torch.autograd.Function):
    """Every gradient that cuDNN would compute leaves through here, and raises `refusal` if there is one."""

    @staticmethod
    def forward(ctx: Any, refusal: tuple[type[Exception], str] | None, *tensors: Tensor) -> Any:
        ctx.refusal = refusal
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        __tracebackhide__ = True
        if ctx.refusal:
            raise ctx.refusal[0](ctx.refusal[1])
        return None, *_through((NotImplementedError, _TWICE), list(gradients))


def _through(refusal: tuple[type[Exception], str] | None, tensors: list[Any]) -> list[Any]:
    # Under torch.func, or with a tangent, cuDNN fails in ways of its own.
    if not torch.is_grad_enabled() or torch._C._functorch.maybe_current_level() is not None:
        return tensors
    needed = [each for each in tensors if each is not None and each.requires_grad]
    if not needed or torch.autograd.forward_ad._current_level >= 0:
        return tensors
    passed = iter(_Entrance.apply(refusal, *needed))  # type: ignore[no-untyped-call]
    return [next(passed) if each is not None and each.requires_grad else each for each in tensors]


@override(*(f"{kind}.{form}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for form in ("input", "data")))
def _layer(run: Run, given: Tensor, *args: Any) -> Any:
    __tracebackhide__ = True
    is_packed = isinstance(args[2], list)
    sizes, (state, weights, *options) = args[:is_packed], args[is_packed:]
    states = state if isinstance(state, list) else [state]
    tensors = [given, *states, *weights]
    is_cudnns = torch._C._get_cudnn_enabled() and given.dtype in _DTYPES and given.numel() > 0
    if autocast.is_on():
        low = torch.float16 if is_cudnns and _ALWAYS_HALF else torch.get_autocast_dtype("cuda")
        tensors = tree_map_only(Tensor, lambda t: t if t.dtype == torch.float64 else t.to(low), tensors)
    if is_cudnns:
        for name, each in zip(("hx", "cx"), tensors[1 : 1 + len(states)], strict=False):
            if each.dtype != tensors[0].dtype:
                raise RuntimeError(
                    "Input and hidden tensors are not the same dtype, found input tensor with "
                    f"{scalar_name(tensors[0].dtype)} and hidden tensor with {scalar_name(each.dtype)}"
                )
            if not each.is_contiguous():
                raise RuntimeError(f"rnn: {name} is not contiguous")
        is_training = options[3]
        refusal = None if is_training else (RuntimeError, "cudnn RNN backward can only be called in training mode")
        tensors = _through(refusal, tensors)
    given, states, weights = tensors[0], tensors[1 : 1 + len(states)], tensors[1 + len(states) :]
    with autocast.switched_off():
        return run(given, *sizes, states if isinstance(state, list) else states[0], weights, *options)
