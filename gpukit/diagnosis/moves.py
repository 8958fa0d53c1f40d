"""Choose where on a trail to move a value, and write that move.

The best place is the furthest back that disturbs no code which already ran, or which needs the CPU.
"""

import ast
import re
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch

from gpukit.diagnosis import live, usage, values
from gpukit.diagnosis import vocabulary as words
from gpukit.diagnosis.bindings import Binding, bindings, uses
from gpukit.diagnosis.live import is_data, is_model
from gpukit.diagnosis.operations import select
from gpukit.diagnosis.rewrites import born_on, can_move, moved
from gpukit.diagnosis.scopes import SEARCHED_CELLS, Expr
from gpukit.diagnosis.spelling import Target, target, was_called_before
from gpukit.diagnosis.trail import Step, Trail, follow
from gpukit.diagnosis.values import value
from gpukit.placement.looking import is_a, is_tensor
from gpukit.source import patches
from gpukit.source.patches import Patch
from gpukit.source.units import called_name

_LITERALS = ast.Tuple | ast.List | ast.Dict | ast.ListComp | ast.DictComp


@dataclass(frozen=True)
class Move:
    """Patches that move the value at `trail[index]`. `how` completes "move it ..."."""

    index: int
    patches: list[Patch]
    how: str
    is_birth: bool = False
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Request:
    device: str
    expected: str
    beside: Expr | None = None
    depth: int = 0
    # Statements that are being changed anyway.
    covered: frozenset[ast.stmt] = frozenset()


def is_batch(step: Step) -> bool:
    """Whether this is a loop's variable that takes one batch after another."""
    loop = step.binding
    if loop is None or loop.how != "loop" or is_model(step.value) or live.is_scalar(step.value):
        return False
    over = loop.source.node if loop.source else None
    is_own = called_name(over).endswith(("parameters", "buffers", "items", "values"))
    if is_own or not isinstance(loop.target.statement, ast.For) or loop.target.statement.iter is not over:
        return False
    # A stored tensor that the loop changes in place is state, and a moved copy would swallow the change.
    is_stored = loop.source is not None and is_tensor(select(value(loop.source), loop.path))
    return not (is_stored and any(map(usage.is_mutated, (step.expr, *uses(loop)))))


def trimmed(trail: Trail) -> Trail:
    """The part of a trail that concerns this value: a loader's batches and a dict's items move as they arrive."""
    is_born = values.is_factory(trail[-1].expr)
    for index, step in enumerate(trail):
        if is_batch(step) or (step.is_named and live.is_mapping(step.value) and not step.holder):
            keeps_going = step.binding and step.binding.how == "argument" and index + 1 < len(trail)
            if not (keeps_going and trail[index + 1].is_named):
                trail, is_born = trail[: index + 1], False
                break
    if not is_born:
        while len(trail) > 1 and trail[-1].path and not live.is_mapping(trail[-1].value):
            trail = trail[:-1]
    return trail


def plan(trail: Trail, request: Request) -> Move | None:
    covered = request.covered | {step.expr.statement for step in trail}
    request = Request(request.device, request.expected, request.beside, request.depth, covered)
    extra: list[list[Patch]] = [[]]
    for step in trail:
        crossing = _crossing(step, request)
        if crossing is None:
            break
        extra.append(extra[-1] + crossing)
    fallback = None
    for index in reversed(range(min(len(extra), len(trail)))):
        crossed = index + 1 < len(extra)
        for move, spelled in _options(trail, index, request, crossed=crossed):
            found = Move(index, extra[index] + move.patches, move.how, move.is_birth, move.names)
            # A device written out in a helper ties it there, when the function that calls it has one at hand.
            is_helper = all(step.expr.scope.function and not step.holder for step in trail[: index + 1])
            if not (spelled.early or (spelled.literal and is_helper)):
                return found
            fallback = fallback or found
    return fallback


def _crossing(step: Step, request: Request) -> list[Patch] | None:
    """What else must change for the move to go further back than this step; None if it cannot."""
    if step.binding and not step.holder and disturbed(step, request.covered):
        return None
    if is_only_sampled((step,)) or _has_fallback(step):
        return None
    found: list[Patch] = []
    for other in step.others:
        move = None
        if request.depth < 2:
            deeper = Request(request.device, request.expected, request.beside, request.depth + 1, request.covered)
            move = plan(trimmed(follow(other, request.device)), deeper)
        if move is None or not (move.is_birth or isinstance(step.expr.node, _LITERALS | ast.Name)):
            return None
        found += move.patches
    if isinstance(step.expr.node, ast.BinOp):
        sides = (value(step.expr.at(side)) for side in (step.expr.node.left, step.expr.node.right))
        if any(live.package(side).startswith("numpy") and live.attribute(side, "shape") != () for side in sides):
            return None
    return found


def _has_fallback(step: Step) -> bool:
    """Whether an `except` also sets this variable, so that a move at either assignment would miss the other."""
    if not isinstance(step.expr.node, ast.Name):
        return False
    return any(values.is_fallback(each.target, step.expr) for each in islice(bindings(step.expr.text, step.expr), 1))


def is_only_sampled(trail: Trail) -> bool:
    """Whether a value is drawn from a distribution that has no other use, so that moving the sample is enough."""
    draws = (step.expr for step in trail if called_name(step.expr.node) in ("sample", "sample_n"))
    sources = [(draw, source) for draw in draws if (source := values.receiver(draw))]
    return any(
        is_a(value(source), torch.distributions.Distribution)
        and not any(draw.program.mentioning(rf"{re.escape(source.text)}(\.log_prob|\s*[,)])", draw.scope))
        for draw, source in sources
    )


def disturbed(step: Step, covered: frozenset[ast.stmt]) -> bool:
    """Whether moving a variable where it is bound would break another of its uses."""
    assert step.binding
    for count, use in enumerate(uses(step.binding)):
        if count > SEARCHED_CELLS:
            return True
        if use.scope.now and use.scope is not step.binding.target.scope and was_called_before(use):
            return True
        if use.statement in covered and not usage.needs_host(use):
            continue
        if is_model(step.value):
            if usage.ran(use) and (usage.runs_model(use) or usage.adds_layer(use)):
                return True
        elif usage.needs_host(use) or (usage.ran(use) and not usage.is_harmless(use)):
            return True
    return False


def _options(trail: Trail, index: int, request: Request, *, crossed: bool) -> list[tuple[Move, Target]]:
    step, before = trail[index], trail[index - 1] if index else None
    expr, found = step.expr, []
    mutated = any(usage.is_mutated(each.expr) for each in trail[: index + 1])
    # A moved copy of a leaf is not that leaf: it can be made where it is used, but not stored in its place.
    is_leaf = any(is_trainable(each) for each in trail[: index + 1]) and not is_model(step.value)

    def spelled(at: Expr, *, neighbourly: bool = False) -> Target:
        return target(at, request.expected, beside=request.beside, neighbourly=neighbourly)

    if values.is_factory(expr):
        to = spelled(expr, neighbourly=True)
        if (to.follows or not _is_shared(trail[: index + 1])) and (changes := born_on(expr, to)):
            how = (
                f"with `device={to.text}`" if "device=" in changes[-1].text or len(changes) > 1 else f"with `{to.move}`"
            )
            found.append((Move(index, changes, how, is_birth=True), to))
    binding = step.binding
    if binding and not step.holder and not is_leaf and isinstance(expr.node, ast.Name):
        rebound = (_rebind if crossed else _rebind_late)(step, binding, request)
        found += [rebound] if rebound else []
    entry = before.binding if before and before.binding else None
    is_listed = before is not None and isinstance(before.expr.node, _LITERALS) and is_model(step.value)
    is_stored = is_listed or (entry is not None and entry.how not in ("argument", "default"))
    is_over = expr.scope.function is not None and expr.scope.now is None and not (before and before.holder)
    held = step.value if step.value is not live.UNKNOWN or not before or before.path else before.value
    if (
        step.path
        or step.suffix
        or is_over
        or (index and entry is None and not is_listed)
        or (entry and entry.how == "default")
    ):
        return found
    is_there = is_data(step.value) and values.devices(expr) == {request.expected}
    if is_there or any(
        values.destination(each.expr) == request.expected for each in trail[index:] if is_model(each.value)
    ):
        return found
    is_temporary = not isinstance(expr.node, ast.Name | ast.Attribute | ast.Subscript)
    if (is_stored and is_leaf) or (mutated and not (is_stored and is_temporary)):
        return found
    if is_model(held) and not (is_stored or is_temporary):
        return found
    to = spelled(expr, neighbourly=not is_stored and not is_model(held))
    if can_move(held) or (held is live.UNKNOWN and not index):
        found.append((Move(index, patches.append(expr.unit, expr.node, to.move), f"with `{to.move}`"), to))
    elif isinstance(expr.node, ast.Name | ast.Attribute) and (text := moved(expr.text, held, to)):
        found.append((Move(index, [patches.replace(expr.unit, expr.node, text)], "item by item"), to))
    return found


def is_trainable(step: Step) -> bool:
    node, held = step.expr.node, step.value
    is_leaf = bool(live.tensor_field(held, "requires_grad") and live.tensor_field(held, "is_leaf"))
    return is_leaf or called_name(node) in ("Parameter", "requires_grad_")


def _is_shared(trail: Trail) -> bool:
    """Whether a helper on the trail has another caller that counts on its result being where it is."""
    for scope in dict.fromkeys(step.expr.scope for step in trail):
        if scope.function and scope.caller and not scope.now and scope.name != "__init__":
            for call in scope.program.calls(scope.name, scope):
                is_other = call.node is not scope.caller.node
                if is_other and (usage.needs_host(call) or (usage.ran(call) and not usage.is_harmless(call))):
                    return True
    return False


def _rebind(step: Step, binding: Binding, request: Request) -> tuple[Move, Target] | None:
    """Move a loop's or an unpacking's variables on the next line, or a dict after it is made."""
    at, statement = binding.target, binding.target.statement
    is_over = at.scope.function is not None and at.scope.now is None
    if binding.how not in ("loop", "assignment") or is_over or is_model(step.value):
        return None
    if isinstance(statement, ast.For):
        if not is_batch(step):
            return None
        anchor, pattern = at.at(statement.body[0]), statement.target
    elif isinstance(statement, ast.Assign) and binding.how == "assignment":
        if not binding.path and not live.is_mapping(step.value):
            return None
        anchor, pattern = at, statement.targets[0]
    else:
        return None
    to = target(anchor, request.expected, beside=request.beside)
    if binding.source and not binding.path and can_move(step.value):
        return Move(0, patches.append(at.unit, binding.source.node, to.move), f"with `{to.move}`"), to
    texts = {}
    for node in sorted((each for each in ast.walk(pattern) if isinstance(each, ast.Name)), key=lambda n: n.col_offset):
        held = step.value if node is at.node else _sibling(at.at(node), request)
        if text := moved(node.id, held, to):
            texts[node.id] = text
    if step.expr.text not in texts:
        return None
    line = f"{', '.join(texts)} = {', '.join(texts.values())}"
    if isinstance(statement, ast.For):
        change = patches.insert_before(at.unit, statement.body[0], line)
        return Move(0, [change], "at the top of the loop", names=tuple(texts)), to
    return Move(0, [patches.insert_after(at.unit, statement, line)], "on the next line", names=tuple(texts)), to


def _sibling(at: Expr, request: Request) -> Any:
    """The value of another variable of the same batch, if it should move too."""
    name, scope = at.text, at.scope
    held = (scope.locals if scope.function else scope.globals).get(name)
    if not is_data(held) or live.device(held) != request.device or words.LENGTHS.search(name):
        return None
    binding = Binding("other", at)
    needed = [use for use in uses(binding) if not usage.is_harmless(use)]
    return held if needed and not disturbed(Step(at, held, binding=binding), request.covered) else None


def _rebind_late(step: Step, binding: Binding, request: Request) -> tuple[Move, Target] | None:
    """Move a variable after the code that used it where it was, and before the code that failed."""
    use = step.expr
    while use.scope is not binding.target.scope and use.scope.caller and binding.target.scope.function is None:
        use = use.scope.caller
    if use.scope.function is not binding.target.scope.function or (use.scope.function and use.scope.now is None):
        return None
    name = step.expr.text
    statement = usage.outer_statement(use, binding.target)
    others = [
        each for _, each in zip(range(SEARCHED_CELLS), uses(binding), strict=False) if each.node is not step.expr.node
    ]
    if is_model(step.value):
        to = target(use.at(statement), request.expected)
        return Move(0, [patches.insert_before(use.unit, statement, name + to.move)], "before it is used here"), to
    ahead = [each for each in others if not usage.ran(each) or usage.outer_statement(each, binding.target) is statement]
    needed = [each for each in ahead if not usage.is_harmless(each)]
    if not needed or any(usage.needs_host(each) or usage.ran(each) for each in needed):
        return None
    to = target(use.at(statement), request.expected, beside=request.beside)
    text = moved(name, step.value, to)
    if text is None:
        return None
    return Move(0, [patches.insert_before(use.unit, statement, f"{name} = {text}")], "before it is used here"), to
