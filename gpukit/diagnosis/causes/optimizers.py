"""Optimizer state that stayed behind when its parameters moved."""

import ast
from typing import Any

from gpukit.diagnosis import live, ordering, rewrites, usage, values
from gpukit.diagnosis.findings import Finding, Kind, label, short
from gpukit.diagnosis.holders import methods
from gpukit.diagnosis.scopes import Expr, Program, outermost
from gpukit.diagnosis.spelling import target
from gpukit.diagnosis.trail import Trail, follow, last_named
from gpukit.diagnosis.values import value
from gpukit.placement.looking import instance_dict, is_tensor, type_name
from gpukit.placement.parts import is_optimizer
from gpukit.report import Counterpart
from gpukit.source import patches


def _stray(optimizer: Any) -> tuple[Any, str, Any] | None:
    """A parameter, and the key and tensor of its state that is elsewhere."""
    state = instance_dict(optimizer).get("state")
    for parameter, held in dict.items(state) if isinstance(state, dict) else ():
        for key, tensor in (live.entries(held) or {}).items() if is_tensor(parameter) else ():
            is_counter = key == "step" or (live.is_scalar(tensor) and not live.is_scalar(parameter))
            if is_tensor(tensor) and not is_counter and live.device(tensor) != live.device(parameter):
                return parameter, str(key), tensor
    return None


def _stepping(program: Program) -> tuple[Any, Expr] | None:
    """The optimizer whose step failed, and the user's expression for it."""
    owners = [frame.f_locals.get("self") for frame in program.below]
    owners += [scope.locals.get(scope.receiver or "") for scope in program.stack]
    for optimizer in filter(is_optimizer, owners):
        for running in program.running():
            if isinstance(running.node, ast.Call):
                for each in (values.receiver(running), *values.arguments(running)):
                    if each and value(each) is optimizer and each.text != each.scope.receiver:
                        return optimizer, each
        return optimizer, values.receiver(program.site) or program.site
    return None


def _is_it(expr: Expr, optimizer: Any, trail: Trail) -> bool:
    """Whether an expression is this optimizer: by its value or, in a call that has returned, by its origin."""
    if value(expr) is not live.UNKNOWN:
        return value(expr) is optimizer
    own = {step.binding.target.node for step in trail if step.binding}
    return any(step.binding and step.binding.target.node in own for step in follow(expr, ""))


def _born_astray(optimizer: Any, key: str, near: Expr) -> list[Expr]:
    """The factories with which an optimizer of the user's own makes this state, and which name no device."""
    found = []
    for scope in methods(optimizer, near):
        assert scope.function
        for node in ast.walk(scope.function):
            if isinstance(node, ast.Assign) and any(_key_of(each) == key for each in node.targets):
                made = follow(Expr(node.value, scope), live.CPU)[-1].expr
                if values.is_factory(made) and not values.device_argument(made):
                    found.append(made)
    return found


def _key_of(node: ast.AST) -> Any:
    return getattr(node.slice, "value", None) if isinstance(node, ast.Subscript) else None


def _own_state(born: list[Expr], key: str, use: Expr, device: str, expected: str) -> Finding:
    made, site = born[0], use.program.site
    name = made.at(getattr(made.statement, "targets", [made.node])[0]).text
    spelled = [(each, target(each, expected, neighbourly=True)) for each in born]
    return Finding(
        Kind.OPTIMIZER_STATE,
        name,
        made,
        [f"The optimizer makes `{key}` in {label(made)}, with no device, so it starts on {device}."],
        f"make it beside its parameter, with `device={spelled[0][1].text}`.",
        [patch for each, to in spelled for patch in rewrites.born_on(each, to)],
        message=f"Device mismatch: `{short(name)}` is on {device}, but its parameter is on {expected}.",
        site=site,
        device=device,
        expected=expected,
    )


def left_behind(program: Program) -> Finding | None:
    stepping = _stepping(program)
    stray = _stray(stepping[0]) if stepping else None
    if stepping is None or stray is None:
        return None
    (optimizer, use), (parameter, key, tensor) = stepping, stray
    device, expected = live.device(tensor), live.device(parameter)
    trail = follow(use, device)
    step = last_named(tuple(each for each in trail if each.value is optimizer) or trail[:1])
    built = (each.expr for each in trail if values.callee(each.expr) is type(optimizer))
    name, made = step.name, next(built, step.binding.target if step.binding else None)
    move = ordering.move_of(parameter, use, expected)
    loads = (call for call in program.calls("load_state_dict", use.scope) if usage.ran(call))
    load = next((call for call in loads if (on := values.receiver(call)) and _is_it(on, optimizer, trail)), None)
    if load is None and device == live.CPU and (born := _born_astray(optimizer, key, use)):
        return _own_state(born, key, use, device, expected)
    if load:
        note = (
            f"`{name}` got its state in {label(load)}, and put it beside the parameters, which were then on {device}."
        )
    elif type_name(optimizer) == "Adagrad" and made:
        note = (
            f"Adagrad makes its state as soon as it is built, in {label(made)}, when the parameters were on {device}."
        )
    else:
        note = f"`{name}` built up its state (`{key}`) in steps that ran while the parameters were on {device}."
    cause = load or (made if type_name(optimizer) == "Adagrad" else None)
    changes, advice = [], "move the state as well, right after the model."
    if move and cause:
        is_beside = cause.scope.function is move.scope.function
        early = move.at(cause.node) if is_beside and move.scope.function else outermost(cause)
        changes = ordering.reordered(move, early) if is_beside or not move.scope.function else []
        advice = (
            f"move the model before {'loading the optimizer' if load else 'building the optimizer'}."
            if changes
            else advice
        )
    if move and not changes:
        at = move if values.named(name, move) is optimizer else outermost(move)
        if values.named(name, at) is optimizer or (not name.isidentifier() and at.scope is step.expr.scope):
            advice = "reload the optimizer's state after the move: loading puts it beside the parameters."
            changes = [patches.insert_after(at.unit, at.statement, f"{name}.load_state_dict({name}.state_dict())")]
    return Finding(
        Kind.OPTIMIZER_STATE,
        name,
        cause or move or made,
        [
            note,
            f"The model moved to {expected}{f' in {label(move)}' if move else ''}; the state did not.",
        ],
        advice,
        changes,
        message=f"Device mismatch: the state of `{name}` is on {device}, but its parameters are on {expected}.",
        site=use if use.scope is program.site.scope else program.site,
        device=device,
        expected=expected,
        counterpart=Counterpart(values.unchained(move).text, expected) if move else None,
    )
