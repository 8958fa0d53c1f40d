"""What the Devices panel says about one variable, and about its parts. A row is JSON data."""

import functools
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from gpukit.placement import looking
from gpukit.placement.looking import Facts
from gpukit.placement.parts import is_loader, is_optimizer, parts
from gpukit.placement.record import Entry, in_order, size_text
from gpukit.placement.tree import Node, Tree, tree_of
from gpukit.placement.walker import Limits, walk

if TYPE_CHECKING:
    import torch

Row = dict[str, Any]

SHOWN_ODD = 3
# Tighter than `where`, since the panel looks after every cell.
LIMITS = Limits(width=2_000, objects=30_000, items=200_000)

_OPTIMIZED = re.compile(r'^param_groups\[(\d+)\]\["params"\]\[(\d+)\]$')
_NAMED_ROLES = frozenset({"buffer", "gradient", "state"})


def row_of(name: str, value: object) -> Row | None:
    """None for what the panel does not list: functions, classes, and other things that hold no tensor."""
    if looking.is_tensor(value):
        has_gradient = looking.gradient_of(value) is not None
        return {"name": name, **_tensor_row(looking.type_name(value), looking.facts(value), has_gradient)}
    if looking.is_a(value, FunctionType, MethodType, type):
        return None
    if looking.is_module(value):
        category = "module"
    elif next(parts(value), None) is None:
        return None
    else:
        category = "optimizer" if is_optimizer(value) else "loader" if is_loader(value) else "other"
    result = walk({name: value}, LIMITS)
    if category == "other" and not result.found:
        return None
    held = tuple(found.value if found.role == "delivery" else looking.facts(found.value) for found in result.found)
    row = {"name": name, **_holder_row(looking.type_name(value), category, held)}
    if result.left_out:
        row["note"] = result.left_out[0]
    return row | _oddities(tree_of(name, value, LIMITS)) if len(row["devices"]) > 1 else row


# Wording a row costs as much as looking does, and most variables are as they were a cell ago.
@functools.lru_cache(maxsize=1024)
def _tensor_row(kind: str, facts: Facts, has_gradient: bool) -> Row:
    dtype, shape, size = _entry(facts).description
    about = {"devices": [str(facts.device)], "details": [shape, dtype], "size": size, "expandable": has_gradient}
    return {"category": "tensor", "type": kind, **about}


@functools.lru_cache(maxsize=128)
def _holder_row(kind: str, category: str, held: "tuple[Facts | torch.device, ...]") -> Row:
    entries = [_entry(each) for each in held]
    counted = [entry for entry in entries if not entry.is_cpu_scalar] or entries
    return {
        "category": category,
        "type": kind,
        "devices": [str(device) for device in in_order({entry.device for entry in counted})],
        "details": [kind, *_dtypes(counted)],
        "size": size_text(total) if (total := sum(entry.nbytes for entry in entries)) else "",
        "expandable": any(entry.dtype is not None for entry in entries),
    }


def _entry(held: "Facts | torch.device") -> Entry:
    """A bare device is the one that a loader delivers to."""
    if isinstance(held, Facts):
        return Entry("", held.device, held.dtype, held.shape, held.nbytes)
    return Entry("", held, None, None, 0)


def _oddities(tree: Tree) -> Row:
    odd = list(_odd_parts(tree.root))
    shown = [{"path": node.path, "devices": [str(device) for device in node.devices]} for node in odd[:SHOWN_ODD]]
    return {"main": str(tree.main_device), "odd": shown, "moreOdd": len(odd) - len(shown)}


def _dtypes(entries: list[Entry]) -> list[str]:
    """The one or two dtypes that hold the most."""
    held: dict[object, int] = {}
    for entry in entries:
        if entry.dtype is not None:
            held[entry.dtype] = held.get(entry.dtype, 0) + entry.nbytes
    names = [str(dtype).removeprefix("torch.") for dtype in sorted(held, key=held.__getitem__, reverse=True)]
    return [", ".join(names[:2]) + ", …" * (len(names) > 2)] if names else []


def _odd_parts(node: Node) -> Iterator[Node]:
    for child in node.children:
        if child.odd:
            yield _narrowest(child)
        elif child.holds_odd:
            yield from _odd_parts(child)


def _narrowest(node: Node) -> Node:
    """`net.head.fc` rather than `net.head`, if that is all of `head` that holds anything."""
    holders = [child for child in node.children if child.devices]
    return _narrowest(holders[0]) if len(holders) == 1 and holders[0].is_module else node


def children_of(tree: Tree, steps: Sequence[str], limit: int) -> tuple[list[Row], int]:
    """The first parts one level below `steps`, and how many are left out. Odd parts get as much room again."""
    node: Node | None = tree.root
    for step in steps:
        node = next((child for child in node.children if child.step == step), None) if node else None
    if node is None:
        return [], 0
    later = (child for child in node.children[limit:] if (child.odd or child.holds_odd) and not node.odd)
    shown = [*node.children[:limit], *islice(later, limit)]
    return [_part_row(child, inside_odd=node.odd) for child in shown], len(node.children) - len(shown)


def _part_row(node: Node, *, inside_odd: bool) -> Row:
    if node.entry:
        dtype, shape, _ = node.entry.description
        details = [shape, dtype, node.role * (node.role in _NAMED_ROLES)]
    else:
        settings = node.settings.replace("in_features=", "").replace("out_features=", "")  # a sidebar is narrow
        details = [f"{node.kind}({settings})" if settings else node.kind]
    if node.same_as is not None:
        details.append(f"same as {node.same_as}")
    if node.unregistered and node.role == "attribute" and node.devices:
        details.append("not moved by .to()")
    return {
        "step": node.step,
        "name": _OPTIMIZED.sub(r"group \1, param \2", node.label),
        "devices": [str(device) for device in node.devices],
        "details": [detail for detail in details if detail],
        "size": size_text(node.nbytes) if node.nbytes else "",
        "expandable": bool(node.children),
        "isOdd": node.odd and not inside_odd,
        "holdsOdd": node.holds_odd and not node.odd,
    }
