"""The table of overridden operators."""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeVar

import torch

# Above autograd, like CUDA's autocast, and for a device that PyTorch registers nothing for.
KEY: Any = torch._C.DispatchKey.AutocastIPU  # type: ignore[attr-defined]

Run = Callable[..., Any]
_Handler = TypeVar("_Handler", bound=Callable[..., Any])

# A handler takes the kernel beneath it, then the operator's arguments without their trailing defaults.
OVERRIDES: defaultdict[str, list[Callable[..., Any]]] = defaultdict(list)


class _Thread(threading.local):
    widened: Collection[torch.dtype] = ()


_thread = _Thread()


@contextlib.contextmanager
def widening(dtypes: Collection[torch.dtype]) -> Iterator[None]:
    """Tell the handlers that the operands had these dtypes, for which the CPU has no kernel."""
    before, _thread.widened = _thread.widened, dtypes
    try:
        yield
    finally:
        _thread.widened = before


def widened() -> Collection[torch.dtype]:
    return _thread.widened


def override(*names: str) -> Callable[[_Handler], _Handler]:
    """Put a handler above these operators, such as "median.dim". One that this PyTorch lacks is passed over."""

    def add(handler: _Handler) -> _Handler:
        for name in names:
            OVERRIDES[name if "::" in name else f"aten::{name}"].append(handler)
        return handler

    return add


def operator(name: str) -> Any:
    namespace, _, rest = name.partition("::")
    packet, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet, None), overload or "default", None)
