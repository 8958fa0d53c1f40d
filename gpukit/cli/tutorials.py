"""`gpukit tutorials`."""

import argparse
import sys
from pathlib import Path

from gpukit.cli.handout import DEFAULT_FOLDER, Handout, hand_out
from gpukit.report import printable

HELP = "Copy the tutorials to a folder. Files that are already there are kept."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=DEFAULT_FOLDER, help="default: %(default)s")
    parser.add_argument("--solutions", action="store_true", help="also write solved copies, in FOLDER/solutions")


def run(args: argparse.Namespace) -> int:
    return 0 if copy(args) else 2


def copy(args: argparse.Namespace) -> Handout | None:
    """Hand the tutorials out, and say what happened."""
    try:
        handout = hand_out(args.folder.expanduser(), solutions=args.solutions)
    except OSError as error:
        print(printable(f"gpukit: could not copy the tutorials to {args.folder}: {error}"), file=sys.stderr)
        return None
    print(printable(handout.summary), flush=True)
    return handout
