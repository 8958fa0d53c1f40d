"""`gpukit check`: run other people's notebooks and scripts under the simulated GPU.

This process only reads files and prints results. The code under test, and PyTorch, run in one child per file.
"""

import argparse
import math
import os

HELP = (
    "Find device mistakes in notebooks and scripts, on a simulated GPU. "
    "This runs their code with your permissions: check only files that you trust."
)
_EXIT_CODES = (
    "Exit code 0: all clean. 1: a device mistake, warnings included. "
    "2: no mistake found, but something could not be checked."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXIT_CODES
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="a notebook, a Python script, or a folder to search for both")
    add("-j", "--jobs", type=_jobs, default=1, metavar="N", help="files to run at once (default: 1)")
    add("--timeout", type=_seconds, default=600.0, metavar="SECONDS", help="time limit for each file (default: 600)")
    add("--gpus", type=_count, default=1, metavar="N", help="GPUs to simulate; 0 for no simulator (default: 1)")
    add("--memory", metavar="SIZE", help="memory of each simulated GPU, such as 2GiB (default: no limit)")
    add("--json", action="store_true", help="print a JSON list with each file's path, status and reports")
    add(
        "--github",
        action=argparse.BooleanOptionalAction,
        default=os.environ.get("GITHUB_ACTIONS") == "true",
        help="also print GitHub annotations (default: only on GitHub Actions)",
    )


def run(args: argparse.Namespace) -> int:
    from gpukit.cli.check import command

    return command.run(args)


def _count(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least {least}, not {text!r}")
    return int(text)


def _jobs(text: str) -> int:
    return _count(text, least=1)


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {text!r}")
    return seconds
