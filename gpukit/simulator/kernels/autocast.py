"""CUDA's autocast, applied to the simulated GPU's tensors and to no others.

Every build of PyTorch has CUDA's autocast kernels. Each is asked what it would cast, with stand-ins that claim to be
on CUDA.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from gpukit.simulator.kernels.overrides import KEY, Run
from gpukit.simulator.tags import HOST, storage_of

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

_casts: dict[Any, list[torch.dtype]] = {}


class _Reached(Exception):
    """Autocast is done, and calls the operator with these arguments."""


class _StandIn(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, dtype: torch.dtype) -> Tensor:
        # Asked for its device each time: one that was made on CUDA would leave PyTorch believing that CUDA works.
        make: Any = Tensor._make_subclass
        empty = torch.empty(1, dtype=dtype, device="meta")
        return make(cls, empty, dispatch_device=True, device_for_backend_keys=torch.device("cuda", 0))  # type: ignore[no-any-return]

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return torch.device("cuda", 0)
        if func is torch.ops.aten.to.dtype:
            return cls.of(args[1])
        raise _Reached(args, kwargs)


def is_on() -> bool:
    return torch.is_autocast_enabled("cuda")


def covers(operator: Any) -> bool:
    return bool(torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), DispatchKey.AutocastCUDA))


def switched_off() -> Any:
    """The inner operators of one that has been cast are not cast again."""
    return torch._C._SetExcludeDispatchKeyGuard(DispatchKey.AutocastCUDA, True)


def kernel(operator: Any, run: Run, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if is_on():
        args, kwargs = cast(operator, args, kwargs, _is_on_gpu, Tensor.to)
    with switched_off():
        return run(*args, **kwargs)


def _is_on_gpu(tensor: Tensor) -> bool:
    """A composite's temporaries have no tag yet, but its operands on the CPU have."""
    return getattr(storage_of(tensor), "_gpukit", None) is not HOST


def cast(
    operator: Any, args: Args, kwargs: Kwargs, is_on_gpu: Callable[[Tensor], bool], to: Callable[..., Tensor]
) -> tuple[Args, Kwargs]:
    __tracebackhide__ = True
    leaves, layout = tree_flatten((args, kwargs))
    given = {n: leaf.dtype for n, leaf in enumerate(leaves) if isinstance(leaf, Tensor) and is_on_gpu(leaf)}
    if not given:
        return args, kwargs
    names_dtype = any(isinstance(leaf, torch.dtype) for leaf in leaves)
    key = operator, torch.get_autocast_dtype("cuda"), names_dtype, *given.items()
    if key not in _casts:
        _casts[key] = _ask(operator, leaves, layout, given, names_dtype)
    for (position, dtype), wanted in zip(given.items(), _casts[key], strict=True):
        if wanted != dtype:
            leaves[position] = to(leaves[position], wanted)
    return tree_unflatten(leaves, layout)  # type: ignore[no-any-return]


def _ask(
    operator: Any, leaves: list[Any], layout: Any, given: dict[int, torch.dtype], names_dtype: bool
) -> list[torch.dtype]:
    """The dtype that autocast gives each operand on the GPU."""
    __tracebackhide__ = True
    with (
        _disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch._C._AutoDispatchBelowAutograd(),
        torch._C._SetExcludeDispatchKeyGuard(KEY, True),
        torch._C._SetExcludeDispatchKeyGuard(DispatchKey.Python, False),
    ):
        plain = [torch.empty(1, device="cpu") if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten([_StandIn.of(given[n]) if n in given else x for n, x in enumerate(plain)], layout)
        try:
            operator._op_dk(DispatchKey.AutocastCUDA, *args, **kwargs)
        except _Reached as reached:
            passed = tree_leaves(reached.args)
    dtypes = [each.dtype for each in passed if isinstance(each, _StandIn)]
    # `softmax`, `sum` and their like are told the dtype to compute in, which comes to the same as a cast.
    told = next((each for each in passed if isinstance(each, torch.dtype)), None)
    return [told, *dtypes[1:]] if told and not names_dtype else dtypes
