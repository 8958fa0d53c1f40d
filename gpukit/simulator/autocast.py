"""CUDA's autocast, applied to the simulated GPU's tensors and to no others."""

import functools
import re
import types
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from gpukit.simulator import hooks
from gpukit.simulator.names import operator_name
from gpukit.simulator.tags import gpu_of, tag, tensors_in

LOWER, SINGLE, WIDEST = "lower", "single", "widest"
_LISTS = {"LOWER_PRECISION_FP": LOWER, "FP32": SINGLE, "FP32_SET_OPT_DTYPE": SINGLE, "PROMOTE": WIDEST}
# Composites written in C++ whose inner operators are cast, and the operators that PyTorch registers by hand.
_BY_HAND = {
    **dict.fromkeys(("gru", "inner", "linalg_matmul", "lstm", "rnn_relu", "rnn_tanh"), LOWER),
    **dict.fromkeys(("__rdiv__", "__rtruediv__", "cross_entropy_loss", "norm"), SINGLE),
}
_UNSAFE = (
    "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast.\n"
    "Many models use a sigmoid layer right before the binary cross entropy layer.\n"
    "In this case, combine the two layers using torch.nn.functional.binary_cross_entropy_with_logits\n"
    "or torch.nn.BCEWithLogitsLoss.  binary_cross_entropy_with_logits and BCEWithLogits are\n"
    "safe to autocast."
)


@functools.cache
def policies() -> dict[str, str]:
    header = hooks.autocast_data().read_text(encoding="utf-8")
    found = {}
    for name, body in re.findall(r"#define AT_FORALL_(\w+)\(_\)((?:.*\\\n)+.*)", header):
        if name in _LISTS:
            for operator in re.findall(r"\b_\((\w+)", body):
                found[operator] = _LISTS[name]
    return found | _BY_HAND


def cast(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    __tracebackhide__ = True
    if name == "binary_cross_entropy":
        raise RuntimeError(_UNSAFE)
    policy = policies().get(name)
    if policy is None or kwargs.get("out") is not None or kwargs.get("dtype") is not None:
        return args, kwargs

    def eligible(tensor: Tensor) -> bool:
        return tensor.is_floating_point() and tensor.dtype != torch.float64 and gpu_of(tensor) is not None

    single = policy == SINGLE or (policy == WIDEST and any(t.dtype == torch.float32 for t in tensors_in(args)))
    dtype = torch.float32 if single else torch.get_autocast_dtype("cuda")
    return tree_map_only(Tensor, lambda t: tag(t.to(dtype), gpu_of(t)) if eligible(t) else t, (args, kwargs))  # type: ignore[no-any-return]


def looks_inside(func: Any) -> bool:
    """Whether `func` is Python code in `torch.nn.functional`, whose inner operators each have a policy."""
    return (
        isinstance(func, types.FunctionType)
        and func.__globals__ is vars(torch.nn.functional)
        and operator_name(func) not in policies()
    )


@functools.cache
def _body_of(func: types.FunctionType) -> Any:
    """A copy of the function that runs its own body instead of handing itself to the mode again."""
    never = {f"has_torch_function{kind}": lambda *_: False for kind in ("", "_unary", "_variadic")}
    body = types.FunctionType(func.__code__, func.__globals__ | never, None, func.__defaults__, func.__closure__)
    body.__kwdefaults__ = func.__kwdefaults__
    return body


def run_inside(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    __tracebackhide__ = True
    from gpukit.simulator.mode import reentered

    with reentered():
        return _body_of(func)(*args, **kwargs)
