"""Install gpukit as users do, and see that the Lab extension comes with it.

    python tests/packaging/check_install.py [wheel] [git]

Each way gets a new environment outside the checkout, and no Node.js on PATH. "wheel" builds the last commit's source
distribution and a wheel from that; "git" is `pip install git+file://...`. It needs the package indexes, and takes some
minutes. GPUKIT_TORCH chooses the version of torch, as it does for the scripts.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
NAME = "jupyterlab-gpukit"
NODE = {"node", "nodejs", "npm", "npx", "yarn", "corepack"}


def path_without_node(folder):
    """PATH, with each folder that holds Node.js replaced by links to its other programs."""
    kept = []
    for index, entry in enumerate(map(Path, os.get_exec_path())):
        programs = list(entry.iterdir()) if entry.is_dir() else []
        if any(program.stem in NODE for program in programs):
            entry = folder / f"path-{index}"
            entry.mkdir()
            for program in programs:
                if program.stem not in NODE:
                    (entry / program.name).symlink_to(program)
        kept.append(str(entry))
    return kept


class Environment:
    def __init__(self, folder, python=sys.executable):
        self.folder = folder
        subprocess.run([python, "-m", "venv", folder / "venv"], check=True)
        programs = folder / "venv" / ("Scripts" if os.name == "nt" else "bin")
        path = os.pathsep.join([str(programs), *path_without_node(folder)])
        assert shutil.which("node", path=path) is None
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "JUPYTER"))}
        own = {f"JUPYTER_{kind}_DIR": str(folder / kind.lower()) for kind in ("DATA", "CONFIG", "RUNTIME")}
        self.variables = inherited | own | {"PATH": path, "JUPYTER_TOKEN": secrets.token_hex(16)}

    def start(self, program, *arguments, **options):
        command = [shutil.which(program, path=self.variables["PATH"]), *map(str, arguments)]
        return subprocess.Popen(command, cwd=self.folder, env=self.variables, stderr=subprocess.STDOUT, **options)

    def run(self, *command):
        print("  $", *command, flush=True)
        with self.start(*command, stdout=subprocess.PIPE, text=True) as process:
            output = process.stdout.read()
        assert process.returncode == 0, output
        return output


def from_wheel(environment):
    environment.run("git", "clone", "--quiet", CHECKOUT, "source")
    environment.run("pip", "install", "build")
    environment.run("python", "-m", "build", "--outdir", "dist", "source")
    (wheel,) = (environment.folder / "dist").glob("*.whl")
    shutil.rmtree(environment.folder / "source")
    return [f"{wheel}[tutorials]"]


def from_git(environment):
    return [f"git+{CHECKOUT.as_uri()}", "jupyterlab"]


def check_lab(environment):
    """`gpukit lab` serves a page that names the extension, the extension's code, and the lesson that it opens."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = [("Authorization", f"token {environment.variables['JUPYTER_TOKEN']}")]
    log = environment.folder / "lab.log"
    with log.open("w") as output:
        lab = environment.start("gpukit", "lab", "--no-browser", "--ip=127.0.0.1", "--port=0", stdout=output)
    try:
        deadline = time.monotonic() + 180
        while True:
            assert lab.poll() is None and time.monotonic() < deadline, log.read_text()
            try:
                port = json.loads(next(environment.folder.glob("runtime/jpserver-*.json")).read_text())["port"]
                page = opener.open(f"http://127.0.0.1:{port}/")
                break
            except (StopIteration, ValueError, OSError):
                time.sleep(0.2)
        config = json.loads(re.search(r'id="jupyter-config-data"[^>]*>(.*?)</script>', page.read().decode(), re.S)[1])
        (extension,) = (each for each in config["federated_extensions"] if each["name"] == NAME)
        lesson = page.url.split("?")[0].rpartition("/")[2]
        assert lesson.endswith(".ipynb"), page.url
        for address in (
            f"lab/extensions/{NAME}/{extension['load']}",
            f"lab/api/settings/{NAME}:plugin",
            f"api/contents/{lesson}",
        ):
            assert opener.open(f"http://127.0.0.1:{port}/{address}").read()
        print(f"  gpukit lab serves {NAME} and {lesson}")
    finally:
        lab.terminate()
        lab.wait(60)


def main(ways):
    for way in ways:
        print(f"{way}:")
        with tempfile.TemporaryDirectory() as folder:
            environment = Environment(Path(folder))
            version = os.environ.get("GPUKIT_TORCH")
            environment.run("pip", "install", f"torch=={version}" if version else "torch")
            environment.run("pip", "install", *WAYS[way](environment))
            version = environment.run("gpukit", "--version").split()[-1]
            listed = re.sub(r"\x1b\[\d+m", "", environment.run("jupyter", "labextension", "list"))
            line = re.search(rf"{NAME} v{re.escape(version)} enabled OK.*", listed)
            assert line, listed
            print(f"  {line[0]}")
            check_lab(environment)


WAYS = {"wheel": from_wheel, "git": from_git}

if __name__ == "__main__":
    if not set(sys.argv[1:]) <= set(WAYS):
        sys.exit(__doc__)
    main(sys.argv[1:] or WAYS)
