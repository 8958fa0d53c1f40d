"""`.to()` or `.cuda()` on something that has neither: a loader, a list, a dict, an optimizer, an array."""

import ast
import re
from typing import Any

import torch

from gpukit.diagnosis import live, rewrites, usage, values
from gpukit.diagnosis.bindings import bindings
from gpukit.diagnosis.causes.loading import batch_moves
from gpukit.diagnosis.findings import Finding, Kind, short
from gpukit.diagnosis.live import CPU, UNKNOWN
from gpukit.diagnosis.scopes import Expr, Program
from gpukit.diagnosis.spelling import Target, was_called_before
from gpukit.diagnosis.trail import follow, passed_from
from gpukit.diagnosis.values import value
from gpukit.placement.looking import class_attribute, instance_dict, is_a, type_name
from gpukit.placement.parts import is_loader, is_optimizer
from gpukit.source import patches
from gpukit.source.patches import Patch


def cannot_move(program: Program, message: str) -> Finding | None:
    site, node = program.site, program.site.node
    kind = re.match(r"'(?:\w+\.)*(\w+)'", message)
    call = site.at(site.parent) if isinstance(site.parent, ast.Call) and site.parent.func is node else None
    if not isinstance(node, ast.Attribute) or call is None or kind is None:
        return None
    program.suspect(lambda held: type_name(held) == kind[1])
    use, device = site.at(node.value), values.destination(call)
    held, kind_name = value(use), kind[1]
    given = values.device_argument(call)
    is_device = type(device) is str or (given is not None and "dev" in given.text.lower())
    is_source = is_loader(held) or is_a(held, torch.utils.data.Dataset) or kind_name.endswith(("DataLoader", "Dataset"))
    holds_tensors = bool(program.devices(held)) or (held is UNKNOWN and kind_name in ("list", "tuple", "dict"))
    is_data = kind_name in ("ndarray", "list", "tuple", "dict", "str", "int", "float")
    if not is_device or not (is_source or is_optimizer(held) or holds_tensors or (is_data and device != CPU)):
        return None
    to = Target(given.text if given else "", method=call.text[call.text.rindex(f".{node.attr}(") :])
    trail = follow(use, CPU)
    step = passed_from(trail) if trail[0].is_named else trail[0]
    note = "Only tensors and modules can be moved."
    if is_source:
        note = "A loader makes its batches one at a time, on the CPU, so there is nothing to move yet."
        note += " `gpukit.to(loader, device)` gives one that moves each batch for you." * is_loader(held)
        advice, changes = "move each batch as it arrives.", _per_batch(call, use, held, to)
    elif is_optimizer(held):
        note = "An optimizer works on the model's own parameters, wherever they are."
        advice, changes = "leave this out; moving the model is enough.", [_without(call, use)]
    elif is_a(held, dict) and "_metadata" in instance_dict(held):
        note = "It is a state dict: a model's weights, without the model."
        advice, changes = "build the model, give it these weights with `load_state_dict`, and move the model.", []
    elif kind_name == "ndarray":
        advice, changes = _from_array(use, held)
    else:
        advice, changes = _item_by_item(call, use, held, to)
    return Finding(
        Kind.CANNOT_MOVE,
        step.name,
        step.binding.target if step.binding else use,
        [note],
        advice,
        changes,
        message=f"`{short(step.name)}` has type `{kind_name}`, which has no `.{node.attr}()`.",
        site=use,
    )


def _without(call: Expr, use: Expr) -> Patch:
    statement = call.statement
    targets = [call.at(each).text for each in getattr(statement, "targets", ())]
    is_whole = getattr(statement, "value", None) is call.node and not isinstance(statement, ast.Return)
    if is_whole and targets in ([], [use.text]):
        return patches.delete(call.unit, statement)
    assert isinstance(call.node, ast.Call)
    return patches.drop_method(call.unit, call.node)


def _per_batch(call: Expr, use: Expr, held: Any, to: Target) -> list[Patch]:
    """Drop this and any like move of a loader, and move the batches in the loops that the source shows."""
    changes: list[Patch] = []
    for name in ("to", "cuda"):
        for node in call.unit.index.calls.get(name, ()):
            other = call.at(node)
            source = values.receiver(other)
            if source is None or call.unit.function(node) is not call.scope.function:
                continue
            is_source = is_loader(value(source)) or is_a(value(source), torch.utils.data.Dataset)
            if node is call.node or is_source or values.callee(source) is torch.utils.data.DataLoader:
                names = {source.text, *(other.at(each).text for each in getattr(other.statement, "targets", ()))}
                changes += [_without(other, source), *(batch_moves(other, value(source), names, to=to) or [])]
    return changes


def _from_array(use: Expr, held: Any) -> tuple[str, list[Patch]]:
    advice = "make a tensor of it first, with `torch.from_numpy`."
    # Whether doubles should become floats depends on the model, so that is left to the user.
    if not live.package(held).startswith("numpy") or str(held.dtype) not in ("float32", "int64", "bool"):
        return advice, []
    return advice, patches.surround(use.unit, use.node, f"{rewrites.torch_name(use)}.from_numpy(", ")")


def _item_by_item(call: Expr, use: Expr, held: Any, to: Target) -> tuple[str, list[Patch]]:
    advice = "move the tensors in it one by one."
    if changes := _another_branch(call, use, held):
        return f"let `{call.scope.name}` handle this kind of value too.", changes
    if changes := _only_tensors(call, use, held):
        return "move only the items that are tensors.", changes
    if held is not UNKNOWN and not use.program.devices(held):
        return "it holds no tensors: make a tensor of it first, or leave it where it is.", []
    text = _nested(use, held, to)
    # Other callers may hand the same line a tensor.
    if text is None or (call.scope.function and was_called_before(call)):
        return advice, []
    is_dropped = isinstance(call.parent, ast.Expr)
    changes = [patches.replace(call.unit, call.node, f"{use.text} = {text}" if is_dropped else text)]
    # A list that is then used as one tensor needed stacking, which is not ours to guess.
    made = getattr(call.statement, "targets", [None])[0]
    later = (
        call.at(each)
        for each in call.unit.index.names.get(getattr(made, "id", ""), ())
        if each.lineno > call.statement.lineno
    )
    if type(held) is list and any(
        _is_used_as_tensor(each) for each in later if each.unit.function(each.node) is call.scope.function
    ):
        return "join its tensors into one with `torch.stack`, or move them one by one.", []
    return advice, changes


def _is_used_as_tensor(use: Expr) -> bool:
    call = usage.consumer(use)
    is_layer = (
        call is not None
        and live.is_model(values.callee(call))
        and not isinstance(use.parent, ast.Starred)
        and not values.entered(call)
    )
    return (
        is_layer
        or getattr(use.parent, "attr", "") in ("shape", "size", "view", "float")
        or isinstance(use.parent, ast.BinOp)
    )


def _nested(use: Expr, held: Any, to: Target) -> str | None:
    """Also a record, and a list of dicts of tensors, as detection models take their targets."""
    name = use.text
    if text := rewrites.moved(name, held, to):
        return text
    if values.named(type_name(held), use) is type(held) and (fields := _fields(held)):
        given = [f"{key}={name}.{key}{to.move * live.is_data(each)}" for key, each in fields.items()]
        return f"{type_name(held)}({', '.join(given)})"
    items = list((live.entries(held) or {}).values())
    if type(held) in (list, tuple) and items and all(type(each) is type(items[0]) for each in items):
        inner = rewrites.moved("item", items[0], to)
        return f"[{inner} for item in {name}]" if inner else None
    return None


def _fields(held: Any) -> dict[str, Any]:
    """The fields of a flat named tuple or dataclass of the user's, from which its class can make it again."""
    kind = type(held)
    declared = class_attribute(kind, "__dataclass_fields__") or {}
    names = class_attribute(kind, "_fields") if is_a(held, tuple) else [key for key in declared if declared[key].init]
    if not names or class_attribute(kind, "__post_init__") or len(names) < len(declared):
        return {}
    found = {name: live.attribute(held, name) for name in names}
    return found if all(live.is_data(each) or live.is_plain(each) for each in found.values()) else {}


def _another_branch(call: Expr, use: Expr, held: Any) -> list[Patch]:
    """A helper that moves whatever it is given lacks a case for this type."""
    function, statement = call.scope.function, call.statement
    if function is None or not isinstance(statement, ast.Return) or not isinstance(use.node, ast.Name):
        return []
    own = [
        each
        for each in call.unit.index.calls.get(call.scope.name, ())
        if call.unit.function(each) is function and each.args
    ]
    if next(bindings(use.text, use)).how != "argument":
        return []
    if own:
        again = call.at(own[0]).text.replace(f"({call.at(own[0].args[0]).text}", "(item", 1)
    elif statement.value is call.node and (
        live.is_plain(held) or all(map(live.is_data, (live.entries(held) or {}).values()))
    ):
        again = "item" + call.text.removeprefix(use.text)
    else:
        return []
    step = (
        patches.indent(call.unit, statement).removeprefix(
            patches.indent(call.unit, call.unit.parent(statement) or statement)
        )
        or "    "
    )
    name = use.text
    if is_a(held, dict):
        test, result = f"isinstance({name}, dict)", f"{{key: {again} for key, item in {name}.items()}}"
    elif type(held) in (list, tuple):
        test, result = f"isinstance({name}, (list, tuple))", f"type({name})({again} for item in {name})"
    elif live.is_plain(held):
        test, result = f'not hasattr({name}, "to")', name
    else:
        return []
    return [patches.insert_before(call.unit, statement, f"if {test}:", f"{step}return {result}")]


def _only_tensors(call: Expr, use: Expr, held: Any) -> list[Patch]:
    """A comprehension over a batch met an item, such as a list of file names, that is no tensor."""
    parent = call.parent
    is_item = isinstance(parent, ast.DictComp | ast.ListComp | ast.GeneratorExp) and isinstance(use.node, ast.Name)
    loop = next(bindings(use.text, use), None) if is_item else None
    if loop is None or loop.source is None or not values.devices(loop.source) or use.program.devices(held):
        return []
    return patches.surround(
        call.unit, call.node, "", f" if {rewrites.torch_name(call)}.is_tensor({use.text}) else {use.text}"
    )
