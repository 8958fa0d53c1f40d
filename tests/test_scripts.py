"""scripts/environment.sh on machines that lack the pinned torch, with a stand-in for Python and pip."""

import os
import subprocess
from pathlib import Path

import pytest

PYTHON = """#!/bin/sh
echo "$*" >> "$LOG"
case "$*" in
  *"torch=="*) exit "$PINNED";;
  *"torch>="*) exit "$ANY";;
  *"import sys, torch"*) exit "$OWN";;
esac
"""


@pytest.mark.skipif(os.name != "posix", reason="needs bash")
@pytest.mark.parametrize(
    ("version", "failing", "status", "last"),
    [
        ("$default_torch", "", 0, "torch=="),
        ("$default_torch", "PINNED", 0, "torch>=2.6"),  # macOS 13
        ("$default_torch", "PINNED ANY", 0, "--system-site-packages"),  # an Intel Mac, in a conda environment
        ("$default_torch", "PINNED ANY OWN", 1, "import sys, torch"),
        ("2.11.0", "PINNED", 1, "torch==2.11.0"),  # one that was asked for never gives way
    ],
)
def test_where_torch_comes_from(tmp_path, version, failing, status, last):
    python, log = tmp_path / "python", tmp_path / "log"
    python.write_text(PYTHON)
    python.chmod(0o755)
    variables = {name: str(int(name in failing.split())) for name in ("PINNED", "ANY", "OWN")}
    done = subprocess.run(
        ["bash", "-c", f"source scripts/environment.sh; python=$PYTHON; install_torch {version} venv"],
        cwd=Path(__file__).parents[1],
        env=os.environ | variables | {"PYTHON": str(python), "LOG": str(log)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == status
    assert last in log.read_text().splitlines()[-1]
    assert ("conda-forge" in done.stderr) == ("OWN" in failing)
