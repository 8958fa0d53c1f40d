"""Screenshots of every state of the extension, to study and for the docs.

python -m tests.browser.screenshots FOLDER
"""

import sys
import tempfile
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

from gpukit.report import MIME_TYPE, Edit
from tests.browser.chromium import find_chromium
from tests.browser.driver import Lab
from tests.browser.samples import COPIED, button, code, edit, item, open_panel, problems, report, saved
from tests.browser.server import PATIENCE, serve

SET_UP = """\
import copy
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import gpukit

gpukit.simulate(memory="16MiB")
loader = DataLoader(TensorDataset(torch.rand(640, 784), torch.randint(10, (640,))), batch_size=64)
images, labels = next(iter(loader))"""
MODEL = """\
net = nn.Sequential(nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 10))
gpu_net = copy.deepcopy(net).to("cuda")
optimizer = torch.optim.SGD(gpu_net.parameters(), lr=0.1)

def loss(images, labels):
    return F.cross_entropy(net(images), labels)"""
TRAIN = 'images, labels = images.to("cuda"), labels.to("cuda")\nloss(images, labels).backward()'
MIXED = """\
encoder = nn.Sequential(nn.Embedding(5000, 256), nn.ReLU()).to("cuda")
encoder.append(nn.Linear(256, 2))"""


def shoot(lab, path, part=None):
    lab.page.mouse.move(0, 0)
    lab.page.wait_for_timeout(700)
    (part or lab.page).screenshot(path=path)


def in_every_theme(lab, folder, name, part=None):
    for theme in ("dark", "contrast", "light"):
        lab.theme(theme)
        shoot(lab, folder / f"{name}-{theme}.png", part)


def at_work(lab, folder):
    lab.start()
    panel = open_panel(lab)
    shoot(lab, folder / "launcher.png")
    lab.command("application:toggle-left-area")
    lab.notebook(SET_UP, MIXED, MODEL, TRAIN, COPIED, "import time\ntime.sleep(6)", name="mnist.ipynb")
    expect(panel).to_contain_text("No tensors")
    shoot(lab, folder / "state-empty.png", panel)
    lab.run_all()
    expect(problems(lab)).to_have_count(1)
    lab.cell(2).evaluate("cell => cell.scrollIntoView()")
    in_every_theme(lab, folder, "panel")
    shoot(lab, folder / "report.png", lab.cell(3).locator(".gpukit-Report"))
    button(lab.cell(3), "Apply fix").click()
    lab.run(4)
    item(lab, "encoder").click()
    item(lab, "optimizer").click()
    lab.js("panel.content.scrollToItem(4, 'end')")
    in_every_theme(lab, folder, "applied")
    lab.page.emulate_media(forced_colors="active")
    shoot(lab, folder / "forced-colours.png")
    lab.page.emulate_media(forced_colors="none")
    lab.js("jupyterapp.shell._hsplitPanel.setRelativeSizes([0, 0.6, 0.4])")
    lab.run(5, wait=False)
    item(lab, "gpu_net").click()
    expect(panel).to_contain_text("busy")
    lab.show(1)
    shoot(lab, folder / "wide-and-busy.png")
    lab.js("jupyterapp.shell._hsplitPanel.setRelativeSizes([0, 0.8, 0.2])")
    panel.get_by_role("searchbox").fill("nothing")
    shoot(lab, folder / "state-no-match.png", panel)
    path = lab.js("(await panel.context.save(), panel.context.path)")
    lab.visit(f"notebooks/{path}")
    lab.wait_for_kernel()
    open_panel(lab)
    lab.show(3)
    shoot(lab, folder / "notebook-7.png")


def in_trouble(lab, folder):
    old, new = "net = Net()", "net = Net().to(device)"
    outputs = [
        saved(report(edit("gone", 1, old, new), Edit(None, None, "/project/model.py", 12, old, old, new))),
        nbformat.v4.new_output("display_data", {MIME_TYPE: {"version": 2}, "text/plain": str(report())}),
        nbformat.v4.new_output("display_data", {MIME_TYPE: {}}),
    ]
    lab.start()
    lab.notebook(code("net(images)", "failing", outputs), kernel="bare")
    panel = open_panel(lab)
    button(lab.cell(0), "cell [1] line 1").first.click()
    expect(panel).to_contain_text("Install gpukit")
    in_every_theme(lab, folder, "trouble")
    for kernel, line in (("echo", "not Python"), ("python3", "No tensors")):
        lab.js("void await panel.sessionContext.changeKernel({name: arg})", kernel)
        expect(panel).to_contain_text(line)
        shoot(lab, folder / f"state-{kernel}.png", panel)
    lab.execute("%load_ext gpukit\n%unload_ext gpukit")
    shoot(lab, folder / "state-unloaded.png", panel)
    lab.execute("import gpukit.notebook.lab.link as link\nlink.connect = lambda *_: 1 / 0")
    expect(panel).to_contain_text("could not start")
    shoot(lab, folder / "state-failed.png", panel)


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    expect.set_options(timeout=PATIENCE * 1000)
    with tempfile.TemporaryDirectory() as home, serve(Path(home)) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_chromium(playwright))
        for scene in (at_work, in_trouble):
            page = browser.new_page(viewport={"width": 1180, "height": 880})
            page.set_default_timeout(PATIENCE * 1000)
            page.on("dialog", lambda dialog: dialog.accept())
            scene(Lab(page, server), folder)
            page.close()
            server.reset()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
