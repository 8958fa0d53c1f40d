"""What the Devices panel costs a kernel.

    python -m tests.benchmarks.bench_panel

An IPython shell holds 1,000 variables (600 tensors, 100 batches of two tensors, 20 small modules, and 280 numbers,
strings and lists) and transformers' GPT-2 (124M parameters, left uninitialised), half of it all on the simulated GPU.
"Ten times" is 10,000 such variables and a GPT-2 of 120 narrower layers. The far end of the comm is a stand-in that
serialises each message as JSON.

- Closed: the same cell runs with gpukit loaded, with and without Lab connected, in turn. Variables looked at and
  messages sent are counted.
- Open: a refresh is all that the panel adds to a cell, until every variable has been looked at again. It is done in
  turns, and a cell that the user runs waits for one turn at most.

Times are CPU time, the median of 15 runs. The exit status is 1 if a goal is missed.
"""

import json
import statistics
import sys
import time
from types import SimpleNamespace
from unittest import mock

import torch
from ipykernel.comm import CommManager
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config
from transformers import GPT2Config, GPT2LMHeadModel

import gpukit
from gpukit.notebook import session
from gpukit.notebook.lab import inventory, link

RUNS = 15
REFRESH_GOAL_MS = 50
TURN_GOAL_MS = 100
CELL = "t0 = t0 + 1"


class Page:
    def __init__(self):
        self.messages = 0
        self.pending = 0

    def on_msg(self, callback):
        self.callback = callback

    def send(self, data):
        json.dumps(data)
        self.messages += 1
        self.pending = data.get("pending", self.pending)

    def close(self):
        pass

    def ask(self, kind, **content):
        self.callback({"content": {"data": {"type": kind, "viewer": "page", **content}}})


def namespace(scale):
    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config(n_layer=12 * scale, n_embd=768 if scale == 1 else 96))
    variables = {"model": model.to_empty(device="cuda")}
    makers = {
        "t": (600, lambda device: torch.zeros(8, 8, device=device)),
        "batch": (100, lambda device: {"x": torch.zeros(8, device=device), "y": torch.zeros(8, device=device)}),
        "layer": (20, lambda device: torch.nn.Linear(4, 4, device=device)),
        "number": (100, lambda _: 0.5),
        "text": (100, lambda _: "text"),
        "losses": (80, lambda _: [0.5] * 100),
    }
    for name, (count, make) in makers.items():
        variables |= {f"{name}{index}": make(("cuda", "cpu")[index % 2]) for index in range(count * scale)}
    return variables


def milliseconds(action, *arguments, **named):
    start = time.process_time()
    action(*arguments, **named)
    return 1000 * (time.process_time() - start)


def turns(page, first, *arguments, **named):
    """The time of each turn, from the first until nothing is pending."""
    times = [milliseconds(first, *arguments, **named)]
    while page.pending:
        times.append(milliseconds(page.ask, "more"))
    return times


def measure(shell, scale):
    shell.user_ns.update(namespace(scale))
    shell.kernel = SimpleNamespace(comm_manager=CommManager())
    link.connect(link.PROTOCOL, True)
    page = Page()
    shell.kernel.comm_manager.targets[link.TARGET](page, {"content": {"data": {}}})
    page.ask("watch", on=False)
    listeners = session.current(shell).listeners
    (listener,) = listeners

    page.messages = 0
    alone, connected = [], []
    with mock.patch.object(inventory, "row_of", wraps=inventory.row_of) as looks:
        for _ in range(RUNS):
            listeners.clear()
            alone.append(milliseconds(shell.run_cell, CELL, cell_id="cell"))
            listeners.append(listener)
            connected.append(milliseconds(shell.run_cell, CELL, cell_id="cell"))
    work = looks.call_count + page.messages
    alone, connected = statistics.median(alone), statistics.median(connected)
    print(f"  closed: {looks.call_count} variables looked at, {page.messages} messages")
    print(f"  closed: a cell takes {connected:.2f} ms, {connected / alone:.2f}x its time with no Lab")

    openings, refreshes, levels = [], [], []
    for _ in range(RUNS):
        page.ask("watch", on=False)
        shell.run_cell(CELL, cell_id="cell")
        openings.append(turns(page, page.ask, "watch", on=True))
        refreshes.append(turns(page, listener, mock.Mock(error_before_exec=None, info=mock.Mock(raw_cell=CELL)), []))
        levels.append(milliseconds(page.ask, "children", path=["model", ".transformer", ".h"], limit=100))
    refresh = statistics.median(map(sum, refreshes))
    longest = max(statistics.median(map(max, runs)) for runs in (openings, refreshes))
    print(f"  opening the panel: {statistics.median(map(sum, openings)):.1f} ms")
    print(f"  refresh: {refresh:.1f} ms; the longest turn {longest:.1f} ms")
    print(f"  opening the model's tree: {statistics.median(levels):.1f} ms")
    session.stop(shell)
    shell.reset(new_session=False)
    return work, refresh, longest


def main():
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    with gpukit.simulate():
        print("1,000 variables and GPT-2")
        work, refresh, _ = measure(shell, 1)
        print("Ten times that")
        more_work, _, longest = measure(shell, 10)
    goals = {
        "no work while closed": work == more_work == 0,
        f"a refresh within {REFRESH_GOAL_MS} ms": refresh <= REFRESH_GOAL_MS,
        f"turns within {TURN_GOAL_MS} ms at ten times": longest <= TURN_GOAL_MS,
    }
    for goal, met in goals.items():
        print(f"{'met' if met else 'MISSED'}: {goal}")
    return int(not all(goals.values()))


if __name__ == "__main__":
    sys.exit(main())
