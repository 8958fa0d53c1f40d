"""Find what CUDA does with a call whose operands are on several devices, by rehearsing it.

GPU operands are replaced by doubles that claim to be on the meta device. PyTorch's own composite operators
then run as they would on CUDA: they make their checks, move what they move and create temporaries beside their
inputs. Each operator that has a CUDA kernel gets that kernel's device check, and is then computed on the CPU.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

from gpukit.simulator.rules import checks, convolution
from gpukit.simulator.rules.checks import Call
from gpukit.simulator.rules.operator_data import cuda_kernel
from gpukit.simulator.tags import ORDINARY, gpu_of, tensors_in

_COMPOSITES = (
    DispatchKey.CompositeImplicitAutograd,
    DispatchKey.CompositeExplicitAutograd,
    DispatchKey.CompositeExplicitAutogradNonFunctional,
)
_BY_HAND = {**checks.BY_HAND, "convolution": convolution.check, "_convolution": convolution.check}


class Double(Tensor):
    """Stands for a tensor on a GPU."""

    values_on_cpu: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, values: Tensor, index: int) -> Any:
        double = Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=f"meta:{index}"
        )
        double.values_on_cpu = values
        return double

    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        return NotImplemented


class _Stage(TorchDispatchMode):
    def __init__(self, home: int, originals: list[Any]) -> None:
        super().__init__()
        self.home = home
        self.originals = originals  # the user's storages, which must not be written to

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # guarding against a compiler would import it, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Tensor, self._with_values, (args, kwargs or {}))
        schema = func._schema
        call = Call(schema, dict(zip((argument.name for argument in schema.arguments), args, strict=False)) | kwargs)
        if len({tensor.device for _, tensor in call.tensors()}) > 1:
            name = schema.name.partition("::")[2]
            kernel = cuda_kernel(f"{name}.{schema.overload_name}".rstrip(".")) if func.namespace == "aten" else None
            by_hand = _BY_HAND.get(name.removesuffix("_"))
            if kernel and kernel.checked:
                checks.generated(call, kernel)
            elif by_hand:
                by_hand(call)
            elif kernel and not name.startswith("_foreach_"):
                checks.pointwise(call)
            else:
                for key in _COMPOSITES:
                    if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), key):
                        with self:
                            return func._op_dk(key, *args, **kwargs)
        return self._compute(func, call, args, kwargs)

    def _with_values(self, tensor: Tensor) -> Tensor:
        """`torch.tensor(data, device=double.device)` makes a plain meta tensor, without values."""
        if tensor.is_meta and not isinstance(tensor, Double):
            return Double(torch.zeros(tensor.shape, dtype=tensor.dtype), self.home)
        return tensor

    def _compute(self, func: Any, call: Call, args: Any, kwargs: Any) -> Any:
        written = [tensor for _, tensor in call.tensors(written=True)]
        device = kwargs.get("device") or next((t.device for _, t in call.tensors() if t.is_meta), torch.device("cpu"))
        if "device" in kwargs:
            kwargs = {**kwargs, "device": torch.device("cpu")}
        if "generator" in kwargs:
            kwargs = {**kwargs, "generator": None}
        returned: dict[int, Tensor] = {}

        def on_cpu(tensor: Tensor) -> Tensor:
            values = tensor.values_on_cpu if isinstance(tensor, Double) else tensor
            if any(tensor is each for each in written):
                if any(values.untyped_storage() is storage for storage in self.originals):
                    values = values.clone()
                returned[id(values)] = tensor
            return values

        def on_device(values: Tensor) -> Tensor:
            if id(values) in returned:
                return returned[id(values)]
            return (
                Double(values, self.home if device.index is None else device.index) if device.type == "meta" else values
            )

        cpu_args, cpu_kwargs = tree_map_only(Tensor, on_cpu, (args, kwargs))
        return tree_map_only(Tensor, on_device, func(*cpu_args, **cpu_kwargs))


def rehearse(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], home: int) -> list[int | None]:
    """The GPU index, or None, of each tensor that the call returns. Nothing of the user's is changed."""
    originals = []
    gpus = {id(tensor): gpu_of(tensor) for tensor in tensors_in((args, kwargs))}

    def double(tensor: Tensor) -> Tensor:
        if type(tensor) in ORDINARY and not torch._C._functorch.is_functorch_wrapped_tensor(tensor):
            values = tensor.data  # with a version counter of its own
        else:
            values = torch.zeros(tensor.shape, dtype=tensor.dtype)
        originals.append(values.untyped_storage())
        gpu = gpus.get(id(tensor))
        return Double(values, gpu.index) if gpu else values

    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        torch._C._DisableFuncTorch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        random_state = torch.default_generator.get_state()
        try:
            args, kwargs = tree_map_only(Tensor, double, (args, kwargs))
            with _Stage(home, originals):
                result = func(*args, **kwargs)
        finally:
            torch.default_generator.set_state(random_state)
        return [(tensor.device.index or 0) if tensor.is_meta else None for tensor in tensors_in(result)]
