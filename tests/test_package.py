"""The promises that hold for the package as a whole."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import gpukit

PACKAGE = Path(gpukit.__file__).parent
BASE = {"placement", "report", "source"}
MAY_IMPORT = {
    "report": set(),
    "source": {"report", "placement"},
    "placement": {"report"},
    "diagnosis": BASE,
    "movement": BASE,
    "simulator": set(),
    "datasets": set(),
}


def test_importing_and_loading_the_extension_do_not_import_torch():
    code = """
import sys, gpukit, gpukit.cli
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("%load_ext gpukit").raise_error()
shell.run_cell("numbers = [1]; import gpukit; gpukit.where(); gpukit.is_simulated()").raise_error()
shell.run_cell("1 / 0")
sys.exit("torch" in sys.modules)
"""
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.parametrize("name", gpukit.__all__)
def test_every_public_name_exists_and_is_documented(name):
    assert getattr(gpukit, name).__doc__
    assert name in (PACKAGE.parent / "docs" / "api.md").read_text()


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_point_one_way(part):
    files = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    assert files
    for file in files:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                names = [f"{node.module}.{alias.name}" for alias in node.names]
            else:
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            used = {name.split(".")[1] for name in names if name.startswith("gpukit.")}
            assert used <= MAY_IMPORT[part] | {part}, file
