"""PyTorch's own OpInfo samples, with one operand at a time left on the CPU.

    python -m tests.simulator.opinfo OUT.json

records what this process's "cuda" does: the real thing or nullcuda if there is one, and the simulator otherwise.
"""

import contextlib
import itertools
import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import gpukit
from tests.simulator.forking import in_child
from tests.simulator.sampling import sample as seeded_sample

SAMPLES_PER_OPERATOR = 8


def cuda_hidden():
    """Both sides then get the same samples, and CUDA is not started before a fork."""
    return mock.patch.multiple(torch.cuda, is_available=lambda: False, device_count=lambda: 0)


# Importing PyTorch's test support would also freeze torch.backends' flags for every other test.
with cuda_hidden(), mock.patch("torch.backends.disable_global_flags"):
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_modules import module_db  # noqa: F401


def label(op):
    return f"{op.name}.{op.variant_test_name}".rstrip(".")


def common_dtype(op):
    both = set(op.supported_dtypes("cpu")) & set(op.supported_dtypes("cuda"))
    return next((dtype for dtype in (torch.float32, torch.int64, torch.complex64, torch.bool) if dtype in both), None)


def spread(samples, count):
    samples = list(itertools.islice(samples, 200))
    return samples[:: -(-len(samples) // count) or 1]


def samples_of(op):
    """Each sample as (args, kwargs), on the CPU."""
    if (dtype := common_dtype(op)) is None:
        return []
    torch.manual_seed(0)
    with cuda_hidden():
        samples = spread(op.sample_inputs("cpu", dtype), SAMPLES_PER_OPERATOR)
    samples = [sample for sample in samples if sample.kwargs.get("driver") in (None, "gels")]  # CUDA's only one
    return [((sample.input, *sample.args), sample.kwargs) for sample in samples]


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def moved(sample, stay=None):
    """The sample on cuda, but for the tensor at position `stay`."""
    positions = itertools.count()
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.clone() if next(positions) == stay else t.cuda(), sample)
    return args, {key: "cuda" if key == "device" and value else value for key, value in kwargs.items()}


def _outcome(function, sample, stay):
    try:
        args, kwargs = moved(sample, stay)
        return ["ok", " ".join(str(tensor.device) for tensor in tensors(function(*args, **kwargs)))]
    except Exception as error:
        return [type(error).__name__, str(error).partition("\n")[0]]


def _outcomes(op, simulated):
    found = {}
    samples = samples_of(op)
    with gpukit.simulate() if simulated else contextlib.nullcontext(), warnings.catch_warnings(action="ignore"):
        for variant, function in (("", op.op), ("_", op.inplace_variant)):
            for number, sample in enumerate(samples if function else []):
                count = len(tensors(sample))
                for stay in [None, *range(min(count, 6))] if count > 1 else []:
                    found[f"{label(op)}{variant}/{number}/{stay}"] = _outcome(function, sample, stay)
    return found


def record(simulated):
    """{"operator/sample/position left on the CPU": [outcome, message or result devices]}"""
    found = {}
    for op in seeded_sample(op_db, 0.08):
        outcomes = _outcomes(op, True) if simulated else in_child(lambda op=op: _outcomes(op, False))
        found |= {f"{label(op)}/crash/None": ["crash", outcomes["crash"]]} if "crash" in outcomes else outcomes
    return found


def compare(cuda, simulator):
    """Rows (case, CUDA's outcome, the simulator's) for the mixed calls that nullcuda can decide.

    It cannot decide a call that fails even with every operand moved, unless leaving one behind cures it.
    """
    return [
        (case, outcome, simulator.get(case, ["crash", ""]))
        for case, outcome in cuda.items()
        if not case.endswith("/None") and "ok" in (outcome[0], cuda[case.rpartition("/")[0] + "/None"][0])
    ]


if __name__ == "__main__":
    has_cuda = in_child(torch.cuda.is_available)  # asking here would spoil CUDA for the children
    Path(sys.argv[1]).write_text(json.dumps(record(simulated=not has_cuda)))
