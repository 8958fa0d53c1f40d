"""What the simulator cannot do: each passes through with one warning, or raises an error that says so."""

import functools
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gpukit.simulator.patches import Patches
from gpukit.simulator.tags import gpu_of, storage_of, tag, tensors_in

_PLUMBING = (str(Path(__file__).parent), torch.overrides.__file__)
_warned: set[str] = set()


def _warn_once(text: str) -> None:
    if text not in _warned:
        _warned.add(text)
        warnings.warn(f"gpukit: {text}", UserWarning, stacklevel=4)


def _refuse(what: str, advice: str) -> Callable[..., Any]:
    def refuse(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        raise NotImplementedError(f"{what} cannot run on gpukit's simulated GPU. {advice}")

    return refuse


def _compile(original: Any, model: Any = None, **options: Any) -> Any:
    if model is None:
        return functools.partial(torch.compile, **options)
    if sys._getframe(2).f_globals.get("__name__", "").startswith("torch._higher_order_ops"):
        return model  # torch.cond and its like compile on the user's behalf
    _warn_once("torch.compile does nothing on the simulated GPU; the code runs uncompiled.")
    return model


def _call_script(original: Any, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript runs its operators in C++, unseen. Its results go where its inputs or weights are."""
    __tracebackhide__ = True
    inputs = list(tensors_in((args, kwargs)))
    gpu = next(filter(None, map(gpu_of, inputs)), None)
    with torch._C.DisableTorchFunction():
        result = original(script, *args, **kwargs)
    if gpu:
        _warn_once("devices are not checked inside TorchScript on the simulated GPU.")
        on_host = {id(storage_of(tensor)) for tensor in inputs if not gpu_of(tensor)}
        tag([tensor for tensor in tensors_in(result) if id(storage_of(tensor)) not in on_host], gpu)
    return result


def _init_process_group(original: Any, backend: Any = None, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if "nccl" in str(backend).lower():
        _refuse("NCCL", 'Use backend="gloo".')()
    return original(backend or "gloo", *args, **kwargs)


def _show_warning(original: Any, message: warnings.WarningMessage) -> None:
    """PyTorch blames its caller for a warning, and that is now the simulator. Blame the simulator's caller."""
    if message.filename.startswith(_PLUMBING):
        frame: Any = sys._getframe()
        while frame.f_back and (frame.f_code.co_filename, frame.f_lineno) != (message.filename, message.lineno):
            frame = frame.f_back
        while frame.f_back and frame.f_code.co_filename.startswith(_PLUMBING):
            through_python = frame.f_code.co_filename == torch.overrides.__file__
            frame = frame.f_back.f_back or frame.f_back if through_python else frame.f_back
        message.filename, message.lineno = frame.f_code.co_filename, frame.f_lineno
    original(message)


def install(patches: Patches) -> None:
    patches.on_undo(_warned.clear)
    patches.wrap(torch, "compile", _compile)
    patches.wrap(torch._C.ScriptFunction, "__call__", _call_script)
    patches.wrap(torch._C.ScriptMethod, "__call__", _call_script)
    for name in ("export", "export_for_training", "draft_export"):
        if hasattr(torch.export, name):
            patches.wrap(
                torch.export, name, _refuse("torch.export", "Turn the simulation off and export from the CPU.")
            )
    no_graphs = _refuse("A CUDA graph", "Call the code directly.")
    patches.set(torch.cuda.CUDAGraph, "__new__", staticmethod(no_graphs))
    patches.wrap(torch.cuda, "make_graphed_callables", no_graphs)
    if torch.distributed.is_available():
        patches.wrap(torch.distributed, "init_process_group", _init_process_group)
    patches.wrap(warnings, "_showwarnmsg", _show_warning)
