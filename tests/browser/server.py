"""A Jupyter server on loopback, with folders of its own and three kernels."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import gpukit

PATIENCE = float(os.environ.get("GPUKIT_TEST_PATIENCE", "120"))  # seconds: only a failing test waits this long

_BUILT = Path(gpukit.__file__).parent / "labextension"
_WITHOUT_GPUKIT = "import sys; sys.modules['gpukit'] = None; import ipykernel.kernelapp as k; k.launch_new_instance()"
_KERNELS = {
    "python3": ("Python 3", "python", ["-m", "ipykernel_launcher"]),
    "bare": ("Python without gpukit", "python", ["-c", _WITHOUT_GPUKIT]),
    "echo": ("Echo", "echo", [str(Path(__file__).with_name("echo_kernel.py"))]),
}
_QUIET = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension:plugin": {"autosave": False},
    "@jupyterlab/codemirror-extension:plugin": {"defaultConfig": {"cursorBlinkRate": 0}},
}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@dataclass(frozen=True)
class Server:
    url: str
    token: str
    root: Path
    settings: Path

    def api(self, method, path):
        request = urllib.request.Request(
            f"{self.url}api/{path}", method=method, headers={"Authorization": f"token {self.token}"}
        )
        with _DIRECT.open(request, timeout=PATIENCE) as response:
            return json.loads(response.read() or "null")

    def set(self, plugin, **values):
        """Write a plugin's user settings, for pages opened from now on."""
        package, name = plugin.split(":")
        path = self.settings / package / f"{name}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))

    def reset(self):
        """Stop every kernel, and put the settings back."""
        for session in self.api("GET", "sessions"):
            self.api("DELETE", f"sessions/{session['id']}")
        shutil.rmtree(self.settings, ignore_errors=True)
        for plugin, values in _QUIET.items():
            self.set(plugin, **values)


@contextmanager
def serve(home: Path, environment=None):
    """JupyterLab, which also serves Notebook 7. Its root folder is `home / "root"`."""
    root, data, runtime = home / "root", home / "data", home / "runtime"
    root.mkdir(exist_ok=True)
    for name, (title, language, arguments) in _KERNELS.items():
        (data / "kernels" / name).mkdir(parents=True)
        argv = [sys.executable, *arguments, "-f", "{connection_file}"]
        spec = {"argv": argv, "display_name": title, "language": language}
        (data / "kernels" / name / "kernel.json").write_text(json.dumps(spec))
    if _BUILT.is_dir():  # the latest `npm run build`, rather than the copy that pip made
        shutil.copytree(_BUILT, data / "labextensions" / "jupyterlab-gpukit")
    token = secrets.token_hex(16)
    variables = {
        "JUPYTER_PATH": data,
        "JUPYTER_DATA_DIR": data,
        "JUPYTER_RUNTIME_DIR": runtime,
        "JUPYTER_CONFIG_DIR": home / "config",
        "JUPYTERLAB_SETTINGS_DIR": home / "settings",
        "JUPYTERLAB_WORKSPACES_DIR": home / "workspaces",
        "IPYTHONDIR": home / "ipython",
        "JUPYTER_TOKEN": token,
        "OMP_NUM_THREADS": 1,
        "CUDA_VISIBLE_DEVICES": "",
        **(environment or {}),
    }
    options = [
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
        "--port=0",
        f"--ServerApp.root_dir={root}",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
        "--LabApp.expose_app_in_browser=True",
        "--JupyterNotebookApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]
    log = home / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            env=os.environ | {name: str(value) for name, value in variables.items()},
            cwd=home,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        server = Server(_address(process, runtime, log), token, root, home / "settings")
        server.reset()
        yield server
    finally:
        process.terminate()
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()


def _address(process, runtime, log):
    deadline = time.monotonic() + PATIENCE
    while process.poll() is None and time.monotonic() < deadline:
        try:
            port = json.loads(next(runtime.glob("jpserver-*.json")).read_text())["port"]
            _DIRECT.open(f"http://127.0.0.1:{port}/api", timeout=PATIENCE).close()
            return f"http://127.0.0.1:{port}/"
        except (StopIteration, ValueError, OSError):
            time.sleep(0.1)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")
