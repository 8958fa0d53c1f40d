"""The reports that still hold. A problem goes away once it is fixed."""

import functools
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from IPython.core.interactiveshell import ExecutionResult

from gpukit import diagnosis
from gpukit.notebook.lab.rows import LIMITS
from gpukit.notebook.lab.stamps import stamps_of
from gpukit.notebook.session import Session
from gpukit.placement.record import entry_of
from gpukit.placement.walker import walk
from gpukit.report import Counterpart, Culprit, Report
from gpukit.source import record

MOST_PROBLEMS = 30

_numbers = itertools.count(1)


@dataclass(frozen=True)
class Problem:
    """A report, and the run that drew it. `stored` says that it is also among that cell's outputs.

    `traceable` names the culprits and the counterpart that are variables, so that it can be seen when they move.
    """

    number: int
    report: Report
    cell_id: str | None
    source: str
    count: int | None
    stored: bool
    stamps: dict[str, int]
    traceable: frozenset[str]

    def to_dict(self) -> dict[str, Any]:
        return {
            "id": self.number,
            "report": self.report.to_dict(),
            "cellId": self.cell_id,
            "count": self.count,
            "stored": self.stored,
            "stamps": self.stamps,
        }


def after_cell(
    problems: list[Problem], result: ExecutionResult, reports: list[Report], session: Session, *, thorough: bool
) -> list[Problem]:
    """The problems once a cell has run and drawn `reports`, oldest first.

    Unless `thorough`, objects are looked at only for the problems that the cell mentions.
    """
    if result.error_before_exec or not (problems or reports):
        return problems
    namespace = session.shell.user_ns
    cell_id, source = getattr(result.info, "cell_id", None), getattr(result.info, "raw_cell", None) or ""
    mentioned = set(re.findall(r"\w+", source))
    renewed = {_subject(report) for report in reports if report.severity == "warning"}

    def made(report: Report, stored: bool) -> Problem:
        number, count = next(_numbers), result.execution_count
        return Problem(number, report, cell_id, source, count, stored, stamps_of(report), _traceable(report, namespace))

    @functools.cache
    def warnings_now() -> dict[tuple[str, ...], Report]:
        return {_subject(report): report for report in diagnosis.silent_mistakes(namespace, everything=True)}

    def carried_over(problem: Problem) -> Problem | None:
        report = problem.report
        ran_again = problem.cell_id == cell_id if cell_id else problem.source == source
        touched = thorough or ran_again or any(_variable(side.name) in mentioned for side in _sides(report))
        if report.severity == "error":
            fixed = ran_again or _is_rewritten(report) or (touched and _has_moved(problem, namespace))
            return None if fixed else problem
        if _subject(report) in renewed or (touched and _subject(report) not in warnings_now()):
            return None
        # A warning is given once, so running its cell again has cleared it from the outputs.
        return made(warnings_now()[_subject(report)], False) if ran_again else problem

    new = [made(report, session.stores_reports(result)) for report in reports]
    return [*filter(None, map(carried_over, problems)), *new][-MOST_PROBLEMS:]


def _sides(report: Report) -> list[Culprit | Counterpart]:
    return [*report.culprits, *filter(None, [report.counterpart])]


def _subject(report: Report) -> tuple[str, ...]:
    return report.kind, *(culprit.name for culprit in report.culprits[:1])


def _is_rewritten(report: Report) -> bool:
    """Whether cells have run since with the failing line gone, or with the whole fix in them."""
    texts = {unit.cell_id: unit.text for unit in record.current().cells() if unit.cell_id}
    site, edits = report.site, report.fix.edits if report.fix else ()
    if site and site.cell_id in texts and site.source.strip() not in texts[site.cell_id]:
        return True
    return bool(edits) and all(
        edit.cell_id in texts
        and edit.new in texts[edit.cell_id]
        and edit.old not in texts[edit.cell_id].replace(edit.new, "")
        for edit in edits
    )


def _traceable(report: Report, namespace: Mapping[str, Any]) -> frozenset[str]:
    """A local or a temporary is not, even if it shares its name with a variable on another device."""
    sides = _sides(report) if report.severity == "error" else []
    return frozenset(side.name for side in sides if side.device in _devices(side.name, namespace))


def _has_moved(problem: Problem, namespace: Mapping[str, Any]) -> bool:
    """Whether the culprits have left their device, or the counterpart has joined them."""
    culprits = [culprit for culprit in problem.report.culprits if culprit.name in problem.traceable]
    if culprits and all(culprit.device not in _devices(culprit.name, namespace) for culprit in culprits):
        return True
    other = problem.report.counterpart
    if other is None or other.name not in problem.traceable:
        return False
    return _devices(other.name, namespace) == {culprit.device for culprit in problem.report.culprits}


def _variable(path: str) -> str:
    return re.split(r"\W", path, maxsplit=1)[0]


def _devices(path: str, namespace: Mapping[str, Any]) -> set[str]:
    """The devices at and below a path such as `net.head` or `batch["ids"]`."""
    path, name = path.replace("'", '"'), _variable(path)
    found = walk({name: namespace.get(name)}, LIMITS).found
    entries = [entry_of(each) for each in found if path in itertools.accumulate(each.steps)]
    return {str(entry.device) for entry in [entry for entry in entries if not entry.is_cpu_scalar] or entries}
