"""The `%%transfers` cell magic. Attaching it does not import torch."""

import ast
from functools import partial
from typing import Any

from IPython.core.error import UsageError

from gpukit.source import record

_NAME = "transfers"
_HELP = """Run the cell, then show its copies between host and device and its waits, by line.

`%%transfers --forbid` makes the first of them an error instead.
"""


def attach(shell: Any) -> None:
    magic = partial(_transfers, shell)
    magic.__doc__ = _HELP
    shell.magics_manager.magics["cell"][_NAME] = magic


def detach(shell: Any) -> None:
    magics = shell.magics_manager.magics["cell"]
    if getattr(magics.get(_NAME), "func", None) is _transfers:
        del magics[_NAME]


def _transfers(shell: Any, line: str, cell: str) -> object:
    from IPython.display import display

    from gpukit.movement import transfers

    __tracebackhide__ = True
    options = line.partition("#")[0].split()
    if options not in ([], ["--forbid"]):
        raise UsageError(f"%%transfers takes only --forbid, not {line.strip()!r}")
    statements, last = _compile(shell, cell)
    # A nested `run_cell` would swallow the cell's error, and count IPython's own printing as the user's.
    with transfers(forbid=bool(options)) as table:
        exec(statements, shell.user_global_ns, shell.user_ns)
        value = eval(last, shell.user_global_ns, shell.user_ns) if last else None
    display(table)
    return value


def _compile(shell: Any, cell: str) -> tuple[Any, Any]:
    """The cell's statements and its final expression, with the line numbers that they have as typed."""
    cells = record.current()
    typed = cells.last if cells.last and cell.strip() in cells.last.text else None
    above = typed.text[: typed.text.rindex(cell.strip())].count("\n") if typed else 1
    python = "\n" * above + shell.transform_cell(cell)
    filename = shell.compile.cache(python, (typed and typed.cell) or 0, raw_code=python)
    if typed:
        cells.alias(python, typed)
    tree = shell.transform_ast(shell.compile.ast_parse(python, filename))
    last = None
    if tree.body and isinstance(tree.body[-1], ast.Expr) and not python.rstrip().endswith(";"):
        last = shell.compile(ast.Expression(tree.body.pop().value), filename, "eval")
    return shell.compile(tree, filename, "exec"), last
