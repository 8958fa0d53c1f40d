"""How a child tells `gpukit check` what happens: one line of JSON each, at once, so that a crash loses nothing.

ready     the simulated GPU is on, and the file's time starts
cell      `number` starts to run
report    a device mistake, as `report`
error     any other failure, as `text`, with the `place` of the user's line if one is known
note      `text` that limits what the result means; if `incomplete`, a mistake may have been missed
done      nothing more will be checked
"""

import json
import os
import sys
import threading
import traceback
from collections.abc import Iterable
from dataclasses import asdict

from gpukit import diagnosis
from gpukit.guard import guarded
from gpukit.placement.authorship import is_users_file
from gpukit.report import Place, Report
from gpukit.source import record
from gpukit.source.frames import running_node, unit_of

LOOKING = "look for silent mistakes"
MAX_ERROR_CHARACTERS = 2000
MAX_ERROR_LINES = 12


class Events:
    def __init__(self, path: str) -> None:
        self._path = path
        self._process = os.getpid()
        self._lock = threading.Lock()

    def send(self, event: str, **fields: object) -> None:
        # A forked copy of the code under test stays silent. The file is opened anew, since that code may close any.
        if os.getpid() == self._process:
            with self._lock, open(self._path, "ab") as log:
                log.write(json.dumps({"event": event, **fields}).encode() + b"\n")

    def reports(self, reports: Iterable[Report]) -> None:
        for report in reports:
            self.send("report", report=report.to_dict())

    def failure(self, error: BaseException) -> None:
        """Send the report for an error, or else the error itself."""
        report = place = None
        # A script may catch the mistake, print it and exit.
        cause = error.__context__ if isinstance(error, SystemExit) else error
        with guarded("explain this error"):
            report = diagnosis.explain(cause) if cause and "torch" in sys.modules else None
        if report:
            self.reports([report])
            return
        with guarded("find this error's line"):
            place = _place(error)
        text = _shortened(_text(error))
        self.send("error", text=text, place=place and asdict(place), exited=isinstance(error, SystemExit))


def is_success(error: BaseException) -> bool:
    """Whether this is `sys.exit()` or `sys.exit(0)`."""
    return isinstance(error, SystemExit) and error.code in (None, 0)


def _text(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"it exited with code {error.code}" if isinstance(error.code, int) else f"it exited: {error.code}"
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg}"
    if isinstance(error, EOFError) and "reading a line" in str(error):
        return "EOFError: it asks for input, and there is nobody to answer"
    return "".join(traceback.format_exception_only(error)).strip()


def _shortened(text: str) -> str:
    kept = "\n".join(text[:MAX_ERROR_CHARACTERS].split("\n")[:MAX_ERROR_LINES])
    return text if kept == text else f"{kept} ..."


def _place(error: BaseException) -> Place | None:
    """The innermost line of the user's code."""
    if isinstance(error, SyntaxError) and os.path.isfile(error.filename or "") and error.lineno:
        return Place(None, None, error.filename, error.lineno, (error.text or "").rstrip("\n"))
    entries = []
    entry = error.__traceback__
    while entry:
        entries.append(entry)
        entry = entry.tb_next
    cells = record.current()
    for entry in reversed(entries):
        code = entry.tb_frame.f_code
        if is_users_file(code.co_filename) and (unit := unit_of(code, cells)):
            if unit.file:
                return Place(**unit.fields(entry.tb_lineno))
            if node := running_node(unit, code, entry.tb_lasti):
                return unit.place(node)
    return None
