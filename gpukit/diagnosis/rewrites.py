"""The text of a move: on a factory, a tensor, or a container of tensors."""

import ast
from typing import Any

import torch

from gpukit.diagnosis import live, values
from gpukit.diagnosis import vocabulary as words
from gpukit.diagnosis.live import ANY, is_data, is_model
from gpukit.diagnosis.scopes import Expr
from gpukit.diagnosis.spelling import Target, imported
from gpukit.diagnosis.values import value
from gpukit.placement.looking import class_attribute
from gpukit.source import patches
from gpukit.source.patches import Patch
from gpukit.source.units import called_name, keyword


def born_on(factory: Expr, to: Target) -> list[Patch]:
    """Make a factory put its tensor on a device."""
    unit, node = factory.unit, factory.node
    assert isinstance(node, ast.Call)
    name = called_name(node)
    if name in words.FACTORIES and not keyword(node, "generator") and not keyword(node, "pin_memory"):
        return patches.set_keyword(unit, node, "device", to.text) if all(k.arg for k in node.keywords) else []
    return [] if keyword(node, "requires_grad") else patches.append(unit, node, to.move)


def can_move(held: Any) -> bool:
    """Whether a value has a `.to()`."""
    return is_data(held) or is_model(held) or class_attribute(type(held), "to") is not None


def moved(name: str, held: Any, to: Target) -> str | None:
    """An expression for a tensor or a flat container of them, moved."""
    if can_move(held):
        return name + to.move
    items = list((live.entries(held) or {}).values())
    if not any(map(is_data, items)) or any(live.entries(each) and not live.is_plain(each) for each in items):
        return None
    one, key = ("v", "k") if name not in ("v", "k") and not to.text.startswith(("v.", "k.")) else ("item", "key")
    each = one + to.move
    if not all(map(is_data, items)):
        each += f' if hasattr({one}, "to") else {one}'
    if type(held) is dict:
        return f"{{{key}: {each} for {key}, {one} in {name}.items()}}"
    forms: dict[type, str] = {list: "[{}]", live.Many: "[{}]", tuple: "tuple({})"}
    return forms[type(held)].format(f"{each} for {one} in {name}") if type(held) in forms else None


def to_host(expr: Expr, held: Any = live.UNKNOWN, *, detach: bool = False) -> list[Patch]:
    """Bring a tensor, or a flat container of them, to the CPU where it is used."""
    held = value(expr) if held is live.UNKNOWN else held
    method = ".detach().cpu()" if detach else ".cpu()"
    if is_data(held) or held is live.UNKNOWN:
        return patches.append(expr.unit, expr.node, method)
    if isinstance(expr.node, ast.List | ast.Tuple):
        items = [expr.at(each) for each in expr.node.elts]
        return [patch for each in items if values.devices(each) - {live.CPU} for patch in to_host(each, detach=detach)]
    if isinstance(expr.node, ast.ListComp):
        return to_host(expr.at(expr.node.elt), live.item(held, ANY), detach=detach)
    text = moved(expr.text, held, Target('"cpu"', method=method))
    return [patches.replace(expr.unit, expr.node, text)] if text else []


def torch_name(at: Expr) -> str:
    """What the user calls PyTorch."""
    return imported(at, torch) or "torch"
