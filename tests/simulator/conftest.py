import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import gpukit
import gpukit.simulator

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def no_simulation_is_left(request, monkeypatch):
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)  # importing Lightning sets it
    if torch.cuda.is_available() and "on_cuda_build" not in request.fixturenames:
        pytest.skip("with real CUDA nothing is simulated")
    yield
    left = gpukit.is_simulated()
    gpukit.simulator.stop()
    assert not left
    assert not torch.overrides._get_current_function_mode_stack()


def _run(command, **environment):
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": paths, "OMP_NUM_THREADS": "1", **environment}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stdout


@pytest.fixture
def python():
    """Run a fresh Python with these arguments; returns what it printed."""
    return lambda *arguments: _run([sys.executable, *map(str, arguments)])


@pytest.fixture
def on_cuda_build(python):
    """Like `python`, but PyTorch's own CUDA answers: on a real GPU, or else on nullcuda."""
    if torch.cuda.is_available():
        return python
    headers = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include", "cuda_runtime_api.h")
    if not ((torch.version.cuda or "").startswith("13.") and shutil.which("gcc") and headers.is_file()):
        why = "nullcuda needs a CUDA 13 build of torch, gcc and the CUDA 13 headers"
        (pytest.fail if os.environ.get("GPUKIT_REQUIRE_NULLCUDA") else pytest.skip)(why)
    return lambda *arguments: _run([ROOT / "tests" / "nullcuda" / "run.sh", sys.prefix, *map(str, arguments)])


@pytest.fixture
def same_draws(monkeypatch):
    """Let a seed give the CPU's numbers on the simulated GPU too, so that random results can be compared."""
    monkeypatch.setattr("gpukit.simulator.machine._OTHER_STREAM", 0)
