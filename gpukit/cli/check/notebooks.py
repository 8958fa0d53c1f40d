"""Read the code cells of a notebook, in any version of the format.

nbformat is not used: it refuses files whose cells would run, and it cannot say on which line of the file a cell is.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

from gpukit.cli.check.documents import (
    Cell,
    Document,
    Unreadable,
    decode,
    line_feeds,
    read_bytes,
    refuse_conflicts,
    tagged_cell,
)
from gpukit.cli.check.scripts import is_python

MAX_MEGABYTES = 50
NEWEST_FORMAT = 4

_CELL_TYPES = ("code", "markdown", "raw", "heading", "html", "plaintext", "text")
_SOURCE_KEYS = ("source", "input", "code")  # formats 4, 3 and 2, 1
# For notebooks that name a kernel but no language.
_KERNEL_LANGUAGES = {"ir": "R", "julia": "Julia", "bash": "Bash", "octave": "Octave", "xcpp": "C++", "deno": "Deno"}
_PUNCTUATION = re.compile(r"[\s,:]*")
_DECODER = json.JSONDecoder(strict=False)


def read_notebook(path: str) -> Document:
    data = read_bytes(path, "notebook", MAX_MEGABYTES)
    text = decode(data, json.detect_encoding(data))
    notebook = _parse(text)
    version = notebook.get("nbformat")
    if isinstance(version, int) and version > NEWEST_FORMAT:
        raise Unreadable(f"notebook format {version} is newer than this gpukit, which reads 1 to {NEWEST_FORMAT}")
    _refuse_other_languages(notebook)
    cells: list[Cell] = []
    lines = _LineCounter(text)
    for index, start in enumerate(_cell_starts(text), 1):
        cell = _DECODER.raw_decode(text, start)[0]
        if not isinstance(cell, dict) or "cell_type" not in cell:
            raise Unreadable(f"not a valid notebook: entry {index} of its cells, at line {lines.at(start)}, is no cell")
        if cell["cell_type"] not in _CELL_TYPES:  # passing over it might leave code unchecked
            kind = repr(cell["cell_type"])[:40]
            raise Unreadable(f"not a valid notebook: the cell at line {lines.at(start)} has the unknown type {kind}")
        if cell["cell_type"] == "code" and (code := _code_cell(cell, text, start, lines)):
            cells.append(code)
            if "<<<<<<<" in code.source and not code.skipped and not is_python(code.source):
                refuse_conflicts(code.source, f"cell [{len(cells)}] ")
    return Document(path, tuple(cells))


def _parse(text: str) -> dict[str, Any]:
    if not text.strip():
        raise Unreadable("the file is empty")
    try:
        notebook = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        refuse_conflicts(text)
        if text.lstrip()[:9].lower().startswith(("<!doctype", "<html")):
            raise Unreadable("a web page, not a notebook's JSON: download the raw file") from None
        reason = error.msg.removesuffix(" at").removesuffix(" starting")
        raise Unreadable(f"broken JSON at line {error.lineno}, column {error.colno}: {reason}") from None
    except RecursionError:
        raise Unreadable("its JSON is nested too deeply for a notebook") from None
    except ValueError as error:  # a number with thousands of digits
        raise Unreadable(f"broken JSON: {error}") from None
    if not isinstance(notebook, dict) or not isinstance(notebook.get("cells", notebook.get("worksheets")), list):
        raise Unreadable("valid JSON, but not a notebook: it has no list of cells")
    return notebook


def _refuse_other_languages(notebook: dict[str, Any]) -> None:
    metadata = notebook.get("metadata")
    kernel = re.split(r"[\W\d]", str(_lookup(metadata, "kernelspec", "name")))[0]
    language = (
        _lookup(metadata, "kernelspec", "language")
        or _lookup(metadata, "language_info", "name")
        or _lookup(metadata, "language")
        or _KERNEL_LANGUAGES.get(kernel, "python")
    )
    if "python" not in str(language).lower():
        raise Unreadable(f"not a Python notebook: its language is {str(language)[:40]}")


def _code_cell(cell: dict[str, Any], text: str, start: int, lines: "_LineCounter") -> Cell | None:
    key = next((key for key in _SOURCE_KEYS if key in cell), None)
    parts = [cell[key]] if key and isinstance(cell[key], str) else cell.get(key or "")
    if not isinstance(parts, list) or not all(isinstance(part, str) for part in parts):
        raise Unreadable(f"not a valid notebook: the code cell at line {lines.at(start)} has no source text")
    if key != "source" and parts and not parts[0].endswith(("\n", "\r")):  # old formats stored lines without their ends
        parts = [part + "\n" for part in parts]
    source = line_feeds("".join(parts))
    if not source.strip():
        return None
    value = dict(_members(text, start))[key]
    offsets = [offset for _, offset in _members(text, value)] if text[value] == "[" else [value]
    file_lines: list[int] = []
    for part, offset in zip(parts, offsets, strict=True):
        file_lines += [lines.at(offset)] * line_feeds(part).count("\n")
    file_lines.append(lines.at(offsets[-1]))
    tags = _lookup(cell, "metadata", "tags")
    cell_id = cell.get("id")
    return tagged_cell(
        source,
        tuple(file_lines),
        [tag for tag in tags if isinstance(tag, str)] if isinstance(tags, list) else (),
        cell_id if isinstance(cell_id, str) else None,
    )


def _lookup(value: Any, *keys: str) -> Any:
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _cell_starts(text: str) -> Iterator[int]:
    top = dict(_members(text, text.index("{")))
    sheets = [top] if "cells" in top else [dict(_members(text, at)) for _, at in _members(text, top["worksheets"])]
    for sheet in sheets:
        if "cells" not in sheet or text[sheet["cells"]] != "[":
            raise Unreadable("not a valid notebook: a worksheet has no list of cells")
        yield from (start for _, start in _members(text, sheet["cells"]))


def _members(text: str, start: int) -> Iterator[tuple[str | None, int]]:
    """The keys, and the offsets of the values, of the object or array at an offset in valid JSON."""
    if text[start] not in "{[":
        return
    at = _skip(text, start + 1)
    while text[at] not in "]}":
        key = None
        if text[start] == "{":
            key, at = _DECODER.raw_decode(text, at)
            at = _skip(text, at)
        yield key, at
        at = _skip(text, _DECODER.raw_decode(text, at)[1])


def _skip(text: str, at: int) -> int:
    match = _PUNCTUATION.match(text, at)
    return match.end() if match else at


class _LineCounter:
    """Line numbers for offsets that never decrease, in one pass over the text."""

    def __init__(self, text: str) -> None:
        self._text, self._offset, self._line = text, 0, 1

    def at(self, offset: int) -> int:
        self._line += self._text.count("\n", self._offset, offset)
        self._offset = offset
        return self._line
