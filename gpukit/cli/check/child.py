"""The process that runs one file: turn the simulated GPU on, go to the file's folder, run it."""

import atexit
import contextlib
import logging
import os
import pickle
import re
import sys
import threading
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import gpukit
from gpukit.cli.check import plain
from gpukit.cli.check.documents import Document
from gpukit.cli.check.events import LOOKING, Events
from gpukit.cli.check.process import EVENTS_FILE, JOB_FILE

_CHOOSES_BACKEND = re.compile(r"\.(use|switch_backend)\(")


def main() -> None:
    scratch = Path(sys.argv[2])
    document, settings = pickle.loads((scratch / JOB_FILE).read_bytes())
    events = Events(str(scratch / EVENTS_FILE))
    logging.getLogger("gpukit").addFilter(partial(_pass_on, events))
    warnings.showwarning = partial(_show_warning, events, warnings.showwarning)
    if settings.gpus:
        try:
            gpukit.simulate(gpus=settings.gpus, memory=settings.memory)
        except Exception as error:
            events.send("error", text=f"the simulated GPU did not start: {error}")
            events.send("done")
            return
    path = os.path.abspath(document.path)
    if document.cells:
        from gpukit.cli.check import cells

        run = partial(cells.run, cells.headless_shell(scratch), document, path, events)
    else:
        run = partial(plain.run, document.script, path, events)
    _keep_plots_off_screen(document)
    _move_in(path)
    threading.excepthook = partial(_thread_failed, events)
    events.send("ready")
    if run() and not document.cells:
        # Python first waits for the script's threads, which may yet fail.
        atexit.register(events.send, "done")
    else:
        events.send("done")


def _move_in(path: str) -> None:
    """Make the process look as `python FILE` does in the file's folder, but leave no __pycache__ there."""
    os.chdir(os.path.dirname(path))
    sys.path.insert(0, os.path.dirname(path))
    sys.argv = [path]
    sys.dont_write_bytecode = True
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"


def _keep_plots_off_screen(document: Document) -> None:
    """`matplotlib.use("TkAgg")` overrides MPLBACKEND, and would then fail without a screen, or wait at `show()`."""
    text = document.script or "\n".join(cell.source for cell in document.cells)
    if "matplotlib" in text and _CHOOSES_BACKEND.search(text):
        with contextlib.suppress(ImportError):
            import matplotlib
            from matplotlib import pyplot

            pyplot.switch_backend("agg")
            vars(matplotlib)["use"] = vars(pyplot)["switch_backend"] = lambda *args, **kwargs: None


def _thread_failed(events: Events, raised: Any) -> None:
    if raised.exc_value is not None and not isinstance(raised.exc_value, SystemExit):
        events.failure(raised.exc_value)


def _show_warning(events: Events, show: Any, message: object, *args: Any, **kwargs: Any) -> None:
    """The simulator warns where it cannot be faithful, and a clean result then means less."""
    if str(message).startswith("gpukit: "):
        events.send("note", text=str(message).removeprefix("gpukit: "))
    else:
        show(message, *args, **kwargs)


def _pass_on(events: Events, entry: logging.LogRecord) -> bool:
    """gpukit's own failures travel with the result. This is a filter, since the extension keeps them from handlers."""
    if entry.levelno >= logging.WARNING:
        text = entry.getMessage()
        events.send("note", text=text, incomplete=LOOKING in text or "explain this cell" in text)
    return False
