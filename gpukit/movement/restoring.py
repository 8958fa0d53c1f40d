"""Putting a checkpoint back into live objects. All of it is checked before any of it is changed."""

import copy
from collections import UserList, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from functools import partial
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import nn

from gpukit.movement.mover import Mover, Resident
from gpukit.movement.nests import is_record, set_attribute
from gpukit.movement.optimizers import settle_counters
from gpukit.movement.snapshot import fields_of, has_state
from gpukit.movement.wrappers import fitted_state
from gpukit.placement.looking import type_name
from gpukit.placement.walker import walk

_SHOWN_KEYS = 5


class Misfit(Exception):
    """The checkpoint is not one of these objects."""


class Restoration:
    """`plan` gathers `steps`, which change the live objects, and lists the `residents` among those."""

    def __init__(self, device: torch.device) -> None:
        self.steps: list[Callable[[], object]] = []
        self.residents: list[Resident] = []
        self._mover = Mover(device)

    def plan(self, live: Any, saved: Any, path: str) -> Any:
        """Return what belongs in `live`'s place: itself where it can be restored, else the saved value."""
        if isinstance(live, nn.Module):
            self._module(live, saved, path)
        elif isinstance(live, torch.optim.Optimizer):
            _check_optimizer(live, saved, path)
            self.residents.append(live)
            self.steps.append(partial(_load_optimizer, live, saved))
        elif has_state(live):
            _check_state(live, saved, path)
            self.steps.append(partial(live.load_state_dict, saved))
        elif isinstance(live, torch.Generator):
            try:
                torch.Generator(live.device).set_state(saved)
            except (TypeError, RuntimeError):
                raise Misfit(f"`{path}` is a {live.device.type} generator, but the file has {_what(saved)}.") from None
            self.steps.append(partial(live.set_state, saved))
        elif isinstance(live, torch.Tensor):
            if not isinstance(saved, torch.Tensor) or saved.shape != live.shape:
                raise Misfit(f"`{path}` is {_what(live)}, but the file has {_what(saved)}.")
            self.steps.append(partial(_copy, live, saved))
        elif isinstance(live, Mapping) or is_record(type(live)):
            return self._named(live, saved, path)
        elif isinstance(live, list | tuple | deque | UserList):
            return self._sequence(live, saved, path)
        else:
            return self._value(live, saved)
        return live

    def contents(self, live: Any, saved: Any, restored: Any) -> Any:
        """The whole checkpoint, for the caller: what was restored, and beside it what `live` did not ask for."""
        if isinstance(live, Mapping) and not has_state(live):
            return {key: restored[key] if key in restored else self._mover.rebuild(saved[key]) for key in saved}
        return restored

    def _value(self, live: Any, saved: Any) -> Any:
        kind: Any = type(live)
        if isinstance(live, np.ndarray) and isinstance(saved, torch.Tensor):
            return saved.numpy(force=True)
        if isinstance(live, PurePath | str | int | float | np.generic | frozenset) and _saved_as(live) is type(saved):
            return kind(saved)
        return self._mover.rebuild(saved)

    def _named(self, live: Any, saved: Any, path: str) -> Any:
        is_mapping = isinstance(live, Mapping)
        held = dict(live.items()) if is_mapping else fields_of(live)
        if not isinstance(saved, Mapping):
            raise Misfit(f"`{path}` is of type {type_name(live)}, but the file has {_what(saved)}.")
        if missing := [key for key in held if key not in saved]:
            raise Misfit(f"the file has no {_some(missing)} for `{path}`; it has {_what(saved)}.")
        values = {
            key: self.plan(value, saved[key], f"{path}[{key!r}]".replace("'", '"') if is_mapping else f"{path}.{key}")
            for key, value in held.items()
        }
        if is_mapping and not _holds_state(live):  # such as a history, which has grown since it was empty
            values |= {key: self._mover.rebuild(value) for key, value in saved.items() if key not in held}
        if is_mapping and not isinstance(live, MutableMapping):
            return values
        store = live.__setitem__ if is_mapping else partial(set_attribute, live)
        self.steps += [partial(store, key, value) for key, value in values.items()]
        return live

    def _sequence(self, live: Any, saved: Any, path: str) -> Any:
        is_sequence = isinstance(saved, list | tuple)
        if is_sequence and len(live) == len(saved):
            items = [self.plan(item, saved[index], f"{path}[{index}]") for index, item in enumerate(live)]
        elif is_sequence and not _holds_state(live) and not hasattr(live, "_fields"):
            items = list(self._mover.rebuild(saved))
        else:
            raise Misfit(f"`{path}` has {len(live)} items, but the file has {_what(saved)}.")
        if isinstance(live, tuple):
            return type(live)._make(items) if hasattr(live, "_make") else type(live)(items)
        self.steps += [live.clear, partial(live.extend, items)]
        return live

    def _module(self, module: nn.Module, saved: Any, path: str) -> None:
        if not isinstance(saved, Mapping) or not all(isinstance(key, str) for key in saved):
            raise Misfit(f"`{path}` is a module, but the file has {_what(saved)}.")
        if any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
            raise Misfit(f"`{path}` is on the meta device, which holds no values. Call its `to_empty` first.")
        state = fitted_state(module, saved)
        if (differences := _differences(module.state_dict(), state)) and not _adapts(module, state):
            nested = [key for key, value in saved.items() if isinstance(value, Mapping)]
            hint = f" If the model is under {nested[0]!r}, pass `into={{{nested[0]!r}: model}}`." if nested else ""
            raise Misfit(f"`{path}` is not the model that was saved: {'; '.join(differences)}.{hint}")
        self.residents.append(module)
        self.steps.append(partial(module.load_state_dict, state))


def _saved_as(value: Any) -> type:
    if isinstance(value, np.generic):
        return type(value.item())
    stored = {PurePath: str, frozenset: set, bool: bool, str: str, int: int, float: float}
    return next(plain for kind, plain in stored.items() if isinstance(value, kind))


def _holds_state(nest: object) -> bool:
    outline = walk({"": nest}, outline=True).outline
    return any(has_state(found.value) or isinstance(found.value, nn.Parameter | torch.Generator) for found in outline)


def _copy(live: torch.Tensor, saved: torch.Tensor) -> None:
    with torch.no_grad():
        live.copy_(saved)


def _differences(live: Mapping[str, Any], saved: Mapping[str, Any]) -> list[str]:
    found = []
    if missing := [key for key in live if key not in saved]:
        found.append(f"the file lacks {_some(missing)}")
    if extra := [key for key in saved if key not in live]:
        found.append(f"the file also has {_some(extra)}")
    for key, value in live.items():
        sized = key in saved and isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
        if sized and getattr(saved[key], "shape", None) != value.shape:
            found.append(f"{key!r} is {_what(value)}, but in the file {_what(saved[key])}")
    return found[:_SHOWN_KEYS]


def _adapts(module: nn.Module, state: Mapping[str, Any]) -> bool:
    """Layers may convert an older layout as they load. Only a trial, undone afterwards, can tell."""
    before: Any = module.state_dict()
    for key, value in before.items():
        if isinstance(value, torch.Tensor):
            if nn.parameter.is_lazy(value):
                return False
            before[key] = value.to("cpu", copy=True)
    try:
        module.load_state_dict(state)
    except (RuntimeError, KeyError, TypeError):
        return False
    finally:
        module.load_state_dict(before)
    return True


def _check_state(live: Any, saved: Any, path: str) -> None:
    # A scheduler's `load_state_dict` takes any dict without a word, and a disabled scaler's state is empty.
    own = live.state_dict()
    if isinstance(own, Mapping) and own:
        fits = isinstance(saved, Mapping) and bool(own.keys() & saved.keys())
        if fits and isinstance(live, torch.optim.lr_scheduler.LRScheduler):
            settings = [{key for key in state if not str(key).startswith("_")} for state in (own, saved)]
            fits = settings[0] <= settings[1] or settings[1] <= settings[0]
        if not fits:
            raise Misfit(f"`{path}` is of type {type_name(live)}, but the file has {_what(saved)}.")


def _check_optimizer(optimizer: torch.optim.Optimizer, saved: Any, path: str) -> None:
    if not isinstance(saved, Mapping) or not {"state", "param_groups"} <= saved.keys():
        raise Misfit(f"`{path}` is an optimizer, but the file has {_what(saved)}.")
    sizes = [[len(group["params"]) for group in groups] for groups in (optimizer.param_groups, saved["param_groups"])]
    if sizes[0] != sizes[1]:
        raise Misfit(f"`{path}` has groups of {sizes[0]} parameters, but the saved optimizer had {sizes[1]}.")
    # Switches come and go between versions of PyTorch; the numeric settings tell one algorithm from another.
    settings = [name for name, value in optimizer.defaults.items() if not isinstance(value, bool | None)]
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        if missing := [name for name in settings if name not in saved_group]:
            raise Misfit(
                f"`{path}` is of type {type_name(optimizer)}, but the saved optimizer was another kind: "
                f"it has no {_some(missing)}."
            )
        for parameter, number in zip(group["params"], saved_group["params"], strict=True):
            for name in ("exp_avg", "momentum_buffer", "square_avg", "sum"):
                value = saved["state"].get(number, {}).get(name)
                if isinstance(value, torch.Tensor) and value.shape != parameter.shape:
                    raise Misfit(f"`{path}` trains {_what(parameter)}, but its saved {name!r} is {_what(value)}.")


def _load_optimizer(optimizer: torch.optim.Optimizer, saved: Any) -> None:
    optimizer.load_state_dict(copy.copy(saved))
    # PyTorch casts all state to the parameter's dtype, which would change these scalars and the steps after.
    for group, saved_group in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        for parameter, number in zip(group["params"], saved_group["params"], strict=True):
            for name in ("mu_product", "eta", "mu"):
                if isinstance(value := saved["state"].get(number, {}).get(name), torch.Tensor):
                    optimizer.state[parameter][name] = value.to(parameter.device)
    settle_counters(optimizer)


def _some(keys: Iterable[object]) -> str:
    names = [repr(key)[:80] for key in keys]
    more = len(names) - _SHOWN_KEYS
    return ", ".join(names[:_SHOWN_KEYS]) + (f" and {more} more" if more > 0 else "")


def _what(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return f"a tensor of shape {list(value.shape)}"
    if isinstance(value, Mapping):
        return f"a dict with {_some(value)}" if value else "an empty dict"
    return f"a {type_name(value)} of {len(value)}" if isinstance(value, list | tuple) else f"one {type_name(value)}"
