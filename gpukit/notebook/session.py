"""The IPython extension: what gpukit does around each cell of one shell."""

import logging
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

from gpukit import diagnosis, simulation
from gpukit.guard import guarded
from gpukit.notebook import magics, recorder
from gpukit.notebook.annotations import Annotations, bundle
from gpukit.notebook.lab.stamps import stamps_of
from gpukit.report import MIME_TYPE, Report

KEPT_REPORTS = 20

Listener = Callable[[ExecutionResult, list[Report]], None]

_sessions: dict[int, "Session"] = {}


class Session:
    """`listeners` hear of each cell's result and its new reports; `closers` run when the session stops."""

    def __init__(self, shell: InteractiveShell) -> None:
        self.shell = shell
        self.reports: deque[Report] = deque(maxlen=KEPT_REPORTS)
        self.listeners: list[Listener] = []
        self.closers: list[Callable[[], None]] = []
        self.annotations: Annotations | None = None
        self.fault: str | None = None
        # Mismatches that the running cell went on past.
        self.passed: list[Report] = []
        # False where a listener shows the reports instead.
        self.displays = True

    @property
    def explicit(self) -> bool:
        """Whether the user asked for gpukit. Otherwise a cell that succeeds gets no output from it."""
        return self.annotations is not None

    def stores_reports(self, result: ExecutionResult) -> bool:
        """Whether this cell's reports are among its outputs. The others reach Lab by its comm."""
        is_wanted = self.explicit or self.passed or not result.success or recorder.error_in(result) is not None
        return self.displays and bool(is_wanted)

    @contextmanager
    def unobtrusive(self) -> Iterator[None]:
        """Unless the user asked for gpukit, keep its own failures out of the outputs: Lab's panel shows `fault`."""

        def divert(entry: logging.LogRecord) -> bool:
            if self.explicit or entry.levelno < logging.WARNING:
                return True
            self.fault = entry.getMessage()
            return False

        logger = logging.getLogger("gpukit")
        logger.addFilter(divert)
        try:
            yield
        finally:
            logger.removeFilter(divert)

    def after_cell(self, result: ExecutionResult | None) -> None:
        if result is not None:  # or it was interrupted before it began
            with self.unobtrusive():
                self._report(result)

    def _report(self, result: ExecutionResult) -> None:
        reports: list[Report] = []
        with guarded("explain this cell"):
            reports = [*self.passed, *diagnose(self.shell, result)]
            self.reports.extend(reports)
            for report in reports if self.stores_reports(result) else ():
                stamps = stamps_of(report)
                metadata = {MIME_TYPE: {"stamps": stamps}} if stamps else {}
                self.shell.display_pub.publish(data=bundle(report), metadata=metadata)
        for listener in list(self.listeners):
            with guarded("update its panel"):
                listener(result, reports)
        self.passed.clear()


def diagnose(shell: InteractiveShell, result: ExecutionResult) -> list[Report]:
    """The report of a cell's error, or else its warnings."""
    if "torch" not in sys.modules or result.error_before_exec:
        return []
    if (error := recorder.error_in(result)) is None:
        return diagnosis.silent_mistakes(shell.user_ns)
    report = diagnosis.explain(error)
    return [report] if report else []


def current(shell: InteractiveShell) -> Session | None:
    return _sessions.get(id(shell))


def start(shell: InteractiveShell, *, explicit: bool) -> Session:
    """Start watching a shell, or return the session that already does. `explicit` adds stored annotations."""
    session = current(shell)
    if session is None:
        session = _sessions[id(shell)] = Session(shell)
        recorder.attach(shell)
        magics.attach(shell)
        simulation.listeners.append(session.passed.append)
        shell.events.register("post_run_cell", session.after_cell)
    if explicit and not session.explicit:
        session.annotations, session.displays = Annotations(shell), True
    return session


def stop(shell: InteractiveShell) -> None:
    """Undo `start`."""
    session = _sessions.pop(id(shell), None)
    if session is None:
        return
    shell.events.unregister("post_run_cell", session.after_cell)
    simulation.listeners.remove(session.passed.append)
    magics.detach(shell)
    recorder.detach(shell)
    if session.annotations:
        session.annotations.remove()
    for close in list(session.closers):  # a closer may take itself off the list
        with guarded("close its panel"):
            close()
