"""The two tables of what PyTorch does on CUDA, and how to try a row.

    tests/nullcuda/run.sh VENV -m tests.simulator.table            check both against the CUDA build
    tests/nullcuda/run.sh VENV -m tests.simulator.table --record   fill in the outcomes of probes.jsonl

Without run.sh, on a real GPU, the first checks the rules with their computed values.

A rule (cuda_rules.json) states a pattern for the message and asserts on its own results; `since` gives the
pattern for a later release that words it otherwise.
A probe (probes.jsonl) is a snippet whose recorded outcome is exact: the message's first line, or a description of
its last value. Each was recorded on nullcuda, with torch 2.14. To add one, append a line without an outcome and record.
"""

import ast
import copy
import io
import json
import os
import pickle
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import torch

from tests.simulator.forking import in_child
from tests.simulator.sampling import sample

RULES_FILE, PROBES_FILE = (Path(__file__).with_name(name) for name in ("cuda_rules.json", "probes.jsonl"))
RULES = json.loads(RULES_FILE.read_text(encoding="utf-8"))
PROBES = [json.loads(line) for line in PROBES_FILE.read_text(encoding="utf-8").splitlines()]
NULLCUDA = "NULLCUDA" in os.environ
RECORDED_ON = "2.14."

_VALUE_ASSERT = re.compile(r"^(\s*)assert .*(\.tolist\(\)|\.item\(\)|bool\(r\)).*$", re.MULTILINE)
# What depends on the card, or is advice that changes between releases.
_VARYING = re.compile(
    r"(?<=Tried to allocate).*|(?<=' backend\.).*|(?<=for NumPy arrays).*|(?<=FAILED at ).*(?=, please)"
)


def _reloaded(value, **options):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False, **options)


def _names():
    """What snippets may use: g() and c() are ones on the GPU and the CPU, gi() and ci() are indices."""
    return {
        "torch": torch, "np": np, "nn": torch.nn, "F": torch.nn.functional, "copy": copy, "pickle": pickle,
        "rnn": torch.nn.utils.rnn, "data": torch.utils.data, "D": torch.distributions, "reloaded": _reloaded,
        "c": lambda *shape, **options: torch.ones(shape, **options),
        "g": lambda *shape, requires_grad=False: torch.ones(shape).cuda().requires_grad_(requires_grad),
        "g1": lambda *shape: torch.ones(shape).to("cuda:1"),
        "ci": lambda *values: torch.tensor(values),
        "gi": lambda *values: torch.tensor(values).cuda(),
    }  # fmt: skip


def describe(value):
    """A result without its computed values."""
    if isinstance(value, torch.Tensor):
        return f"{value.device} {str(value.dtype).removeprefix('torch.')}"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(describe, value))})"
    return (
        repr(value) if isinstance(value, bool | int | str | torch.device | torch.dtype | None) else type(value).__name__
    )


def attempt(code):
    """(the exception's class or "ok", its message or a description of the last expression)"""
    names, tree = _names(), ast.parse(code)
    last = ast.Expression(tree.body.pop().value if isinstance(tree.body[-1], ast.Expr) else ast.Constant(None))
    try:
        with warnings.catch_warnings(action="ignore"):
            exec(compile(tree, "<snippet>", "exec"), names)
            return "ok", describe(eval(compile(ast.fix_missing_locations(last), "<snippet>", "eval"), names))
    except Exception as error:
        return type(error).__name__, str(error)
    finally:
        if "use_deterministic" in code:
            torch.use_deterministic_algorithms(False)


def rule_failure(rule):
    outcome, text = attempt(_VALUE_ASSERT.sub(r"\1pass", rule["code"]) if NULLCUDA else rule["code"])
    patterns = [rule["message"], *(new for since, new in rule.get("since", {}).items() if torch.__version__ >= since)]
    wanted = (
        rule["outcome"] if hasattr(torch, "AcceleratorError") else rule["outcome"].replace("Accelerator", "Runtime")
    )
    return None if outcome == wanted and re.search(patterns[-1] or "", text) else f"{outcome}: {text}"


def probe_outcome(code):
    outcome, text = attempt(code)
    lines = text.strip().splitlines() or [""]
    return f"{outcome}: {_VARYING.sub('', lines[0])}"


def _on_cuda(code, gpus, job):
    def prepared():
        os.environ["NULLCUDA_GPUS"] = str(gpus)
        if "memory" in code.replace("pin_memory", ""):
            os.environ.pop("PYTORCH_NO_CUDA_MEMORY_CACHING", None)
        return job() if torch.cuda.device_count() >= gpus else "skipped"

    return in_child(prepared)


def main():
    import torch._dynamo

    if "--record" in sys.argv:
        for probe in PROBES:
            if "outcome" not in probe:
                probe["outcome"] = _on_cuda(probe["code"], 2, lambda probe=probe: probe_outcome(probe["code"]))
        PROBES_FILE.write_text("".join(json.dumps(probe) + "\n" for probe in PROBES), encoding="utf-8")
        return 0
    results = [(r["id"], None, _on_cuda(r["code"], r["gpus"], lambda r=r: rule_failure(r))) for r in RULES]
    if NULLCUDA and torch.__version__.startswith(RECORDED_ON):  # exact wording belongs to one release and one card
        for p in sample(PROBES, 0.08):
            results.append((p["code"], p["outcome"], _on_cuda(p["code"], 2, lambda p=p: probe_outcome(p["code"]))))
    tried = [row for row in results if row[2] != "skipped"]
    wrong = [row for row in tried if row[1] != row[2]]
    for name, wanted, got in wrong:
        print(f"{name}\n  wanted {wanted}\n  got    {got}")
    print(f"{len(tried) - len(wrong)}/{len(tried)} rows agree with torch {torch.__version__} on CUDA")
    return bool(wrong or not tried)


if __name__ == "__main__":
    sys.exit(main())
