"""The comm between a kernel and every Lab page that shows it.

A kernel has one comm. A page that connects opens a new one, which replaces the old; the greeting on it makes the
other pages adopt it and say again whether their panel is open, so a page that has gone is forgotten.
labextension/src/kernel/protocol.ts lists the messages.
"""

from collections.abc import Callable
from typing import Any

from IPython.core.getipython import get_ipython
from IPython.core.interactiveshell import ExecutionResult

from gpukit.guard import guarded
from gpukit.notebook import session as sessions
from gpukit.notebook.lab import badges, hardware, problems
from gpukit.notebook.lab.inventory import Inventory
from gpukit.placement.naming import variables
from gpukit.report import Report

PROTOCOL = 1
TARGET = "gpukit"

Message = dict[str, Any]


class Link:
    """`viewers` are the pages whose panel is open. Without one, no variable is looked at."""

    def __init__(self, session: sessions.Session) -> None:
        self.session = session
        self.viewers: set[str] = set()
        self.inventory: Inventory | None = None
        self.problems: list[problems.Problem] = []
        self._inner_reports: list[Report] = []
        self._comm: Any = None
        self._told: object = None
        self._remove_badges = badges.attach(session)
        session.listeners.append(self.after_cell)
        session.closers.append(self.close)

    def open(self, new: Any, message: Message) -> None:
        if self._comm is not None:
            self._comm.close()
        self._comm = new
        self.viewers.clear()
        new.on_msg(self._receive)
        self._send("hello", opener=message["content"]["data"].get("viewer"))
        self._receive(message)

    def close(self) -> None:
        manager = _comm_manager(self.session.shell)
        if manager.targets.get(TARGET) == self.open:
            manager.unregister_target(TARGET, self.open)
        self._remove_badges()
        self._send("bye")
        if self._comm is not None:
            self._comm.close()
        self._comm = None

    def after_cell(self, result: ExecutionResult, reports: list[Report]) -> None:
        info: Any = result.info
        if not (info.cell_id or info.store_history):
            # Code that a magic such as %%capture runs: it counts as part of the cell around it, which ends next.
            self._inner_reports += reports
            return
        reports, self._inner_reports = [*self._inner_reports, *reports], []
        with guarded("update its list of problems"):
            self.problems = problems.after_cell(
                self.problems, result, reports, self.session, thorough=bool(self.viewers)
            )
        with guarded("update its panel"):
            self._refresh(info.raw_cell or "")
        self._tell_state()
        self.session.fault = None

    def _receive(self, message: Message) -> None:
        request = message["content"]["data"]
        with self.session.unobtrusive(), guarded("answer its panel"):
            if handler := _HANDLERS.get(request.get("type")):
                handler(self, request)
        if self.session.fault:
            self._tell_state()

    def _watch(self, request: Message) -> None:
        """A page says whether its panel is open, and is told all that it needs."""
        self._tell_state(always=True)
        if not request["on"]:
            self.viewers.discard(request["viewer"])
            return
        self.viewers.add(request["viewer"])
        self.inventory = self.inventory or Inventory()
        self.inventory.begin(self._variables(), None)
        self._advance(whole=True)

    def _children(self, request: Message) -> None:
        rows: list[Message] = []
        more = 0
        with guarded("open this part in its panel"):
            rows, more = (self.inventory or Inventory()).children(
                self.session.shell.user_ns, request["path"], request["limit"]
            )
        self._send("children", viewer=request["viewer"], path=request["path"], rows=rows, more=more)

    def _simulate(self, request: Message) -> None:
        try:
            refusal = hardware.switch_simulator(request["on"])
        except Exception as error:
            refusal = f"The simulated GPU could not be switched ({type(error).__name__}: {error})."
        self._tell_state()
        self._send("switched", viewer=request["viewer"], on=request["on"], refusal=refusal)
        self.inventory = Inventory()  # the last cell's moves may name a device that has gone
        self._refresh(None)

    def _refresh(self, source: str | None) -> None:
        if not self.viewers:
            self.inventory = None  # kept until now, so that a panel opened again still shows the last cell's moves
        elif self.inventory is not None:
            self.inventory.begin(self._variables(), source)
            self._advance(whole=source is None, fresh=True)

    def _advance(self, *, whole: bool = False, fresh: bool = False) -> None:
        if self.inventory is None or not self.viewers:
            return
        update = self.inventory.advance(self.session.shell.user_ns)
        if whole:
            update["rows"] = list(self.inventory.rows.values())
        if whole or fresh:
            with guarded("read the GPUs' memory"):
                update["memory"] = hardware.memory()
        self._send("inventory", whole=whole, fresh=whole or fresh, **update)

    def _tell_state(self, *, always: bool = False) -> None:
        status = hardware.status() | {"fault": self.session.fault}
        state = status, [problem.number for problem in self.problems]
        if always or state != self._told:
            self._told = state
            self._send("state", status=status, problems=[problem.to_dict() for problem in self.problems])

    def _variables(self) -> dict[str, Any]:
        return variables(self.session.shell.user_ns, self.session.shell.user_ns_hidden)

    def _send(self, kind: str, **content: object) -> None:
        if self._comm is not None:
            self._comm.send({"gpukit": PROTOCOL, "type": kind, **content})


_HANDLERS: dict[str, Callable[[Link, Message], None]] = {
    "watch": Link._watch,
    "more": lambda link, _: link._advance(),
    "children": Link._children,
    "simulate": Link._simulate,
}


def _comm_manager(shell: Any) -> Any:
    """The kernel's own: before ipykernel 6.18, the `comm` package's is not connected to it."""
    return shell.kernel.comm_manager


def connect(protocol: int, load: bool) -> str:
    """Get ready for a page's comm. Every version of the extension calls this, so its arguments and answers stay.

    The answer is "ready", "off" (gpukit is not loaded, and `load` is false) or "mismatch".
    """
    shell = get_ipython()
    if protocol != PROTOCOL:
        return "mismatch"
    if shell is None:
        raise RuntimeError("this kernel is not based on IPython")
    if not load and sessions.current(shell) is None:
        return "off"
    session = sessions.start(shell, explicit=False)
    owners = (getattr(listener, "__self__", None) for listener in session.listeners)
    link = next((owner for owner in owners if isinstance(owner, Link)), None) or Link(session)
    _comm_manager(shell).register_target(TARGET, link.open)
    return "ready"
