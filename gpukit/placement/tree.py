"""An object as a tree of its parts, with the devices of each and the odd ones out marked."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from gpukit.placement import authorship, looking
from gpukit.placement.parts import Role
from gpukit.placement.record import Entry, entry_of, in_order, main_device
from gpukit.placement.walker import Found, Limits, walk

if TYPE_CHECKING:
    import torch


@dataclass(slots=True)
class Node:
    """One part. It holds no user object.

    `devices` leaves out 0-dim CPU tensors unless there are no others. `odd` marks a part that is wholly away from the
    root's main device. A part met before has `same_as`, the path where its children are shown.
    """

    step: str
    path: str
    kind: str
    role: Role
    unregistered: bool
    is_module: bool = False
    settings: str = ""
    entry: Entry | None = None
    same_as: str | None = None
    devices: tuple["torch.device", ...] = ()
    nbytes: int = 0
    odd: bool = False
    holds_odd: bool = False
    children: list["Node"] = field(default_factory=list)

    @property
    def label(self) -> str:
        return self.step.removeprefix(".").strip() or "batches"


@dataclass(frozen=True)
class Tree:
    root: Node
    main_device: "torch.device | None"
    left_out: tuple[str, ...]


def tree_of(name: str, obj: object, limits: Limits | None = None) -> Tree:
    """Parts that hold no tensor are dropped, except a module's own layers."""
    result = walk({name: obj}, limits, outline=True)
    first: dict[int, Node] = {}
    ancestors: list[Node] = []
    twins: dict[int, Node] = {}
    entries: list[Entry] = []
    for met in result.outline:
        node = _node(met)
        if met.repeated:
            twins[id(node)] = first[id(met.value)]
            node.same_as = first[id(met.value)].path
        else:
            first[id(met.value)] = node
            entries += [node.entry] if node.entry else []
        del ancestors[len(met.steps) - 1 :]
        if ancestors:
            ancestors[-1].children.append(node)
        ancestors.append(node)
    main = main_device(entries)
    _sum_up(ancestors[0], main, twins)
    return Tree(ancestors[0], main, tuple(result.left_out))


def _node(met: Found) -> Node:
    node = Node(met.steps[-1], met.path, looking.type_name(met.value), met.role, met.unregistered)
    if met.role == "delivery" or looking.is_tensor(met.value):
        node.entry = entry_of(met)
    elif looking.is_module(met.value):
        node.is_module = True
        node.settings = _settings(met.value)
    return node


def _settings(module: "torch.nn.Module") -> str:
    """Sizes and options, for PyTorch's own layers only: a subclass's `extra_repr` is the user's code."""
    if not looking.home(type(module)).startswith("torch.nn.modules."):
        return ""
    held = looking.instance_dict(module)
    # The parameters of ParameterList print themselves, and a user's object among the options would too.
    printable = all(name.startswith("_") or not authorship.is_users_class(type(value)) for name, value in held.items())
    if not printable or "extra_repr" in held or looking.type_name(module).startswith("Parameter"):
        return ""
    try:
        return str(module.extra_repr())
    except AttributeError:  # a layer stripped of an attribute, as pruning and weight_norm do
        return ""


def _sum_up(node: Node, main: "torch.device | None", twins: dict[int, Node]) -> set[tuple["torch.device", bool]]:
    """Fill in the totals, and return each device below with whether it counts."""
    below = {(node.entry.device, not node.entry.is_cpu_scalar)} if node.entry else set()
    for child in node.children:
        below |= _sum_up(child, main, twins)
    node.children = [child for child in node.children if child.devices or child.role == "module"]
    counted = {device for device, counts in below if counts}
    node.devices = tuple(in_order(counted or {device for device, _ in below}))
    node.odd = bool(counted) and main not in counted
    if twin := twins.get(id(node)):
        node.devices, node.odd = twin.devices or node.devices, twin.odd
    else:
        node.nbytes = (node.entry.nbytes if node.entry else 0) + sum(child.nbytes for child in node.children)
    node.holds_odd = any(child.odd or child.holds_odd for child in node.children)
    return below
