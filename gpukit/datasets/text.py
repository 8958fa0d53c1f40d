"""English to train on."""

import codecs
import os
import re
from pathlib import Path

MOST_BYTES = 50 * 2**20
# UTF-32 comes first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def english(path: str | os.PathLike[str] | None = None, *, encoding: str | None = None) -> str:
    """The prose of Python's own reference manual, or the text of a file, with `\\n` line ends.

    Without `encoding`, a file is read by its byte-order mark, else as UTF-8, else as Windows-1252.
    """
    if path is None:
        return _manual()
    file = Path(path).expanduser()
    with file.open("rb") as stream:
        data = stream.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"{file} is larger than {MOST_BYTES // 2**20} MiB. Use a part of it.")
    if data.startswith((b"%PDF", b"PK\x03\x04", b"{\\rtf", b"\xd0\xcf\x11\xe0")):
        raise ValueError(f"{file} is a PDF, a word-processor file or an archive. Save it as plain text (.txt).")
    text = _decode(data, file, encoding)
    if "\0" in text:
        raise ValueError(f'{file} is not plain text. If it is UTF-16 without a mark, pass encoding="utf-16-le".')
    if not text.strip():
        raise ValueError(f"{file} holds no text.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _decode(data: bytes, file: Path, encoding: str | None) -> str:
    stated = encoding or next((name for mark, name in _MARKS if data.startswith(mark)), None)
    try:
        return data.decode(stated or "utf-8")
    except UnicodeDecodeError as error:
        # Western text has few bytes past ASCII. Many of them mean another alphabet, which would be misread silently.
        if not stated and len(re.findall(rb"[\x80-\xff]", data[:100_000])) < 0.2 * len(data[:100_000]):
            return data.decode("cp1252", errors="replace")
        raise ValueError(f"{file} is not {stated or 'UTF-8'} text ({error.reason}). Pass its encoding=...") from error


def _manual() -> str:
    from pydoc_data.topics import topics

    paragraphs = (" ".join(block.split()) for name in sorted(topics) for block in re.split(r"\n\s*\n", topics[name]))
    # Leaves out grammar rules, tables, headings and code; several topics repeat each other.
    prose = (text for text in paragraphs if len(text) > 80 and len(re.findall(r"[A-Za-z ]", text)) > 0.9 * len(text))
    return "\n".join(dict.fromkeys(prose)) + "\n"
