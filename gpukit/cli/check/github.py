"""Results as GitHub Actions workflow commands, which put a message on a line of a pull request."""

import os
import secrets
from collections.abc import Iterator
from pathlib import Path

from gpukit.cli.check.results import Result
from gpukit.cli.check.text import report_text
from gpukit.report import Place, printable

_MESSAGE_ESCAPES = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_IN_MESSAGE = str.maketrans(_MESSAGE_ESCAPES)
_IN_PROPERTY = str.maketrans(_MESSAGE_ESCAPES | {":": "%3A", ",": "%2C"})


def annotations(result: Result) -> Iterator[str]:
    for report in result.reports:
        yield _command(report.severity, result, report.site, f"gpukit: {report.kind}", report_text(result, report))
    if cause := result.full_cause:
        yield _command("error", result, result.stopped, "gpukit: could not be checked", cause)


def inert(block: str) -> str:
    """GitHub obeys any line of output that looks like a command, so text that quotes users' files is fenced off."""
    if "::" not in block and "##[" not in block:
        return block
    token = secrets.token_hex(16)
    return f"::stop-commands::{token}\n{block}\n::{token}::"


def _command(level: str, result: Result, place: Place | None, title: str, message: str) -> str:
    properties = {
        "file": _in_repository(place.file if place and place.file else result.document.path),
        "line": result.file_line(place) if place and place.file else None,
        "title": title,
    }
    listed = ",".join(
        f"{name}={printable(str(value).translate(_IN_PROPERTY))}" for name, value in properties.items() if value
    )
    text = "\n".join(printable(line) for line in message.split("\n"))
    return f"::{level} {listed}::{text.translate(_IN_MESSAGE)}"


def _in_repository(file: str) -> str:
    """GitHub wants paths from the repository's root, whatever the step's working folder."""
    path, root = Path(os.path.abspath(file)), Path(os.path.abspath(os.environ.get("GITHUB_WORKSPACE", "")))
    return (path.relative_to(root) if path.is_relative_to(root) else Path(file)).as_posix()
