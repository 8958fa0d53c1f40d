"""What `Module.to` passes by: plain containers, tensor attributes, distributions and caches."""

import ast
from dataclasses import replace
from typing import Any

import torch

from gpukit.diagnosis import live, moves, usage, values
from gpukit.diagnosis.bindings import Binding, is_local
from gpukit.diagnosis.causes.tensors import not_moved, route
from gpukit.diagnosis.clash import Clash
from gpukit.diagnosis.findings import Finding, Kind, label, listed
from gpukit.diagnosis.holders import Holder, holder
from gpukit.diagnosis.scopes import Expr
from gpukit.diagnosis.spelling import imported
from gpukit.diagnosis.trail import Step, follow
from gpukit.diagnosis.values import value
from gpukit.diagnosis.vocabulary import LENGTHS, MOVES
from gpukit.placement.looking import attributes, is_a, is_module, is_tensor, type_name
from gpukit.source import patches
from gpukit.source.patches import Patch
from gpukit.source.units import called_name, end

_MACHINERY = ("_parameters", "_buffers", "_modules")
_ONLY = "`.to()` moves only parameters, buffers and submodules."


def missed(clash: Clash) -> Finding | None:
    return left_out(clash) if clash.device == live.CPU else None


def left_out(clash: Clash) -> Finding | None:
    trail = moves.trimmed(clash.trail)
    index = next((n for n, step in enumerate(trail) if step.holder and step.holder.is_missed), None)
    if index is None:
        return None
    step = trail[index]
    assert step.holder
    if any(is_module(leaf) or live.is_parameter(leaf) for leaf in _leaves(step.value)):
        finding = _container(step, step.holder)
    elif is_a(step.value, torch.distributions.Distribution):
        finding = _distribution(clash, index)
    else:
        finding = _tensor(clash, index)
    if finding.patches and finding.advice.startswith(("register", "keep", "make it a", "build")):
        finding = _with_siblings(clash, step, finding)
        finding = _with_owner_moved(clash, step, finding) if clash.device == live.CPU else finding
    return replace(
        finding, notes=[*finding.notes, route(clash, step.name) if finding.kind != Kind.PLAIN_CONTAINER else ""]
    )


def _leaves(held: Any, depth: int = 0) -> list[Any]:
    items = None if is_module(held) or depth > 3 else live.entries(held)
    return [held] if items is None else [leaf for each in items.values() for leaf in _leaves(each, depth + 1)]


def _with_siblings(clash: Clash, step: Step, finding: Finding) -> Finding:
    """Register the module's other stray attributes too, where its methods use them as they are."""
    assert step.holder
    owner, changes, names = step.holder.owner, list(finding.patches), []
    for name, held in list(attributes(owner).items()):
        if name == step.holder.name or name in _MACHINERY or clash.program.devices(held) != {clash.device}:
            continue
        other = holder(owner, name, step.expr)
        made = other.assignments[0] if len(other.assignments) == 1 and _first_made(other) else None
        if made is None or not _is_used_as_is(made, name):
            continue
        if is_tensor(held) and not live.is_scalar(held) and not live.tensor_field(held, "requires_grad"):
            more = _as_buffer(made, name, persistent=_may_persist(clash))
        else:
            sibling = Step(made.target, held, binding=made)
            more = list(_container(sibling, other).patches) if any(map(is_module, _leaves(held))) else []
        changes += more
        names += [made.target.text] * bool(more)
    return (
        replace(finding, advice=f"{finding.advice} The same goes for {listed(names)}.", patches=changes)
        if names
        else finding
    )


def _is_used_as_is(made: Binding, name: str) -> bool:
    unit, own = made.target.unit, made.target.scope.function
    readings = [made.target.at(each) for each in unit.index.attributes[name] if unit.function(each) is not own]
    is_moved = any(getattr(link.node, "attr", "") in MOVES for each in readings for link in usage.chain(each))
    return bool(readings) and not is_moved and not any(map(usage.needs_host, readings)) and not LENGTHS.search(name)


def _may_persist(clash: Clash) -> bool:
    """A checkpoint that was saved without a buffer must still load."""
    return not any(clash.program.mentioning("load_state_dict", clash.site.scope))


def _with_owner_moved(clash: Clash, step: Step, finding: Finding) -> Finding:
    """Registering helps only if the module is ever moved. One without weights, such as a loss, often is not."""
    assert step.holder and isinstance(step.expr.node, ast.Attribute)
    owners = [scope.locals.get(scope.receiver or "") for scope in clash.program.stack]
    if any(is_module(each) and clash.expected in clash.program.devices(each) for each in (*owners, step.holder.owner)):
        return finding
    trail = follow(step.expr.at(step.expr.node.value), clash.device)
    if any(values.destination(each.expr) or clash.expected in values.devices(each.expr) for each in trail):
        return finding
    held = [each.value for each in trail if is_module(each.value)]
    for name in ("to", "cuda"):
        for call in clash.program.calls(name, clash.site.scope):
            if (moved := values.receiver(call)) and any(value(moved) is each for each in held):
                return finding
    move = moves.plan(trail, clash.request)
    if move is None:
        return finding
    advice = f"{finding.advice} Then move the module, {move.how}."
    return replace(finding, advice=advice, patches=[*finding.patches, *move.patches])


def _first_made(holder: Holder) -> Binding | None:
    return next((each for each in reversed(holder.assignments) if each.target.scope.name == "__init__"), None)


def _container(step: Step, holder: Holder) -> Finding:
    held, made = step.value, step.binding or _first_made(holder)
    stem = "Parameter" if any(map(live.is_parameter, _leaves(held))) else "Module"
    wrapper = stem + ("Dict" if live.is_mapping(held) else "List")
    notes = [
        f"`{step.name}` is a plain {type_name(held)}, so the module does not know what is in it.",
        "`.to()` does not move those items, the optimizer does not train them, and `state_dict()` does not save them.",
    ]
    changes: list[Patch] = []
    if made and made.source and (nn := imported(made.source, torch.nn)) and _is_wrappable(held, holder, made.source):
        changes = _wrapped(made.source, held, f"{nn}.{stem}")
    origin = made.target if made else None
    return Finding(Kind.PLAIN_CONTAINER, step.name, origin, notes, f"keep them in an `nn.{wrapper}`.", changes)


def _is_wrappable(held: Any, holder: Holder, source: Expr) -> bool:
    leaves, items = _leaves(held), live.entries(held) or {}
    if not (all(is_module(each) or each is None for each in leaves) or all(map(live.is_parameter, leaves))):
        return False
    if live.is_mapping(held):
        is_name = all(
            type(key) is str and key and "." not in key and not hasattr(torch.nn.ModuleDict, key) for key in items
        )
        return is_name and f"{holder.name}.get(" not in source.unit.text
    return True


def _wrapped(source: Expr, held: Any, stem: str) -> list[Patch]:
    node, wrapper = source.node, stem + ("Dict" if live.is_mapping(held) else "List")
    nested = [
        each for each in (live.entries(held) or {}).values() if not is_module(each) and live.entries(each) is not None
    ]
    inner: list[Patch] = []
    if nested:
        written = getattr(node, "elts", None) or getattr(node, "values", None) or [getattr(node, "elt", None)]
        if None in written:
            return _wrapped_appends(source, nested, stem, wrapper)
        inner = [patch for each in written for patch in _wrapped(source.at(each), nested[0], stem)]
        if not inner or len(nested) != len(live.entries(held) or {}):
            return []
    if source.text in ("[]", "{}", "list()", "dict()"):
        return [patches.replace(source.unit, node, f"{wrapper}()")]
    is_bare = isinstance(node, ast.Tuple) and not source.text.startswith("(")
    opening, closing = patches.surround(source.unit, node, f"{wrapper}({'[' * is_bare}", f"{']' * is_bare})")
    return [opening, *inner, closing]


def _wrapped_appends(source: Expr, nested: list[Any], stem: str, wrapper: str) -> list[Patch]:
    """`self.blocks = []`, then `self.blocks.append([a, b])`."""
    assert isinstance(source.statement, ast.Assign | ast.AnnAssign)
    name = source.at(getattr(source.statement, "target", None) or source.statement.targets[0]).text  # type: ignore[union-attr]
    calls = [source.at(each) for each in source.unit.index.calls.get("append", ())]
    given = [values.arguments(call)[0] for call in calls if (on := values.receiver(call)) and on.text == name]
    inner = [patch for each in given for patch in _wrapped(each, nested[0], stem)]
    return [patches.replace(source.unit, source.node, f"{wrapper}()"), *inner] if inner and source.text == "[]" else []


def _as_buffer(made: Binding, name: str, *, persistent: bool) -> list[Patch]:
    """Turn `self.name = value` into a call of `register_buffer`."""
    statement, unit = made.target.statement, made.target.unit
    is_single = isinstance(statement, ast.AnnAssign) or len(getattr(statement, "targets", ())) == 1
    if made.source is None or made.path or made.source.node is not getattr(statement, "value", None) or not is_single:
        return []
    owner = made.target.at(getattr(made.target.node, "value", statement)).text
    first, last = unit.offset((statement.lineno, statement.col_offset)), unit.offset(end(statement))
    equals = unit.text.index("=", unit.offset(end(getattr(statement, "annotation", made.target.node))))
    after = equals + 1 + len(rest := unit.text[equals + 1 :]) - len(rest.lstrip(" "))
    closing = ")" if persistent else ", persistent=False)"
    return [Patch(unit, first, after, f'{owner}.register_buffer("{name}", '), Patch(unit, last, last, closing)]


def _tensor(clash: Clash, index: int) -> Finding:
    step = clash.trail[index]
    assert step.holder
    name, holder, made, first = step.name, step.holder, step.binding, _first_made(step.holder)
    origin = made.target if made else first.target if first else None
    notes = [f"`{name}` is an ordinary attribute" + (f", set in {label(origin)}." if origin else "."), _ONLY]

    def found(advice: str, changes: list[Patch]) -> Finding:
        return Finding(Kind.UNREGISTERED_TENSOR, name, origin, notes, advice, changes)

    if made and made.source and made.target.scope.name != "__init__":
        return _set_later(clash, index, found("", []), first)
    if made and made.source and is_tensor(step.value):
        if live.tensor_field(step.value, "grad_fn") is not None:
            notes.append("It was computed once from a parameter, and does not follow that parameter.")
            return found(
                "make it a property, so that it is computed when it is needed.", _as_property(made, holder.name, [])
            )
        if live.tensor_field(step.value, "requires_grad") and (nn := imported(made.source, torch.nn)):
            changes = patches.surround(made.source.unit, made.source.node, f"{nn}.Parameter(", ")")
            return found("register it as an `nn.Parameter`, which is moved and trained with the module.", changes)
        if changes := _as_buffer(made, holder.name, persistent=_may_persist(clash) and len(holder.assignments) == 1):
            return found("register it as a buffer, which moves with the module.", changes)
    return _at_use(clash, index, found("", []))


def _set_later(clash: Clash, index: int, finding: Finding, first: Binding | None) -> Finding:
    """A cache or a state that a method, or code outside the class, has stored."""
    step, trail = clash.trail[index], moves.trimmed(clash.trail)
    assert step.holder and step.binding
    last = trail[-1].expr
    is_stale = values.device_argument(last) is not None or not values.is_factory(last)
    is_guarded = any(isinstance(each, ast.If) for each in last.unit.ancestors(step.binding.target.node))
    move = None if is_stale and step.binding.target.scope.receiver else moves.plan(trail, clash.request)
    changes = move.patches if move and move.index > index else []
    is_cache = (is_stale or is_guarded) and is_tensor(step.value)
    if is_cache and first and (buffer := _as_buffer(first, step.holder.name, persistent=False)):
        notes = [*finding.notes, "It was stored before the module moved, and has been kept since." * is_stale]
        advice = "register it as a buffer, which moves with the module."
        return replace(finding, notes=notes, advice=advice, patches=[*buffer, *changes])
    if move and changes:
        return replace(finding, advice=f"put it on {clash.expected} {move.how}.", patches=changes)
    return _at_use(clash, index, finding)


def _at_use(clash: Clash, index: int, finding: Finding) -> Finding:
    """Move the tensor each time it is read."""
    near = clash.trail[: index + 1]
    move = moves.plan((*near[:-1], replace(near[-1], binding=None)), clash.request)
    if move is None:
        return replace(finding, advice="hold it in a buffer (`register_buffer`), which moves with the module.")
    return replace(finding, advice=f"move it where it is used, {move.how}.", patches=move.patches)


def _distribution(clash: Clash, index: int) -> Finding:
    step = clash.trail[index]
    assert step.holder
    made = step.binding
    notes = [f"`{step.name}` is a distribution: it keeps its own tensors, and draws its samples where they are.", _ONLY]
    finding = Finding(Kind.UNREGISTERED_TENSOR, step.name, made.target if made else None, notes, "")
    if made and made.source and made.target.scope.name == "__init__" and not moves.is_only_sampled(clash.trail):
        tensors = [each for each in _tensors_in(made.source) if not _is_own(each)]
        if any(map(live.is_data, map(value, _tensors_in(made.source)))) and (
            changes := _as_property(made, step.holder.name, tensors)
        ):
            return replace(
                finding, advice="build it when it is needed, from buffers that move with the module.", patches=changes
            )
    elif made and made.target.scope.name != "__init__":
        return replace(not_moved(clash), kind=finding.kind, name=step.name, notes=notes)
    drawn = max(
        (n for n, each in enumerate(clash.trail[:index]) if "sample" in called_name(each.expr.node)), default=None
    )
    if drawn is None and made and made.source and isinstance(made.source.node, ast.Name):
        # It was handed in, so the place to change is where it was built.
        built = not_moved(clash)
        if built.patches and all(patch.text.startswith(", device=") for patch in built.patches):
            return replace(finding, advice=f"build it from tensors on {clash.expected}.", patches=built.patches)
    if drawn is None:
        return replace(finding, advice=f"build it from tensors that are on {clash.expected}.")
    return _at_use(clash, drawn, finding)


def _tensors_in(call: Expr) -> list[Expr]:
    """The tensor arguments of a distribution, and of the distributions within it."""
    if not isinstance(call.node, ast.Call) or not live.package(values.callee(call)).startswith("torch.distributions"):
        return [call] if live.is_data(value(call)) else []
    return [found for each in values.arguments(call) for found in _tensors_in(each)]


def _is_own(expr: Expr) -> bool:
    """Whether an expression reads only the module and globals, and so can be read in any method."""
    names = {node.id for node in ast.walk(expr.node) if isinstance(node, ast.Name)}
    return expr.scope.receiver in names and not any(
        is_local(name, expr.scope) for name in names - {expr.scope.receiver}
    )


def _as_property(made: Binding, name: str, tensors: list[Expr]) -> list[Patch]:
    """Replace an assignment in `__init__` by a property, and the given tensors in it by buffers."""
    source, scope = made.source, made.target.scope
    assert source and scope.function
    unit, own, text, lines = source.unit, scope.receiver, source.unit.source(source.node), []
    for number, tensor in enumerate(tensors):
        parent, call = tensor.parent, tensor.parent
        role = getattr(parent, "arg", None) or _parameter_name(tensor.at(call), tensor.node) if call else ""
        buffer = f"{name}_{role or number}"
        lines.append(f'{own}.register_buffer("{buffer}", {tensor.text}, persistent=False)')
        text = text.replace(unit.source(tensor.node), f"{own}.{buffer}", 1)
    tree = ast.parse(f"({text})")
    if any(isinstance(n, ast.Name) and n.id != own and is_local(n.id, scope) for n in ast.walk(tree)):
        return []
    if sum(isinstance(each.ctx, ast.Store) for each in unit.index.attributes[name]) > 1:
        return []
    statement = made.target.statement
    gap = "\n" + patches.indent(unit, statement)
    first = patches.replace(unit, statement, gap.join(lines)) if lines else patches.delete(unit, statement)
    return [first, patches.add_method(unit, scope.function, "@property", f"def {name}({own}):", f"\treturn {text}")]


def _parameter_name(call: Expr, argument: ast.AST) -> str:
    code = getattr(live.attribute(values.callee(call), "__init__"), "__code__", None)
    given = getattr(call.node, "args", [])
    return str(code.co_varnames[given.index(argument) + 1]) if code and argument in given else ""
