"""Fixtures for every area."""

import sys

import pytest


@pytest.fixture
def gpu():
    """Two simulated GPUs for the length of the test."""
    import torch

    import gpukit

    with gpukit.simulate(gpus=2):
        yield torch.device("cuda:0")


@pytest.fixture
def shell():
    """A fresh IPython shell, which leaves nothing behind."""
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    hooks = sys.modules["__main__"], sys.excepthook, sys.displayhook
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.display_formatter.active_types = shell.display_formatter.format_types
    yield shell
    if session := sys.modules.get("gpukit.notebook.session"):
        session.stop(shell)
    shell.reset(new_session=False)
    shell.cleanup()
    InteractiveShell.clear_instance()
    sys.modules["__main__"], sys.excepthook, sys.displayhook = hooks
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)
