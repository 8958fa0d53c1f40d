"""From an exception to a report: which variable is misplaced, how it got there, and what to change.

`symptoms` sorts the error; `scopes`, `bindings` and `values` read the code and its objects; `trail` follows a value
back; a module of `causes` names the cause; `moves` and `spelling` write the edit. Nothing here imports torch until
the user has.
"""

import sys
from collections.abc import Mapping
from types import FrameType, TracebackType
from typing import Any

from gpukit.report import Report


def explain(error: BaseException | None = None) -> Report | None:
    """Explain a device mistake, or return None if the error is of another sort.

    Without an argument, this explains the exception that is being handled, or else the last one that was shown.
    """
    if error is None:
        error = sys.exception() or getattr(sys, "last_exc", None) or getattr(sys, "last_value", None)
    elif not isinstance(error, BaseException):
        raise TypeError(f"explain() takes an exception, not {type(error).__name__}")
    if "torch" not in sys.modules:
        return None
    from gpukit.diagnosis.symptoms import diagnose

    # Frameworks raise their own errors `from` PyTorch's.
    traceback = None
    for _ in range(8):
        if error is None:
            break
        traceback = _joined(traceback, error.__traceback__)
        if report := diagnose(error, traceback):
            return report
        error = error.__cause__
    return None


def _joined(outer: TracebackType | None, inner: TracebackType | None) -> TracebackType | None:
    """A cause's traceback starts in the frame that caught it. The error raised from it knows that frame's callers."""
    callers = []
    while outer and inner and outer.tb_frame is not inner.tb_frame:
        callers.append(outer)
        outer = outer.tb_next
    for caller in reversed(callers) if outer else ():
        inner = TracebackType(inner, caller.tb_frame, caller.tb_lasti, caller.tb_lineno)
    return inner


def silent_mistakes(
    namespace: Mapping[str, Any], everything: bool = False, frame: FrameType | None = None
) -> list[Report]:
    """Warnings about the objects that the last cell mentions, each given once.

    With `everything`, all that hold now for any variable, whether or not they were given before. `frame` adds the
    variables of a function, such as a script's `main`, that has returned.
    """
    if "torch" not in sys.modules:
        return []
    from gpukit.diagnosis.silent import find

    return find(namespace, everything, frame)
