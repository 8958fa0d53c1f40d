"""gpukit's own failure never hides the user's error or breaks a cell."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from gpukit.report import printable

_log = logging.getLogger("gpukit")


@contextmanager
def guarded(doing: str) -> Iterator[None]:
    """Turn a failure into one logged line; `warnings.warn` could itself raise, under the user's filters."""
    try:
        yield
    except Exception as error:
        _log.warning("gpukit could not %s (%s).", doing, printable(f"{type(error).__name__}: {error}"))
        _log.debug("The traceback:", exc_info=True)
