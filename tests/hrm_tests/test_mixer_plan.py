"""The plan of a block that mixes its tokens with an MLP, in place of attention."""

import pytest

import hrm
from hrm.tiers.workload import Workload
from tests.hrm_tests.test_fusion import spills

BLOCKS = 42


def plan_for(positions=97, hidden=512, dtype="bfloat16", budget=232_448):
    sizes = 4 * (positions or 1), hidden, 1536
    workload = Workload(*sizes, dtype, BLOCKS, 0, 0, positions, mixer_intermediate=512)
    return hrm.MemoryTierManager(budget).plan(workload)


def launches(plan):
    return {e.name: e.trips for e in plan.manager.events if e.kind == "alloc_sram" and e.trips}


def test_the_published_block_is_three_launches():
    plan = plan_for()
    assert launches(plan) == dict.fromkeys(["L.mixer", "L.gemm+swiglu", "L.gemm+norm"], BLOCKS)
    assert (spills(plan), plan.L.fusion.qkv, plan.L.fusion.attention) == ({}, None, None)


def test_in_float32_only_the_feature_mlp_has_row_kernels():
    assert launches(plan_for(dtype="float32")) == {"L.norm": BLOCKS, "L.swiglu": BLOCKS}


@pytest.mark.parametrize(
    ("changes", "stages", "reason"),
    [
        ({"positions": 128}, 2, "Smaller: with 4 stages"),
        ({"positions": 916}, None, "916 positions, and registers hold 128"),
        ({"hidden": 192}, None, "192 features, and tiles need a multiple of 128"),
        ({"budget": 150_000}, None, "there are 150,000"),
    ],
)
def test_a_mixer_that_does_not_fit_spills_and_says_why(changes, stages, reason):
    plan = plan_for(**changes)
    assert plan.L.fusion.mixer == stages
    assert reason in spills(plan)["L.mixer"]


def test_a_mixer_needs_its_positions():
    with pytest.raises(ValueError, match="Give the positions"):
        plan_for(positions=None)
