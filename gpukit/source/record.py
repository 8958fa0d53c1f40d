"""The record of the cells that ran in this process."""

import linecache
import sys
from typing import Any

from gpukit.source.units import Unit


class Record:
    """Cells in the order of their latest runs, and the way back to them from compiled code."""

    def __init__(self) -> None:
        self._latest: dict[tuple[str, str], Unit] = {}
        self._compiled: dict[str, Unit] = {}
        self.last: Unit | None = None
        # Keys of the warnings already given, so that each is given once.
        self.warned: set[object] = set()

    def add(self, raw: str, compiled: str, cell_id: str | None = None, count: int | None = None) -> Unit:
        """Note that a cell starts to run. Without a count, it follows the last one."""
        if count is None:
            count = (self.last.cell or 0) + 1 if self.last else 1
        unit = Unit(raw.replace("\r\n", "\n"), cell_id=cell_id, cell=count)
        keys = [("text", raw)] + ([("id", cell_id)] if cell_id else [])
        for key in keys:
            if earlier := self._latest.pop(key, None):
                earlier.successor = unit
        self._latest[keys[-1]] = self.last = unit
        self.alias(compiled, unit)
        return unit

    def alias(self, compiled: str, unit: Unit) -> None:
        """Note that this Python text stands for (a part of) a cell."""
        self._compiled[_key(compiled)] = unit

    def find(self, compiled: str) -> Unit | None:
        """The cell that IPython turned into this Python text."""
        return self._compiled.get(_key(compiled))

    def cells(self) -> list[Unit]:
        return list(self._latest.values())


def _key(text: str) -> str:
    return "\n".join(text.splitlines()).strip()


_kept: Record | None = None


def keep(record: Record | None) -> None:
    """Make this the process's record, or forget it."""
    global _kept
    _kept = record


def running() -> Unit | None:
    """The cell that began last, if the extension keeps a record."""
    return _kept.last if _kept else None


def current() -> Record:
    """The record that the extension keeps, or else what IPython remembers."""
    if _kept is not None:
        return _kept
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return Record() if shell is None else recover(shell, running=True)


def recover(shell: Any, *, running: bool) -> Record:
    """Rebuild a record from a shell's history, or from its compiled cells where it keeps no history.

    With `running` false, a cell without history that is running now is left for the caller to add.
    """
    record = Record()
    history = shell.history_manager
    inputs = list(zip(history.input_hist_raw, history.input_hist_parsed, strict=False))[1:] if history else []
    for count, (raw, compiled) in enumerate(inputs, 1):
        record.add(raw, compiled, count=count)
    if not inputs:
        names = list(getattr(shell.compile, "_filename_map", ()))
        for name in names if running else names[:-1]:
            text = "".join(linecache.getlines(name))
            record.add(text, text)
    return record
