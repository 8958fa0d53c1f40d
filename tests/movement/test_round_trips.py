"""Random nests through `to`, `save` and `load`."""

from typing import NamedTuple

import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import gpukit
from tests.movement.support import NESTS, devices, members

quick = settings(
    max_examples=120, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64)


class Recipe(NamedTuple):
    dtype: torch.dtype
    shape: list
    flipped: bool


atoms = (
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("aé\0\n字") | st.binary(max_size=3)
)
tensors = st.builds(Recipe, st.sampled_from(DTYPES), st.lists(st.integers(0, 3), max_size=3), st.booleans())
plans = st.recursive(
    tensors | atoms, lambda inner: st.tuples(st.sampled_from(list(NESTS)), inner, inner), max_leaves=12
)


def build(plan, start=1):
    if isinstance(plan, Recipe):
        tensor = (torch.arange(torch.Size(plan.shape).numel()) + start).to(plan.dtype).view(plan.shape)
        return tensor.transpose(0, -1) if plan.flipped else tensor
    if isinstance(plan, tuple):
        return NESTS[plan[0]](build(plan[1], start), build(plan[2], start))
    return plan


def outline(nest, plan, types=True):
    if isinstance(plan, Recipe):
        return nest.dtype, nest.shape, nest.tolist()
    if isinstance(plan, tuple):
        return types and type(nest), [outline(*pair, types) for pair in zip(members(nest), plan[1:], strict=True)]
    return type(nest), nest


@quick
@given(plans)
@example(b"")
def test_a_nest_survives_the_whole_journey(tmp_path, plan):
    plan = ("list", Recipe(torch.float32, [2], False), plan)
    path, nest = tmp_path / "nest.pt", build(plan)
    expected = outline(nest, plan)
    with gpukit.simulate():
        moved = gpukit.to(nest, "cuda")
        assert (devices(moved), devices(nest)) == ({"cuda:0"}, {"cpu"})
        assert outline(moved, plan) == outline(gpukit.to(moved, "cpu"), plan) == outline(nest, plan) == expected
        gpukit.save(moved, path)
        loaded = gpukit.load(path, "cuda")
        assert devices(loaded) == {"cuda:0"} and outline(loaded, plan, False) == outline(nest, plan, False)
    assert outline(torch.load(path, weights_only=True), plan, False) == outline(nest, plan, False)
    blank = build(plan, start=7)
    gpukit.load(path, into=blank)
    assert outline(blank, plan) == expected
