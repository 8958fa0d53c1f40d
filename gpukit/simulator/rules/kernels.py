"""What CUDA's kernels refuse even with every operand on one GPU: some dtypes, and arguments that must stay on the CPU."""

from typing import Any


def may_refuse(name: str) -> bool:
    return False


def always_checked(name: str) -> bool:
    return False


def has_half_kernel(name: str) -> bool:
    return True


def refusal(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Exception | None:
    return None
