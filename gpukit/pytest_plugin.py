"""The pytest plugin: `--simulate-gpu` and the `simulated_gpu` fixture.

pytest imports this module in every run, so it imports nothing heavy and adds no hook to a test until it is asked to.
"""

from collections.abc import Generator, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

import gpukit

if TYPE_CHECKING:
    import torch

_SECTION = "gpukit"
_SIMULATING = pytest.StashKey[bool]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("gpukit").addoption(
        "--simulate-gpu",
        action="store_true",
        help="run tests and nbval's notebooks on a simulated GPU, and explain device mistakes",
    )


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    # Before any conftest.py: modules ask `torch.cuda.is_available()` as they are imported.
    if getattr(early_config.known_args_namespace, "simulate_gpu", False):
        _simulate_throughout(early_config)


def pytest_configure(config: pytest.Config) -> None:
    if not config.getoption("simulate_gpu"):
        return
    _simulate_throughout(config)  # a plugin that a conftest.py names misses the hook above
    if config.getoption("nbval", False) or config.getoption("nbval_lax", False):
        from gpukit.pytest_nbval import Notebooks

        config.pluginmanager.register(Notebooks(config), "gpukit-nbval")


@pytest.fixture
def simulated_gpu(request: pytest.FixtureRequest) -> Iterator["torch.device"]:
    """A simulated GPU for the length of the test, as the device `cuda:0`. A failure carries gpukit's report."""
    import torch

    _explain_failures(request.config)
    request.node.stash[_SIMULATING] = True
    with ExitStack() as stack:
        if not gpukit.is_simulated():  # keep the number of GPUs and the memory that are already set
            stack.enter_context(gpukit.simulate())
        yield torch.device("cuda", 0)


def _simulate_throughout(config: pytest.Config) -> None:
    if _SIMULATING in config.stash:
        return
    stack = ExitStack()
    try:
        stack.enter_context(gpukit.simulate())
    except Exception as error:
        raise pytest.UsageError(f"--simulate-gpu: the simulated GPU did not start: {error}") from error
    config.add_cleanup(stack.close)
    config.stash[_SIMULATING] = True
    _explain_failures(config)


def _explain_failures(config: pytest.Config) -> None:
    if not config.pluginmanager.has_plugin("gpukit-reports"):
        config.pluginmanager.register(_Reports(), "gpukit-reports")


class _Reports:
    """Explains failures while the simulated GPU is still on: once it is off, its tensors are CPU tensors."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        outcome = yield
        if _SIMULATING in item.stash or _SIMULATING in item.config.stash:
            _explain(outcome, call)
        return outcome

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, pytest.CollectReport, pytest.CollectReport]:
        outcome = yield
        _explain(outcome, getattr(outcome, "call", None))
        return outcome


def _explain(outcome: pytest.TestReport | pytest.CollectReport, call: pytest.CallInfo[Any] | None) -> None:
    if not outcome.failed or call is None or call.excinfo is None:
        return
    from gpukit.notebook.guard import guarded

    with guarded("explain this failure"):
        if report := gpukit.explain(call.excinfo.value):
            add_report(outcome, str(report))


def add_report(outcome: pytest.TestReport | pytest.CollectReport, text: str) -> None:
    """Make a report the last part of a failure's own text, which is what xdist and JUnit files carry."""
    if add_section := getattr(outcome.longrepr, "addsection", None):
        add_section(_SECTION, text)
    else:
        outcome.longrepr = f"{outcome.longrepr}\n{f' {_SECTION} ':-^79}\n{text}"
