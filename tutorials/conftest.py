"""Runs the lessons under nbval: `pytest tutorials`.

Outputs are compared strictly on the Python and torch that stored them, and laxly elsewhere and on a real GPU;
`--nbval` or `--nbval-lax` overrides that. In both modes a cell that is meant to fail has to fail, and its report has
to have the stored text.
"""

import json
import platform
from importlib.metadata import version
from pathlib import Path

import pytest

from gpukit.report import MIME_TYPE

HERE = Path(__file__).parent
# Results of training, whose last digits depend on the processor. The lessons assert their bounds.
MEASURED = {r"(loss|accuracy|real words|mean distance) \d+\.\d+": r"\1 N"}


def has_real_gpu():
    import torch

    return torch.cuda.is_available()


def pytest_configure(config):
    options = config.option
    if not hasattr(options, "nbval"):
        raise pytest.UsageError('Testing the lessons needs nbval: pip install ".[dev]"')
    if not (options.nbval or options.nbval_lax):
        stored = json.loads(next(HERE.glob("02-*.ipynb")).read_text(encoding="utf-8"))["metadata"]
        same = (stored["language_info"]["version"], stored["gpukit"]["torch"]) == (
            platform.python_version(),
            version("torch"),
        )
        options.nbval = same and not has_real_gpu()
        options.nbval_lax = not options.nbval
    options.nbval_current_env = not options.nbval_kernel_name


def pytest_report_header(config):
    return f"lessons: nbval, {'lax' if config.option.nbval_lax else 'strict'}"


def pytest_collectstart(collector):
    if hasattr(collector, "sanitize_patterns"):
        collector.sanitize_patterns.update(MEASURED)
        # The record holds cell ids, which nbval does not send. Its text and HTML are compared.
        collector.skip_compare += (MIME_TYPE,)


def reports(outputs):
    shown = [output["data"] for output in outputs if MIME_TYPE in output.get("data", {})]
    if any(data[MIME_TYPE]["kind"] == "out-of-memory" for data in shown) and has_real_gpu():
        return [data[MIME_TYPE]["kind"] for data in shown]  # a real card's libraries take memory too
    return [data["text/plain"] for data in shown]


@pytest.hookimpl(trylast=True)
def pytest_runtest_call(item):
    if getattr(item, "test_outputs", None) is not None:
        if item.options["check_exception"] and not any(out["output_type"] == "error" for out in item.test_outputs):
            item.raise_cell_error("This cell is meant to fail, and did not.")
        if (got := reports(item.test_outputs)) != (stored := reports(item.cell.outputs)):
            item.raise_cell_error(
                "The report has changed. Stored:\n{}\n\nNow:\n{}".format(*map("\n".join, (stored, got)))
            )
