"""`--simulate-gpu` inside nbval's kernels. This half runs in pytest, and `pytest_kernel` in each kernel.

Reports come back through a file, never as output: nbval compares outputs with those saved in the notebook.
"""

import json
import tempfile
from collections.abc import Generator
from pathlib import Path
from queue import Empty
from typing import Any

import pytest
from jupyter_client.kernelspec import KernelSpecManager, NoSuchKernel
from nbval.kernel import CURRENT_ENV_KERNEL_NAME
from nbval.plugin import IPyNbCell, IPyNbFile

from gpukit.pytest_plugin import add_report
from gpukit.report import Report

STARTUP_SECONDS = 300

# The kernel that was prepared, and what went wrong with that, if anything.
_PREPARED = pytest.StashKey[tuple[object, str | None]]()
_REPORTS = pytest.StashKey[list[Report]]()


class Notebooks:
    def __init__(self, config: pytest.Config) -> None:
        scratch = tempfile.TemporaryDirectory(prefix="gpukit-nbval-", ignore_cleanup_errors=True)
        config.add_cleanup(scratch.cleanup)
        self._log = Path(scratch.name, "reports.jsonl")
        # xdist's default would deal the cells of one notebook out to several kernels.
        if config.getoption("dist", None) in ("load", "worksteal"):
            config.option.dist = "loadscope"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if not isinstance(item, IPyNbCell):
            return (yield)
        notebook = item.parent
        if notebook.kernel is None:
            _replace_missing_kernel(notebook)
        yield
        if notebook.stash.get(_PREPARED, (None, None))[0] is not notebook.kernel:
            notebook.stash[_PREPARED] = notebook.kernel, self._prepare(notebook.kernel)
        if problem := notebook.stash[_PREPARED][1]:
            raise RuntimeError(f"--simulate-gpu: the simulated GPU did not start in the notebook's kernel: {problem}")
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, None, None]:
        if not isinstance(item, IPyNbCell):
            return (yield)
        self._log.write_bytes(b"")
        try:
            yield
        finally:
            lines = [] if item.options["check_exception"] else self._log.read_bytes().splitlines()
            reports = item.stash[_REPORTS] = list(dict.fromkeys(Report.from_dict(json.loads(line)) for line in lines))
        if reports:
            item.raise_cell_error("gpukit found a device mistake that raises no error")
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        outcome = yield
        if outcome.failed and outcome.when == "call":
            for report in item.stash.get(_REPORTS, []):
                add_report(outcome, str(report))
        return outcome

    def _prepare(self, kernel: Any) -> str | None:
        """Turn the simulated GPU on, with no output and no new name. Return the reason if that fails."""
        code = f"__import__('gpukit.pytest_kernel').pytest_kernel.watch(get_ipython(), {str(self._log)!r})"
        try:
            reply = kernel.kc.execute(code, silent=True, store_history=False, reply=True, timeout=STARTUP_SECONDS)
        except (TimeoutError, Empty):
            return f"no answer in {STARTUP_SECONDS} s"
        content = reply["content"]
        if content["status"] == "ok":
            return None
        advice = " Install gpukit there, or pass --nbval-current-env." * (content.get("ename") == "ModuleNotFoundError")
        return f"{content.get('ename')}: {content.get('evalue')}.{advice}"


def _replace_missing_kernel(notebook: IPyNbFile) -> None:
    """A notebook names the kernel of its author's machine. The file itself is left as it is."""
    wanted = notebook.nb.metadata.get("kernelspec", {})
    if "name" in wanted and "python" in wanted.get("language", "python").lower():
        try:
            KernelSpecManager().get_kernel_spec(wanted["name"])
        except NoSuchKernel:
            wanted["name"] = CURRENT_ENV_KERNEL_NAME
