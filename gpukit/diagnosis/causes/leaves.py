"""`.to()` on a parameter or another leaf gives a copy that is no leaf: it gets no gradient, and never trains."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from gpukit.diagnosis import live, rewrites, usage, values
from gpukit.diagnosis.bindings import Binding, bindings
from gpukit.diagnosis.findings import Finding, Kind, label, short
from gpukit.diagnosis.holders import fillers, holder
from gpukit.diagnosis.scopes import Expr, Program
from gpukit.diagnosis.spelling import Target, imported
from gpukit.diagnosis.trail import follow, last_named
from gpukit.diagnosis.values import value
from gpukit.diagnosis.vocabulary import FACTORIES
from gpukit.placement.looking import is_module, is_tensor
from gpukit.placement.parts import is_optimizer
from gpukit.placement.walker import walk
from gpukit.source import patches
from gpukit.source.patches import Patch
from gpukit.source.units import called_name, keyword


def leaf_behind(tensor: Any) -> Any:
    """The leaf on another device of which a tensor is the moved copy; None for any other tensor."""
    step = live.tensor_field(tensor, "grad_fn")
    for _ in range(3):  # a cast or two may come with the move
        if step is None or len(step.next_functions) != 1:
            return None
        step = step.next_functions[0][0]
        if (leaf := getattr(step, "variable", None)) is not None:
            return leaf if live.device(leaf) != live.device(tensor) else None
    return None


def the_move(source: Expr) -> Expr | None:
    """The `.to(device)` in an expression such as `nn.Parameter(w).to(device).float()`."""
    expr: Expr | None = source
    while expr and isinstance(expr.node, ast.Call):
        if values.destination(expr) is not None:
            return expr
        expr = values.receiver(expr)
    return None


def explain_copy(name: str, source: Expr, tensor: Any) -> Finding | None:
    """Explain a variable or attribute that was given `source`, if that moved a leaf which nothing else holds."""
    move = the_move(source)
    moved = values.receiver(move) if move else None
    if move is None or moved is None:
        return None
    is_parameter = live.is_parameter(leaf_behind(tensor)) or called_name(moved.node) == "Parameter"
    what = "parameter" if is_parameter else "tensor"
    loss = "it never trains" if is_parameter else "it gets no `.grad`, and cannot be trained"
    return Finding(
        Kind.NON_LEAF,
        name,
        move,
        [
            f"`.{called_name(move.node)}()` in {label(move)} returns a copy, and `{short(name)}` is that copy.",
            "PyTorch keeps gradients only for the original (the leaf)"
            + (", and the copy is not among the module's `parameters()`." if is_parameter and "." in name else "."),
        ],
        f"move the data first, and make the {what} from it."
        if is_parameter
        else "put it on the device first, and ask for gradients afterwards.",
        _leaf_on_device(move, moved, name),
        message=f"`{short(name)}` was moved after it was made, so it is no leaf any more: {loss}.",
        site=move,
        device=live.device(tensor) if is_tensor(tensor) else None,
    )


def _leaf_on_device(move: Expr, moved: Expr, name: str) -> list[Patch]:
    """Put the move before the point at which the tensor starts to need gradients."""
    assert isinstance(move.node, ast.Call)
    given = values.device_argument(move)
    method = move.text[move.text.rindex(f".{called_name(move.node)}(") :]
    to = Target(given.text if given and called_name(move.node) == "to" else '"cuda"', method=method)
    is_whole = getattr(move.parent, "attr", None) is None
    if len(move.node.args) > 1 or keyword(move.node, "dtype") or not is_whole:
        return []
    dropped = patches.drop_method(move.unit, move.node)
    if isinstance(moved.node, ast.Name | ast.Attribute):
        earlier = next(bindings(moved.text, moved), None) if isinstance(moved.node, ast.Name) else None
        if earlier is None:
            return []
        made = earlier.source if earlier.how == "assignment" and not earlier.path else None
        names = [each.id for each in ast.walk(given.node) if isinstance(each, ast.Name)] if given else []
        is_early = made is not None and not all(next(bindings(each, made), None) for each in names)
        if made is None or is_early or not re.search("Parameter|requires_grad", made.text):
            # A new leaf will do, unless an optimizer holds the old one.
            optimizers = filter(is_optimizer, list(move.scope.globals.values()))
            is_held = any(live.device(one) == live.CPU for each in optimizers for one in live.optimized(each))
            return [] if is_held else patches.append(move.unit, move.node, ".detach().requires_grad_()")
        is_rebinding = getattr(move.statement, "value", None) is move.node and moved.text == name
        moved, dropped = made, patches.delete(move.unit, move.statement) if is_rebinding else dropped
    node, called = moved.node, called_name(moved.node)
    if not isinstance(node, ast.Call):
        return []
    if called in FACTORIES and values.is_factory(moved):
        return [*patches.set_keyword(moved.unit, node, "device", to.text), dropped]
    data = values.receiver(moved) if called == "requires_grad_" else next(iter(values.arguments(moved)), None)
    if data is None or called not in ("Parameter", "Variable", "requires_grad_"):
        return []
    inside = rewrites.born_on(data, to) if values.is_factory(data) else patches.append(data.unit, data.node, method)
    return [*inside, dropped] if inside else []


def module_copies(module: Any, near: Expr) -> Iterator[Finding]:
    """The attributes of a module and its submodules that are moved copies of parameters."""
    found = walk({"": module}).found
    own = {id(each.value) for each in found if each.role == "parameter"}
    for each in found:
        leaf = leaf_behind(each.value) if each.unregistered else None
        if leaf is None or id(leaf) in own:
            continue
        owner, name = module, ""
        for step in each.steps[1:]:
            if not is_module(owner):
                break
            parent, name = owner, step.strip('.[]"')
            owner = live.attribute(owner, name)
        for made in holder(parent, name, near).assignments:
            if finding := _attribute_copy(made, live.attribute(parent, name), each.value):
                yield finding
                break


def _attribute_copy(made: Binding, held: Any, tensor: Any) -> Finding | None:
    """Explain an attribute that is such a copy, or a plain list or dict of them, which has to be registered too."""
    source = made.source
    if source is None or type(held) not in (list, dict):
        return explain_copy(made.target.text, source, tensor) if source else None
    node = source.node
    inside = [node.value] if isinstance(node, ast.DictComp) else [node.elt] if isinstance(node, ast.ListComp) else []
    inside += getattr(node, "elts", getattr(node, "values", []))
    items = [*map(source.at, inside), *(item for item, _ in fillers(made.target, held))]
    found = [explain_copy(made.target.text, item, tensor) for item in items]
    first = next(filter(None, found), None)
    if first is None or not live.is_parameter(leaf_behind(tensor)):
        return None
    nn, wrapper = imported(source, torch.nn), "ParameterList" if type(held) is list else "ParameterDict"
    changes = []
    if nn and all(each and each.patches for each in found) and (type(held) is list or {*map(type, held)} == {str}):
        changes = [patch for each in found if each for patch in each.patches]
        changes += patches.surround(source.unit, node, f"{nn}.{wrapper}(", ")")
    advice = f"make the parameters from data that is already moved, and keep them in an `nn.{wrapper}`."
    return replace(first, advice=advice, patches=changes)


def _variable_copy(use: Expr) -> Finding | None:
    """Explain a variable that is a moved copy of a leaf, or holds one."""
    held = value(use)
    items = {(): held} if is_tensor(held) else {(key,): each for key, each in (live.entries(held) or {}).items()}
    path, copy = next(((path, each) for path, each in items.items() if leaf_behind(each) is not None), ((), None))
    if copy is None:
        return None
    trail = follow(use, live.device(copy), path=path)
    return explain_copy(last_named(trail).name, trail[-1].expr, copy)


def not_a_leaf(program: Program, message: str) -> Finding | None:
    """An optimizer refused a copy or found no parameters, or a gradient turned out to be None."""
    for running in program.running():
        for node in ast.walk(running.node):
            use = running.at(node)
            if not isinstance(node, ast.Name | ast.Attribute):
                continue
            if "NoneType" in message and getattr(use.parent, "attr", None) != "grad":
                continue
            held = value(use)
            finding = (
                next(module_copies(held, use), None)
                if is_module(held)
                else _variable_copy(use)
                if program.devices(held)
                else None
            )
            if finding:
                return replace(
                    finding, site=use if running == program.site else program.site, patches=with_siblings(finding)
                )
    return None


def with_siblings(finding: Finding) -> list[Patch]:
    """The same fix for the other leaves that are made and moved in the same block."""
    changes, move = list(finding.patches), finding.origin
    assert move
    for statement in usage.block_of(move) if changes else ():
        source = getattr(statement, "value", None)
        other = the_move(move.at(source)) if isinstance(statement, ast.Assign) and source else None
        moved = values.receiver(other) if other else None
        if other and moved and other != move and isinstance(statement, ast.Assign):
            name = move.at(statement.targets[0]).text
            if (
                leaf_behind(move.scope.globals.get(name)) is not None
                or "requires_grad=True" in moved.text
                or called_name(moved.node) == "Parameter"
            ):
                changes += _leaf_on_device(other, moved, name)
    return changes


def reassigned_parameter(program: Program, message: str) -> Finding | None:
    """`self.weight = self.weight.to(device)`."""
    site = program.site
    statement = site.statement
    move = the_move(site.at(statement.value)) if isinstance(statement, ast.Assign) else None
    moved = values.receiver(move) if move else None
    if move is None or moved is None or not live.is_parameter(value(moved)) or not isinstance(site.node, ast.Attribute):
        return None
    owner = site.at(site.node.value).text
    changes = patches.append(site.unit, site.node, ".data") + patches.append(site.unit, moved.node, ".data")
    return Finding(
        Kind.NON_LEAF,
        site.text,
        move,
        ["A parameter's `.to()` returns a plain copy, which cannot take the parameter's place."],
        f"move the module (`{owner}.to(...)`), or only this parameter's `.data`.",
        changes if moved.text == site.text else [],
        message=f"`{short(site.text)}` is a parameter, and cannot be replaced by a moved copy of itself.",
        site=site,
    )
