"""The device check that CUDA makes in one ATen operator: the generated one, or the one written by hand."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gpukit.simulator.rules.operator_data import Kernel

SAME_DEVICE = "Expected all tensors to be on the same device, but "


class Refused(Exception):
    """CUDA raises an error of this text and kind."""

    def __init__(self, text: str, kind: type[Exception] = RuntimeError) -> None:
        super().__init__(text)
        self.kind = kind


@dataclass(frozen=True)
class Call:
    """One operator's arguments. A tensor on the meta device stands for one on the GPU with that index."""

    schema: Any
    values: dict[str, Any]

    def __getitem__(self, name: str) -> Any:
        return self.values.get(name)

    def tensors(self, *, written: bool | None = None, keywords: bool = True) -> Iterator[tuple[str, Tensor]]:
        """Out arguments first, as the generated check visits them."""
        for argument in sorted(self.schema.arguments, key=lambda argument: not argument.is_out):
            is_written = bool(argument.alias_info and argument.alias_info.is_write)
            if written in (None, is_written) and (keywords or argument.is_out or not argument.kwarg_only):
                value = self[argument.name]
                for item in value if isinstance(value, list | tuple) else (value,):
                    if isinstance(item, Tensor):
                        yield argument.name, item


def place(tensor: Tensor) -> str:
    return f"cuda:{tensor.device.index or 0}" if tensor.is_meta else "cpu"


def _is_cpu_scalar(tensor: Tensor) -> bool:
    return not tensor.is_meta and tensor.dim() == 0


def generated(call: Call, kernel: Kernel) -> None:
    """The first tensor sets the device, and the first that differs is named."""
    common = None
    for name, tensor in call.tensors(keywords=False):
        common = common or place(tensor)
        if place(tensor) != common:
            raise Refused(
                f"{SAME_DEVICE}got {name} is on {place(tensor)}, different from other tensors on {common} "
                f"(when checking argument in method {kernel.wrapper})"
            )


def iterator(outputs: list[Tensor], inputs: list[Tensor], cpu_scalars: bool = True) -> None:
    """TensorIterator's check: pointwise kernels take one 0-dim CPU input as a number."""
    common = next((place(tensor) for tensor in outputs + inputs if tensor.is_meta), "cpu")
    scalars = 0
    for position, tensor in enumerate(outputs + inputs):
        if common != "cpu" and cpu_scalars and position >= len(outputs) and _is_cpu_scalar(tensor):
            scalars += 1
            if scalars > 1:
                raise Refused("Trying to pass too many CPU scalars to non-CPU kernel!")
        elif place(tensor) != common:
            raise Refused(f"{SAME_DEVICE}found at least two devices, {common} and {place(tensor)}!")


def pointwise(call: Call, cpu_scalars: bool = True) -> None:
    outputs = [tensor for _, tensor in call.tensors(written=True)]
    iterator(outputs, [tensor for _, tensor in call.tensors(written=False)], cpu_scalars)


def _no_scalars(call: Call) -> None:
    pointwise(call, cpu_scalars=False)


def _anything(call: Call) -> None:
    """The kernel copies what it needs."""


def _addcmul(call: Call) -> None:
    pointwise(call)
    for name in ("self", "tensor1"):
        if _is_cpu_scalar(call[name]):
            advice = "Please swap your tensor1 and tensor2 terms." if name == "tensor1" else ""
            raise Refused(
                f"CPU Scalar support for {name} argument is not supported when calling addcmul on CUDA tensors. "
                f"However, CPU Scalar support for tensor2 is supported, {advice}"
            )


def _indices(call: Call) -> None:
    home = place(call["self"])
    if any(index is not None and place(index) not in ("cpu", home) for index in call["indices"]):
        raise Refused(f"indices should be either on cpu or on the same device as the indexed tensor ({home})")


def _index_put(call: Call) -> None:
    target, values = call["self"], call["values"]
    indices = [index for index in call["indices"] if index is not None]
    if len(indices) == 1 and indices[0].dtype == torch.bool and values.numel() == 1 and not values.is_meta:
        if not call["accumulate"]:
            return  # this becomes masked_fill_, with the mask brought over
    if values.dim() and place(values) != place(target):
        if call["accumulate"] and target.is_meta:
            raise Refused(f"expected device {place(target)} but got device {place(values)} for value tensor")
        iterator([target], [values], cpu_scalars=False)


def _masked_fill(call: Call) -> None:
    target, mask, value = call["self"], call["mask"], call["value"]
    if isinstance(value, Tensor) and not target.is_meta:
        raise Refused("masked_fill_: Expected inputs to be on same device")
    if place(target) != place(mask):
        raise Refused(
            f"expected self and mask to be on the same device, but got mask on {place(mask)} and self on {place(target)}"
        )


def _where(call: Call) -> None:
    operands = [call[name] for name in ("condition", "self", "other")]
    outputs = [] if call["out"] is None else [call["out"]]
    if any(tensor.is_meta for tensor in operands):
        operands = [tensor for tensor in operands if not _is_cpu_scalar(tensor)]
    iterator(outputs, operands, cpu_scalars=False)


def _index_fill(call: Call) -> None:
    iterator([call["self"]], [call["index"]], cpu_scalars=False)


# The operators whose rule is not TensorIterator's usual one, by name without a trailing underscore.
BY_HAND: dict[str, Callable[[Call], None]] = {
    **dict.fromkeys(("copy", "fill", "_to_copy", "is_set_to", "resize_as", "_foreach_copy"), _anything),
    **dict.fromkeys(("addcdiv", "mse_loss", "smooth_l1_loss"), _no_scalars),
    **dict.fromkeys(("index", "_unsafe_index"), _indices),
    **dict.fromkeys(("index_put", "_index_put_impl", "_unsafe_index_put"), _index_put),
    "addcmul": _addcmul,
    "index_fill": _index_fill,
    "masked_fill": _masked_fill,
    "where": _where,
}
