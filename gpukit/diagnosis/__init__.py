"""From an exception to a report: which variable is misplaced, how it got there, and what to change.

`symptoms` sorts the error; `scopes`, `bindings` and `values` read the code and its objects; `trail` follows a value
back; a module of `causes` names the cause; `moves` and `spelling` write the edit. Nothing here imports torch until
the user has.
"""

import sys
from collections.abc import Mapping
from types import FrameType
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
    for _ in range(8):
        if error is None:
            break
        if report := diagnose(error):
            return report
        error = error.__cause__
    return None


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
