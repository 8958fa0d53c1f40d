"""CUDA's device check for each ATen operator, read from the `native_functions.yaml` that PyTorch ships."""

import functools
import re
from dataclasses import dataclass
from typing import Any

import yaml

from gpukit.simulator import hooks


@dataclass(frozen=True)
class Kernel:
    """An operator's CUDA kernel."""

    checked: bool  # PyTorch generates a check that all operands share a device, 0-dim ones included
    wrapper: str  # the generated function, which that check's message names


@functools.cache
def _sources() -> dict[str, str]:
    """Each operator's entry, unparsed: parsing all of them would take seconds."""
    text = hooks.operator_data().read_text(encoding="utf-8")
    return {entry[8 : entry.index("(")]: entry for entry in re.split(r"^(?=- func: )", text, flags=re.MULTILINE)[1:]}


def operators() -> list[str]:
    return list(_sources())


def _entry(operator: str) -> dict[str, Any]:
    return yaml.safe_load(_sources()[operator])[0] if operator in _sources() else {}


def _dispatches_to(entry: dict[str, Any], key: str) -> bool:
    return any(key in re.split(r",\s*", keys) for keys in entry.get("dispatch", {}))


@functools.cache
def cuda_kernel(operator: str, backend: str = "CUDA") -> Kernel | None:
    """The kernel of an overload such as "clamp.Tensor"; None for a composite, whose inner operators decide."""
    entry = _entry(operator)
    name, _, overload = operator.partition(".")
    checked = entry.get("device_check") != "NoCheck"
    is_out = bool(re.search(r"\*.*Tensor\(\w!\).*\) ->", entry.get("func", "")))
    group = _entry(entry["structured_delegate"]) if "structured_delegate" in entry else entry
    if group.get("structured") and backend == "CUDA" and (_dispatches_to(group, "CUDA") or "ufunc_inner_loop" in group):
        return Kernel(checked, f"wrapper_CUDA_{name}{'_out' * is_out}{'_' * bool(overload)}{overload}")
    if _dispatches_to(entry, backend):
        return Kernel(checked, f"wrapper_{backend}_{overload}_{name}{'_out' * is_out}")
    return None
