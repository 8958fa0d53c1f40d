"""`panel`: an ipywidgets view of the notebook's objects by device, and of the latest reports."""

from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython

from gpukit.notebook import session as sessions
from gpukit.notebook.html import elements as el
from gpukit.notebook.html import report_html
from gpukit.notebook.html.objects import tree_html
from gpukit.placement.looking import class_attribute
from gpukit.placement.naming import variables
from gpukit.placement.record import in_order
from gpukit.placement.tree import Tree, tree_of
from gpukit.placement.walker import Limits

SHOWN_REPORTS = 3
SHOWN_PER_GROUP = 40
# Tighter than `where`, since this runs after every cell.
_LIMITS = Limits(width=2_000, objects=10_000, items=200_000)


class Panel(ipywidgets.VBox):  # type: ignore[misc]
    """The widget. `close()` stops its updates."""

    def __init__(self, session: sessions.Session) -> None:
        self._session = session
        self._trees: list[Tree] = []
        self.filter = ipywidgets.Text(placeholder="name, type or device", description="Filter")
        self.objects = ipywidgets.HTML()
        self.reports = ipywidgets.HTML()
        self.tabs = ipywidgets.Tab([ipywidgets.VBox([self.filter, self.objects]), self.reports])
        super().__init__([self.tabs])
        self.add_class("gpukit-widget")
        self.filter.observe(lambda _: self._draw_objects(), "value")
        session.listeners.append(self.refresh)
        session.closers.append(self.close)
        self.refresh()

    def refresh(self, *_: object) -> None:
        """Look again now. This happens by itself after each cell."""
        shell = self._session.shell
        named = variables(shell.user_ns, shell.user_ns_hidden)
        trees = (
            tree_of(name, value, _LIMITS)
            for name, value in named.items()
            if class_attribute(type(value), "__next__") is None
        )
        self._trees = [tree for tree in trees if tree.root.devices]
        self._draw_objects()
        latest = list(reversed(self._session.reports))[:SHOWN_REPORTS]
        drawn = (el.element("div", report_html(report), "margin-bottom:10px") for report in latest)
        self.reports.value = "".join(drawn) or el.frame(el.quiet("No device mistakes so far."), "empty")
        for index, title in enumerate(("Devices", f"Latest reports ({len(latest)})")):
            self.tabs.set_title(index, title)  # ipywidgets 7 has no `titles`

    def close(self) -> None:
        if self.refresh in self._session.listeners:
            self._session.listeners.remove(self.refresh)
            self._session.closers.remove(self.close)
            _close_all(self.tabs)
            self.layout.close()
        super().close()

    def __repr__(self) -> str:
        # The default holds every child's HTML, which is large and differs between runs.
        return "gpukit.panel(): a live view, shown when the notebook runs"

    def _draw_objects(self) -> None:
        wanted = self.filter.value.strip().casefold()
        trees = [tree for tree in self._trees if wanted in _searched(tree)]
        groups = {el.flag("on several devices"): [tree for tree in trees if len(tree.root.devices) > 1]}
        for device in in_order({tree.root.devices[0] for tree in trees}):
            groups[el.badge(device)] = [tree for tree in trees if tree.root.devices == (device,)]
        body = "".join(_group(heading, members) for heading, members in groups.items() if members)
        nothing = "Nothing matches the filter." if self._trees else "No tensors or modules yet."
        self.objects.value = el.frame(body or el.quiet(nothing), "objects")


def panel() -> Panel:
    """Show the notebook's objects by device and the latest reports, updated after each cell.

    A notebook has one panel: calling this again shows the same one.
    """
    shell = get_ipython()
    if shell is None:
        raise RuntimeError("gpukit.panel() needs a notebook. In a script, use print(gpukit.where()).")
    session = sessions.start(shell, explicit=False)
    owners = (getattr(listener, "__self__", None) for listener in session.listeners)
    return next((owner for owner in owners if isinstance(owner, Panel)), None) or Panel(session)


def _searched(tree: Tree) -> str:
    return " ".join((tree.root.path, tree.root.kind, *map(str, tree.root.devices))).casefold()


def _group(heading: str, trees: list[Tree]) -> str:
    rows = [tree_html(tree) for tree in trees[:SHOWN_PER_GROUP]]
    if len(trees) > SHOWN_PER_GROUP:
        rows.append(el.quiet(f"and {len(trees) - SHOWN_PER_GROUP:,} more: use the filter"))
    title = el.spaced(heading, el.quiet(f"{len(trees):,} variable{'s' * (len(trees) != 1)}"))
    return el.element("div", title, "margin:8px 0 2px") + el.element("div", "".join(rows), "margin-left:10px")


def _close_all(widget: Any) -> None:
    for inner in (*getattr(widget, "children", ()), getattr(widget, "style", None), getattr(widget, "layout", None)):
        if inner is not None:
            _close_all(inner)
    widget.close()
