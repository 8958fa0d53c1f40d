"""The steps of one `gpukit check`: find the files, run them, print the results, choose the exit code."""

import argparse
import io
import json
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager

from gpukit.cli.check import github, process, text
from gpukit.cli.check.documents import Document, Unreadable
from gpukit.cli.check.finding import Found, find
from gpukit.cli.check.notebooks import read_notebook
from gpukit.cli.check.results import Result, collect, exit_code
from gpukit.cli.check.scripts import read_script


def run(args: argparse.Namespace) -> int:
    try:
        return _run(args)
    except BrokenPipeError:  # `| head` has seen enough; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 2


def _run(args: argparse.Namespace) -> int:
    if args.memory is not None and not args.gpus:
        print("gpukit check: error: --memory needs a simulated GPU, and --gpus 0 turns it off", file=sys.stderr)
        return 2
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # a console's code page may lack the letters of a name
            stream.reconfigure(errors="backslashreplace")
    files = find(args.paths)
    settings = process.Settings(args.gpus, args.memory, args.timeout, min(args.jobs, len(files)))
    results = []
    with _stopping() as stop, ThreadPoolExecutor(settings.jobs) as pool:
        try:
            for result in map(_awaited, [pool.submit(_check, found, settings, stop) for found in files]):
                results.append(result)
                if not args.json:
                    _show(text.describe(result), on_github=args.github)
                if args.github:  # GitHub reads both streams, and JSON must stand alone
                    for line in github.annotations(result):
                        print(line, file=sys.stderr if args.json else sys.stdout, flush=True)
        finally:
            stop.set()
    if args.json:
        print(json.dumps([result.to_dict() for result in results], indent=2), flush=True)
    elif len(results) > 1:
        _show(text.summary(results), on_github=args.github)
    return exit_code(results)


def read(path: str) -> Document:
    """Read a notebook or a script, or raise `Unreadable`."""
    return read_notebook(path) if path.lower().endswith(".ipynb") else read_script(path)


def _check(found: Found, settings: process.Settings, stop: threading.Event) -> Result:
    if problem := "interrupted" if stop.is_set() else found.problem:
        return Result(Document(found.path), "unreadable", cause=problem)
    try:
        document = read(found.path)
    except Unreadable as error:
        return Result(Document(found.path), "unreadable", cause=str(error))
    if not document.cells and not document.script:
        return Result(document, "clean", notes=("There is no code to run.",))
    try:
        return collect(document, process.run(document, settings, stop))
    except OSError as error:
        return Result(document, "error", cause=f"could not start a process for it: {error}")


def _awaited(future: Future[Result]) -> Result:
    """On Windows, Ctrl-C does not end a wait on a lock: Python notices it only between waits."""
    while not future.done():
        wait([future], timeout=0.1)
    return future.result()


def _show(block: str, *, on_github: bool) -> None:
    print(github.inert(block) if on_github else block, flush=True)


@contextmanager
def _stopping() -> Iterator[threading.Event]:
    """Children lead their own process groups, so a cancelled job or a closed terminal must end them as Ctrl-C does."""
    names = ("SIGTERM", "SIGHUP", "SIGBREAK") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    fatal = [number for number in numbers if signal.getsignal(number) is signal.SIG_DFL]
    for number in fatal:
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    try:
        yield threading.Event()
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
