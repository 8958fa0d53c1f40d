"""`gpukit check`: run other people's notebooks and scripts under the simulated GPU.

This process only reads files and prints results. The code under test, and PyTorch, run in one child per file.
"""

import argparse
import math
import os

from gpukit.simulator.settings import MAX_GPUS, parse_bytes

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
    add("--gpus", type=_gpus, default=1, metavar="N", help="GPUs to simulate; 0 for no simulator (default: 1)")
    add("--memory", type=_size, metavar="SIZE", help="limit the memory of each simulated GPU, such as 2GiB")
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


def _jobs(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def _gpus(text: str) -> int:
    if not text.isdecimal() or int(text) > MAX_GPUS:
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 to {MAX_GPUS}, not {text!r}")
    return int(text)


def _size(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {text!r}")
    return seconds
