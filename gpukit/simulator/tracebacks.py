"""Keep the simulator out of tracebacks and warnings, which on CUDA would not mention it."""

import sys
import warnings
from pathlib import Path
from typing import Any

import torch

_HOME = str(Path(__file__).parent)
_PLUMBING = (_HOME, torch.overrides.__file__)

# What operations raise. Anything else is likely the simulator's own fault, and keeps its frames.
OPERATION_ERRORS = (RuntimeError, TypeError, ValueError, IndexError)

warned: set[str] = set()


def is_own(filename: str) -> bool:
    return filename.startswith(_PLUMBING)


def hide_own_frames(error: BaseException) -> None:
    """Call this in an `except` block, then `raise` with no argument: that adds no frame."""
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename.startswith(_HOME):
        entry = entry.tb_next
    error.__traceback__ = entry


def warn_once(text: str) -> None:
    """Say where the simulator is not faithful."""
    if text not in warned:
        warned.add(text)
        warnings.warn(f"gpukit: {text}", UserWarning, stacklevel=2)


def show_warning(original: Any, message: warnings.WarningMessage) -> None:
    """PyTorch blames its caller for a warning, and that is now the simulator. Blame the simulator's caller."""
    if message.filename.startswith(_PLUMBING):
        frame: Any = sys._getframe()
        while frame.f_back and (frame.f_code.co_filename, frame.f_lineno) != (message.filename, message.lineno):
            frame = frame.f_back
        while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
            if frame.f_code.co_filename == torch.overrides.__file__:  # skip the function that handed itself over
                frame = frame.f_back
            frame = frame.f_back or frame
        message.filename, message.lineno = frame.f_code.co_filename, frame.f_lineno
    original(message)
