"""Run docs/teaching.md's JupyterHub configuration on loopback, with two learners in a browser.

    python -m tests.packaging.check_hub ENVIRONMENT FOLDER

ENVIRONMENT is the one that the recipe makes. Run this as root on a machine that you can spare: it adds the recipe's
two accounts, and removes them at its end. Screenshots and the hub's log are left in FOLDER.
"""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from playwright.sync_api import expect, sync_playwright

from tests.browser.chromium import find_chromium
from tests.browser.driver import Lab
from tests.packaging.check_install import CHECKOUT

RECIPE = re.search(r"(?s)# jupyterhub_config.py.*?(?=```)", (CHECKOUT / "docs" / "teaching.md").read_text("utf-8"))[0]
FOR_THE_DRIVER = 'c.Spawner.args = ["--LabApp.expose_app_in_browser=True", "--LabApp.news_url=None"]\n'
USERS = ("student1", "student2")


def log_in(browser, user, password, folder):
    page = browser.new_context(viewport={"width": 1280, "height": 900}).new_page()
    page.set_default_timeout(120_000)
    page.goto("http://127.0.0.1:8000/")
    page.fill("#username_input", user)
    page.fill("#password_input", password)
    page.click("#login_submit")
    page.wait_for_function("window.jupyterapp?.shell.currentWidget?.context?.path.endsWith('02-mnist.ipynb')")
    lab = Lab(page, SimpleNamespace(root=folder))
    lab.wait_for_kernel()
    return lab


def check(labs, folder):
    for user, lab in labs.items():
        lab.run(1)
        lab.set_source(3, f"{user}_batch = torch.ones(3)\n{user}_batch + torch.ones(3, device=device)")
        lab.run(3)
        lab.js("panel.context.save()")
        lab.command("gpukit:show-panel")
    for user, other in (USERS, USERS[::-1]):
        lab, copy = labs[user], Path(f"~{user}/gpukit-tutorials/02-mnist.ipynb").expanduser()
        expect(lab.show(3).get_by_role("button", name="Apply fix")).to_be_enabled()
        expect(lab.page.locator("#gpukit-panel")).to_contain_text(f"{user}_batch is on cpu")
        expect(lab.page.locator("body")).not_to_contain_text(other)
        assert (copy.owner(), f"{user}_batch" in copy.read_text(), other in copy.read_text()) == (user, True, False)
        lab.page.screenshot(path=folder / f"{user}.png")
        print(f"  {user} has their own panel, report and {copy.name}")


def main(environment, folder):
    folder.mkdir()
    (folder / "jupyterhub_config.py").write_text(RECIPE + FOR_THE_DRIVER)
    password, log = secrets.token_hex(12), folder / "hub.log"
    expect.set_options(timeout=120_000)
    with contextlib.ExitStack() as stack:
        for user in USERS:
            subprocess.run(["useradd", "--create-home", user], check=True)
            stack.callback(subprocess.run, ["userdel", "--force", "--remove", user], capture_output=True)
            subprocess.run(["chpasswd"], input=f"{user}:{password}", text=True, check=True)
        variables = os.environ | {"PATH": f"{environment / 'bin'}{os.pathsep}{os.environ['PATH']}"}
        output = stack.enter_context(log.open("w"))
        hub = subprocess.Popen(["jupyterhub"], cwd=folder, env=variables, stdout=output, stderr=subprocess.STDOUT)
        stack.callback(hub.wait, 60)
        stack.callback(hub.terminate)
        while "is now running" not in log.read_text():
            assert hub.poll() is None, log.read_text()
            time.sleep(0.2)
        playwright = stack.enter_context(sync_playwright())
        browser = playwright.chromium.launch(executable_path=find_chromium(playwright))
        check({user: log_in(browser, user, password, folder) for user in USERS}, folder)


if __name__ == "__main__":
    main(*(Path(each).resolve() for each in sys.argv[1:])) if len(sys.argv) == 3 else sys.exit(__doc__)
