"""Run cells as Restart and Run All does, in an IPython shell that has no kernel, screen or keyboard."""

import asyncio
import sys
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

from gpukit.cli.check.documents import Cell, Document
from gpukit.cli.check.events import Events, is_success
from gpukit.notebook import session
from gpukit.report import Report

# Magics that only a kernel defines. All they do is talk to the front end.
_FRONT_END_MAGICS = ("autosave", "clear", "connect_info", "less", "man", "more")


class HeadlessShell(InteractiveShell):
    """`errors` gathers what a front end would show in red: `%%capture`, `%run` and widgets show errors and go on."""

    errors: list[BaseException]

    # The piped form runs commands in a session of their own, out of reach of a timeout.
    system = InteractiveShell.system_raw

    def showtraceback(self, exc_tuple: Any = None, *args: Any, **kwargs: Any) -> None:
        if exc_tuple or sys.exception():  # otherwise `%tb` is showing an old one again
            # This also sets sys.last_value, which `gpukit.explain()` reads.
            self.errors.append(InteractiveShell._get_exc_info(self, exc_tuple)[1])

    def init_user_ns(self) -> None:
        InteractiveShell.init_user_ns(self)
        self.user_ns.update(exit=sys.exit, quit=sys.exit)

    def enable_gui(self, gui: Any = None) -> None:
        """There is no window to serve."""

    def enable_matplotlib(self, gui: Any = None) -> tuple[None, str]:
        return None, "agg"


def headless_shell(scratch: Path) -> HeadlessShell:
    config = Config({"HistoryManager": {"enabled": False}, "InteractiveShell": {"display_page": True}})
    shell = HeadlessShell.instance(config=config, ipython_dir=str(scratch))
    shell.errors = []
    for name in _FRONT_END_MAGICS:
        shell.register_magic_function(lambda line: None, "line", name)
    return shell


def run(shell: HeadlessShell, document: Document, path: str, events: Events) -> bool:
    """Run cells up to the first error that no tag allows. Return whether there was none."""
    if document.script:
        shell.user_ns["__file__"] = path
    else:
        _share_one_event_loop(shell)
    for number, cell in enumerate(document.cells, 1):
        events.send("cell", number=number)
        error, reports = _run_cell(shell, cell, number)
        if cell.may_raise:
            continue
        events.reports(reports)
        if error is None:
            continue
        if is_success(error):
            if document.script or all(later.skipped for later in document.cells[number:]):
                return True
            events.send("error", text="it exited, so the cells after this one did not run")
        elif not any(report.severity == "error" for report in reports):
            events.failure(error)
        return False
    return True


def _share_one_event_loop(shell: HeadlessShell) -> None:
    """In a kernel every cell runs inside the event loop, so one cell may start a task and a later one await it."""
    loop = asyncio.new_event_loop()

    def complete(cell: Coroutine[Any, Any, Any]) -> Any:
        asyncio._set_running_loop(None)
        try:
            return loop.run_until_complete(cell)
        finally:
            asyncio._set_running_loop(loop)

    shell.loop_runner = complete
    asyncio.set_event_loop(loop)
    asyncio._set_running_loop(loop)


def _run_cell(shell: HeadlessShell, cell: Cell, number: int) -> tuple[BaseException | None, list[Report]]:
    session.start(shell, explicit=False).reports.clear()  # anew each time, since a cell may unload the extension
    shell.errors.clear()
    # A skipped cell still takes its number. The ids are numbers too: a file's own may be missing or repeated.
    source = f"# cell {number} is skipped" if cell.skipped else cell.source
    result = InteractiveShell.run_cell(shell, source, store_history=True, cell_id=str(number))
    error = result.error_before_exec or result.error_in_exec
    error = error or next((shown for shown in shell.errors if not is_success(shown)), None)
    shell.errors.clear()
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")  # as the inline backend does
    watching = session.current(shell)
    return error, list(dict.fromkeys(watching.reports)) if watching else []
