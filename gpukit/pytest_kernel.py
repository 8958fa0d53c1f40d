"""The half of `pytest --nbval --simulate-gpu` that runs in a kernel, whose environment may lack pytest."""

import json

from IPython.core.interactiveshell import ExecutionResult, InteractiveShell

import gpukit
from gpukit.notebook import recorder, session
from gpukit.notebook.guard import guarded
from gpukit.report import Report


def watch(shell: InteractiveShell, log: str) -> None:
    """Simulate a GPU, and append each cell's reports to a file. Unlike the extension, this adds no output."""

    def write(result: ExecutionResult, reports: list[Report]) -> None:
        with open(log, "a", encoding="ascii") as file:
            file.writelines(json.dumps(report.to_dict()) + "\n" for report in reports)

    def after_cell(result: ExecutionResult | None) -> None:
        if loaded := session.current(shell):  # by the notebook itself; its hook runs next, and warns only once
            if write not in loaded.listeners:
                loaded.listeners.append(write)
        elif result is not None:
            with guarded("explain this cell"):
                recorder.attach(shell)
                write(result, session.diagnose(shell, result))

    gpukit.simulate()
    recorder.attach(shell)
    shell.events.register("post_run_cell", after_cell)
