"""What a Mac's GPU cannot do, though CUDA and the CPU can."""

import ast
import re
from typing import Any

import torch

from gpukit.diagnosis import live, rewrites, values
from gpukit.diagnosis.findings import Finding, Kind, label, short
from gpukit.diagnosis.scopes import Expr, Program
from gpukit.diagnosis.trail import follow
from gpukit.placement import looking
from gpukit.source import patches
from gpukit.source.patches import Patch
from gpukit.source.units import called_name, keyword

FALLBACK = (
    'restart Python, and run `import os; os.environ["PYTORCH_ENABLE_MPS_FALLBACK"] = "1"` before `import torch`. '
    "PyTorch then runs such operators on the CPU, which is slower."
)
_MPS = "mps:0"
_FROM_DATA = ("tensor", "as_tensor", "asarray")


def operator(program: Program, message: str) -> Finding | None:
    site, named = program.site, re.search(r"operator '(?:aten::)?([\w:.]+)'", message)
    if named is None:
        return None
    text = f"`{short(site.text)}` needs the operator `{named[1]}`, which this PyTorch lacks on a Mac's GPU."
    if "c10d::" in named[1]:  # distributed operators have no fallback
        return Finding(Kind.MPS_OPERATOR, site.text, site, [], "do this on the CPU.", (), text, site, _MPS)
    note = "You can also do this one step on the CPU, with `.cpu()`, and move its result back."
    return Finding(Kind.MPS_OPERATOR, site.text, site, [note], FALLBACK, (), text, site, _MPS)


def float64(program: Program, message: str) -> Finding | None:
    site = program.site
    if not isinstance(site.node, ast.Call):
        return None
    is_move = values.destination(site) == _MPS
    is_made = called_name(site.node) in _FROM_DATA and not values.entered(site)
    source = values.receiver(site) if is_move else next(iter(values.arguments(site)), None) if is_made else None
    names_dtype = any(type(values.value(each)) is torch.dtype for each in values.arguments(site))
    advice = "use float32 there, which keeps about 7 digits instead of 16. To keep all 16, do this work on the CPU."
    if source is None or names_dtype:
        text = f"`{short(site.text)}` needs a float64 tensor on a Mac's GPU, which has no float64."
        return Finding(Kind.MPS_FLOAT64, site.text, site, [], advice, (), text, site, _MPS)
    held = values.value(source)
    part = next((each for each in program.tensors(held) if looking.facts(each.value).dtype == torch.float64), None)
    is_wide = part is not None or live.tensor_field(held, "dtype") == torch.float64
    name = source.text + ("".join(part.steps) if part and looking.is_module(held) else "")
    made = follow(source, live.CPU)[-1].expr
    is_numpy = _is_array(held) or (called_name(made.node) == "from_numpy" and _is_array(_first_argument(made)))
    notes = [f"It comes from NumPy, in {label(made)}, where float64 is the default." if is_numpy else ""]
    changes: list[Patch] = []
    if is_move and is_wide and called_name(site.node) == "to":
        changes = patches.append(site.unit, source.node, ".float()")
    elif is_made and (is_wide or _is_array(held)) and not keyword(site.node, "dtype"):
        changes = patches.set_keyword(site.unit, site.node, "dtype", f"{rewrites.torch_name(site)}.float32")
    text = f"`{short(name)}` is float64, and a Mac's GPU has no float64."
    return Finding(Kind.MPS_FLOAT64, name, made, notes, advice, changes, text, source, live.CPU, _MPS)


def _first_argument(call: Expr) -> Any:
    return next(map(values.value, values.arguments(call)), None)


def _is_array(held: Any) -> bool:
    """Whether this is NumPy's array of float64."""
    is_array = (looking.home(type(held)), looking.type_name(held)) == ("numpy", "ndarray")
    return held.dtype == "float64" if is_array else False
