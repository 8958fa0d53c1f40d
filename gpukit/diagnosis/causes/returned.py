"""A model, or a part that it shares, was taken to the CPU for saving or export and never came back."""

import ast
import copy
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from gpukit.diagnosis import live, ordering, usage, values
from gpukit.diagnosis.bindings import bindings, is_local, uses
from gpukit.diagnosis.causes.layers import full_name, live_model, model_trail
from gpukit.diagnosis.causes.tensors import subject
from gpukit.diagnosis.clash import Clash
from gpukit.diagnosis.findings import Finding, Kind, label, short
from gpukit.diagnosis.scopes import Expr, outermost
from gpukit.diagnosis.spelling import imported, target
from gpukit.diagnosis.trail import follow
from gpukit.diagnosis.values import unchained, value
from gpukit.diagnosis.vocabulary import FACTORIES
from gpukit.placement.looking import is_module
from gpukit.source import patches
from gpukit.source.patches import Patch
from gpukit.source.units import called_name, holds


def _shared(expr: Expr, depth: int = 0) -> Iterator[Any]:
    """The live modules that an expression is, or is built around."""
    node = expr.node
    if called_name(node) in FACTORIES:
        return
    if is_module(held := value(expr)):
        yield held
    elif depth < 6 and called_name(node) not in ("deepcopy", "state_dict", "type") and not live.is_data(held):
        made = next(bindings(node.id, expr), None) if isinstance(node, ast.Name) else None
        children = [expr.at(each) for each in ast.iter_child_nodes(node) if isinstance(each, ast.expr | ast.keyword)]
        if isinstance(node, ast.Attribute) and is_module(value(children[0])) and node.attr != "children":
            return
        for each in [made.source] if made and made.source else children:
            yield from _shared(each, depth + 1)


def trip(clash: Clash) -> Expr | None:
    """The call that took the misplaced module to the CPU."""
    trail, program = model_trail(clash), clash.program
    model = live_model(trail, clash.device) if trail and clash.device == live.CPU else None
    if model is None:
        return None
    own = {id(each.value) for each in program.tensors(model)}
    # Before its first trip to the GPU, a model's `.to(device)` with a CPU `device` is no excursion.
    has_left = any(values.destination(step.expr) == clash.expected for step in trail)
    has_left = has_left or ordering.move_of(model, clash.site, clash.expected) is not None
    held = list(clash.site.scope.globals.items())
    names = [name for name, each in held if type(each) in (str, torch.device) and live.as_device(each) == live.CPU]
    for unit, variables in program.mentioning("|".join(["(?i)cpu", *map(re.escape, names)]), clash.site.scope):
        for node in reversed([*unit.index.calls.get("to", ()), *unit.index.calls.get("cpu", ())]):
            for call in program.runs(unit, variables, node) if has_left or "cpu" in unit.source(node).lower() else ():
                is_known = call.scope.function is None or call.scope.caller is not None
                if is_known and values.destination(call) == live.CPU and program.has_run(call, loops=True):
                    shared = (found for each in _shared(unchained(call)) for found in program.tensors(each))
                    if not values.is_skipped(call) and any(id(found.value) in own for found in shared):
                        return call
    return None


def is_wanted_on_cpu(clash: Clash) -> str | None:
    """Why the CPU model is where the user wants it: it was sent there for the very thing that failed."""
    trail = model_trail(clash)
    is_sent_on = any(values.destination(link) == clash.expected for link in list(usage.chain(clash.site))[1:])
    if trail and is_sent_on and live.is_model(value(clash.use)):
        return f"You move the output of `{short(clash.use.text)}`, so that layer is meant to stay on the CPU."
    is_whole = bool(trail) and not any(step.suffix for step in trail)
    if not is_whole or usage.is_training(clash.site) or not live.is_data(value(clash.other) if clash.other else None):
        return None
    call = trip(clash)
    if call is None:
        call = trail[-1].expr
        if not _says_cpu(call):
            return None
    elif not _is_whole_statement(call) or (call.scope.function is not None and call.scope.now is None):
        return None
    else:
        model = unchained(call)
        if value(model) is not live_model(trail, clash.device):
            return None
        names = [model, *(call.at(each) for each in getattr(call.statement, "targets", ()))]
        for name in names:
            made = next(
                bindings(
                    name.text,
                    outermost(clash.site) if not call.scope.function else call.at(call.scope.now or call.node),
                ),
                None,
            )
            after = (
                (use for use in uses(made) if clash.program.moment(use) >= clash.program.moment(call)) if made else ()
            )
            for use in after:
                is_other = (
                    use.statement is not call.statement
                    and usage.ran(use)
                    and all(use.statement is not each.statement for each in clash.program.running())
                )
                if is_other and (
                    usage.runs_model(use)
                    or usage.consumer(list(usage.chain(use))[-1])
                    or "state_dict" in use.at(use.statement).text
                ):
                    return None
    return f"`{short(subject(trail).name)}` was sent to the CPU on purpose, in {label(call)}."


def past_offloaded(clash: Clash) -> Clash:
    """A layer that is kept on the CPU on purpose is no culprit: its output is."""
    count = len(clash.trail) - len(model_trail(clash))
    if count in (0, len(clash.trail)) or not live.is_model(values.callee(call := clash.trail[count - 1].expr)):
        return clash
    is_fed = any(values.destination(follow(each, live.CPU)[-1].expr) == live.CPU for each in values.arguments(call))
    is_placed = any(_says_cpu(step.expr) for step in clash.trail[count:])
    return replace(clash, trail=clash.trail[:count]) if is_fed or is_placed else clash


def _says_cpu(call: Expr) -> bool:
    return values.destination(call) == live.CPU and "cpu" in call.text[len(unchained(call).text) :].lower()


def _is_whole_statement(call: Expr) -> bool:
    last = list(usage.chain(call))[-1]
    return getattr(call.statement, "value", None) is last.node and unchained(last) == unchained(call)


def never_returned(clash: Clash) -> Finding | None:
    call = trip(clash)
    if call is None:
        return _taken_back_unseen(clash)
    trail, moved = model_trail(clash), unchained(call)
    name = full_name(next((step for step in trail if step.holder and is_module(step.holder.owner)), subject(trail)))
    notes = [f"`{short(call.text)}` in {label(call)} does not make a copy: a module moves in place."]
    is_same = value(moved) is live_model(trail, clash.device)
    if not is_same and not (isinstance(moved.node, ast.Attribute) and is_module(value(moved))):
        notes.append(f"`{short(moved.text)}` shares its layers with `{name}`, so those went to the CPU too.")
    advice, changes = _without_the_trip(clash, call, moved, is_same=is_same)
    return Finding(Kind.MOVED_TO_CPU, name, call, notes, advice, changes)


def _taken_back_unseen(clash: Clash) -> Finding | None:
    """The whole model was on the GPU, and the source does not show what took it off."""
    trail = model_trail(clash)
    model = live_model(trail, clash.device) if trail and clash.device == live.CPU else None
    if model is None or any(step.holder and is_module(step.holder.owner) for step in trail):
        return None
    left = next((step.expr for step in trail if values.destination(step.expr) == clash.expected), None)
    move = ordering.move_of(model, clash.site, clash.expected)
    left = left or (
        move if move and value(unchained(move)) is model and move.scope.now and clash.program.has_run(move) else None
    )
    if left is None:
        return None
    name = subject(trail).name
    note = f"`{name}` was moved to {clash.expected} in {label(left)}, so something has moved it back since."
    advice = "look for a call that saves or exports it, and move it to the GPU again afterwards."
    return Finding(Kind.MOVED_TO_CPU, name, left, [note], advice)


def _without_the_trip(clash: Clash, call: Expr, moved: Expr, *, is_same: bool) -> tuple[str, list[Patch]]:
    unit, statement = call.unit, call.statement
    links = list(usage.chain(call))
    if len(links) > 2 and called_name(links[2].node) == "state_dict":
        text = f"{{k: v.cpu() for k, v in {moved.text}.state_dict().items()}}"
        return "copy the weights to the CPU, and leave the model where it is.", [
            patches.replace(unit, links[2].node, text)
        ]
    targets = [call.at(each).text for each in getattr(statement, "targets", ())]
    if _is_whole_statement(call) and targets in ([], [moved.text]) and not isinstance(statement, ast.Return):
        block = usage.block_of(call)
        failing = [each.node for each in clash.program.running() if each.unit is unit]
        last = statement
        for later in block[block.index(statement) + 1 :]:
            if any(holds(later, each) for each in failing):
                break
            if moved.text.partition(".")[0] in unit.source(later):
                last = later
        if not any(isinstance(node, ast.Return) for node in ast.walk(last)):
            to = target(call, clash.expected)
            if not to.text.startswith("next("):
                return f"bring it back afterwards, with `{moved.text}{to.move}`.", [
                    patches.insert_after(unit, last, moved.text + to.move)
                ]
            to, home = target(outermost(call), clash.expected), clash.expected.removesuffix(":0")
            text = moved.text + (to.move if to.literal else f'.to("{home}")')
            return f"bring it back afterwards, with `{text}`.", [patches.insert_after(unit, last, text)]
        if not isinstance(moved.node, ast.Name) or not is_local(moved.text, moved.scope):
            return "work on a copy (`copy.deepcopy`), or move the model back afterwards.", []
        prefix = [] if targets else patches.surround(unit, statement, f"{moved.text} = ", "")[:1]
    else:
        prefix = []
    module = imported(call, copy)
    function = f"{module}.deepcopy" if module else imported(call, copy.deepcopy)
    changes = [] if function else [patches.insert_before(unit, _top_statement(call), "import copy")]
    changes += [*prefix, *patches.surround(unit, moved.node, f"{function or 'copy.deepcopy'}(", ")")]
    return "send a copy to the CPU, and leave the model where it is.", changes


def _top_statement(expr: Expr) -> ast.stmt:
    return [each for each in (expr.statement, *expr.unit.ancestors(expr.node)) if isinstance(each, ast.stmt)][-1]
