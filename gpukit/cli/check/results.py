"""The result for one file, put together from its child's events, with places as a person finds them in the file."""

import os
import signal
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from gpukit.cli.check.documents import Document
from gpukit.cli.check.process import Run
from gpukit.report import Place, Report

Status = Literal["clean", "mistake", "error", "timeout", "crashed", "unreadable"]

SHOWN_STDERR_LINES = 4
MAX_NOTES = 10


@dataclass(frozen=True)
class Result:
    """`cause` says why the file was not checked to its end, and `stopped` where; a line of 0 means a whole cell."""

    document: Document
    status: Status
    reports: tuple[Report, ...] = ()
    cause: str | None = None
    stopped: Place | None = None
    notes: tuple[str, ...] = ()

    def file_line(self, place: Place) -> int | None:
        """The line of `place.file`, as an editor counts it."""
        return place.line if place.cell is None else self.document.file_line(place.cell, place.line or 1)

    @property
    def full_cause(self) -> str | None:
        if not self.stopped:
            return self.cause
        return f"{self.stopped.label if self.stopped.line else f'cell [{self.stopped.cell}]'}: {self.cause}"

    def to_dict(self) -> dict[str, Any]:
        reports = [report.to_dict() for report in self.reports]
        for place in (place for report in reports for place in _places(report)):
            place["file_line"] = self.file_line(Place(None, place["cell"], place["file"], place["line"], ""))
        return {
            "path": self.document.path,
            "status": self.status,
            "reports": reports,
            "cause": self.full_cause,
            "notes": list(self.notes),
        }


def exit_code(results: Sequence[Result]) -> int:
    statuses = {result.status for result in results}
    return 1 if "mistake" in statuses else 0 if statuses == {"clean"} else 2


def collect(document: Document, run: Run) -> Result:
    def sent(name: str) -> list[dict[str, Any]]:
        return [event for event in run.events if event["event"] == name]

    reports = tuple(dict.fromkeys(_report(event["report"], document) for event in sent("report")))
    notes = tuple(dict.fromkeys(event["text"] for event in sent("note")))[:MAX_NOTES]
    result = Result(document, "clean", reports, notes=notes)
    running = Place(None, sent("cell")[-1]["number"], document.path, 0, "") if sent("cell") else None
    if errors := sent("error"):
        place = errors[0].get("place")
        cause = errors[0]["text"] + (_last_words(run.stderr) if errors[0].get("exited") else "")
        stopped = Place(**_relocate(place, document)) if place else running
        result = replace(result, status="error", cause=cause, stopped=stopped)
    elif not sent("done") and run.exceeded:
        doing = "still running" if sent("ready") else "PyTorch was still starting"
        result = replace(result, status="timeout", cause=f"{doing} after {run.exceeded:g} s", stopped=running)
    elif not sent("done"):
        cause = f"the process died ({_death(run.returncode)}){_last_words(run.stderr)}"
        result = replace(result, status="crashed", cause=cause, stopped=running)
    elif any(event.get("incomplete") for event in sent("note")):
        result = replace(result, status="error", cause="gpukit itself failed, and may have missed a mistake")
    return replace(result, status="mistake") if reports else result


def _death(returncode: int) -> str:
    if returncode >= 0:
        return f"exit code {returncode}"
    name = next((known.name for known in signal.Signals if known == -returncode), f"signal {-returncode}")
    return f"{name}, often for lack of memory" if name == "SIGKILL" else name


def _last_words(stderr: str) -> str:
    lines = [line.rstrip()[-200:] for line in stderr.splitlines() if line.strip()]
    return "".join(f"\n{line}" for line in lines[-SHOWN_STDERR_LINES:])


def _report(data: dict[str, Any], document: Document) -> Report:
    for place in _places(data):
        _relocate(place, document)
    folder = os.path.dirname(document.path)
    full, short = os.path.abspath(folder) + os.sep, os.path.join(folder, "")
    return Report.from_dict(data | {"notes": [note.replace(full, short) for note in data["notes"]]})


def _places(report: dict[str, Any]) -> Iterator[dict[str, Any]]:
    origins = (culprit["origin"] for culprit in report["culprits"])
    yield from filter(None, (report["site"], *origins, *(report["fix"]["edits"] if report["fix"] else ())))


def _relocate(place: dict[str, Any], document: Document) -> dict[str, Any]:
    """Name the file as the command line did, and give the cell its own id."""
    if place["cell"] is not None:
        cell = document.cell(place["cell"])
        place.update(file=document.path, cell_id=cell and cell.id)
    elif place["file"]:
        folder = os.path.dirname(document.path)
        file = os.path.join(os.path.abspath(folder), place["file"])
        for base, shown in (os.path.abspath(folder), folder), (os.getcwd(), ""):
            if file.startswith(base + os.sep):
                place["file"] = os.path.normpath(os.path.join(shown, os.path.relpath(file, base)))
                break
    return place
