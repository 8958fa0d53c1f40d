"""What the checks share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from gpukit.movement import transfers


class WrongAnswerError(Exception):
    """An answer ran, but did not do what the exercise asks. The text is a hint."""


def need(condition: object, hint: str) -> None:
    if not condition:
        raise WrongAnswerError(hint)


def need_values(result: object, expected: torch.Tensor) -> None:
    """The same device, dtype, shape and values."""
    if not isinstance(result, torch.Tensor):
        raise WrongAnswerError(f"It should return a tensor, but returned a {type(result).__name__}.")
    for fact in ("device", "dtype", "shape"):
        got, wanted = getattr(result, fact), getattr(expected, fact)
        need(got == wanted, f"The result's {fact} is {got}, but should be {wanted}.")
    need(torch.allclose(result.double(), expected.double(), atol=1e-4), "The result's values are wrong.")


def on_each_device(attempt: Callable[[torch.device], None]) -> None:
    """An answer that merely names "cuda" fails on the CPU."""
    for name in ("cuda:0", "cpu"):
        attempt(torch.device(name))


@contextmanager
def no_transfers() -> Iterator[None]:
    with transfers() as seen:
        yield
    need(not seen.to_device.count + seen.to_host.count, "It still copies between the CPU and the GPU.")
