"""The tier manager: its plans reach the kernels, and its arithmetic is the compiler's."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hrm.tiers.events import TierStats
from hrm.tiers.memory import MemoryTierManager
from hrm.tiers.workload import Workload
from pallas_kernels import Tier
from pallas_kernels.rowwise.tiling import Tiling
from tests.pallas_kernels_tests.test_fused import norm, swiglu
from tests.products import GPU, INTERPRETER, compilers_smem, context_of, error, kernels, operand

pytestmark = pytest.mark.unoptimised

WORKLOAD = Workload(12, 512, 256, jnp.float32, l_blocks=4, h_blocks=2, handovers=3)

# Budgets at the thresholds of the norm, whose gradient has four blocks with rows of 2 KiB.
SPILLS = {
    66_576: Tiling(Tier.L, rows=4, stages=2),
    66_575: Tiling(Tier.L, rows=4),
    33_799: Tiling(Tier.L, rows=2),
    17_415: Tiling(Tier.L),
    9_223: Tiling(Tier.H),
}


def make_plan(budget=232_448, routing="split", implementation="mosaic_gpu"):
    return MemoryTierManager(budget).plan(WORKLOAD, routing, implementation)


def segment(plan, x):
    for level in plan.L, plan.H:
        x = level.run(lambda kernels, x: kernels.plan.swiglu(kernels.plan.norm(x, x, 1e-5)), x)
        x = plan.hand_over(jnp.tile(x, 2))
    return x


def lowered(plan):
    traced = jax.jit(functools.partial(segment, plan)).trace(jnp.ones((12, 512)))
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("routing", "expected"),
    [
        ("split", {"rms_norm_l", "swiglu_l", "rms_norm_h", "swiglu_h", "transfer_l"}),
        ("L", {"rms_norm_l", "swiglu_l"}),
        ("H", {"rms_norm_h", "swiglu_h"}),
    ],
)
def test_routing_picks_the_kernels(routing, expected):
    names = kernels(functools.partial(segment, make_plan(routing=routing)), jnp.ones((12, 512)))
    assert {name.removeprefix("flyte_") for name in names} == expected


def variations(plan):
    """Yields a plan for each field that a plan has, with that one changed."""
    replace = dataclasses.replace
    for tiling in (
        Tiling(Tier.H),
        Tiling(Tier.L, rows=8, stages=2),
        Tiling(Tier.L, rows=4, stages=3),
    ):
        yield replace(plan, handover_tiling=tiling)
        yield replace(plan, L=replace(plan.L, norm_tiling=tiling))
        yield replace(plan, L=replace(plan.L, swiglu_tiling=tiling))
    yield replace(plan, H=plan.L)
    yield replace(plan, L=replace(plan.L, implementation="xla"))


@pytest.mark.lowering
def test_every_field_reaches_a_launch():
    plan = make_plan()
    assert plan.L.norm_tiling == plan.L.swiglu_tiling == Tiling(Tier.L, rows=4, stages=2)
    plans = [plan, *variations(plan)]
    assert len(set(plans)) == len(set(map(lowered, plans))) == 12


@pytest.mark.parametrize(
    ("routing", "scopes"), [("split", ["sram", "dram"]), ("L", ["sram"] * 2), ("H", ["dram"] * 2)]
)
def test_each_level_runs_in_the_context_of_its_tier(routing, scopes):
    plan = make_plan(routing=routing, implementation="xla")

    def levels(x):
        return plan.H.run(lambda _, x: jnp.cos(x), plan.L.run(lambda _, x: jnp.sin(x), x))

    assert [str(e.source_info.name_stack) for e in jax.make_jaxpr(levels)(1.0).eqns] == scopes


def test_a_callers_own_work_in_a_context_shows_in_a_profile():
    def function(x):
        with MemoryTierManager.sram_context():
            x = jnp.sin(x)
        with MemoryTierManager().dram_context():
            return jnp.cos(x)

    text = jax.jit(function).lower(1.0).as_text(debug_info=True)
    assert set(re.findall(r"/(\wram/\w+)", text)) == {"sram/sin", "dram/cos"}


@pytest.mark.parametrize(("budget", "tiling"), SPILLS.items())
def test_a_smaller_budget_spills_and_says_why(budget, tiling):
    plan = make_plan(budget)
    events = [event for event in plan.manager.get_events() if event.name == "L.norm"]
    spills = [event for event in events if event.kind == "spill"]
    assert plan.L.norm_tiling == tiling
    assert len(spills) == (tiling.stages == 1)
    assert all(f"there are {budget:,}" in e.reason and e.tier == tiling.tier for e in spills)
    assert plan.manager.get_stats().peak_sram_bytes <= budget


@pytest.mark.lowering
def test_each_spill_is_another_program():
    assert len({lowered(make_plan(budget, "L")) for budget in SPILLS}) == len(SPILLS)


@pytest.mark.parametrize("backend", [GPU, INTERPRETER])
@pytest.mark.parametrize("budget", list(SPILLS)[1:])
def test_a_spill_keeps_the_result(backend, budget):
    level, (x, values) = make_plan(budget).L, operand((12, 512), "float32")
    with context_of(backend):
        assert error(level.swiglu(level.norm(x, x, 1e-5)), swiglu(norm(values, values))) <= 2e-6


@pytest.mark.lowering
@pytest.mark.parametrize("budget", list(SPILLS)[:4])
def test_predicted_smem_is_the_compilers(budget):
    plan = make_plan(budget)
    reserved = {e.name: e.nbytes for e in plan.manager.get_events() if e.kind == "alloc_sram"}
    calls = {
        "L.norm": lambda x: plan.L.norm(x, x, 1e-5),
        "L.swiglu": plan.L.swiglu,
        "handover": plan.hand_over,
    }
    jax.clear_caches()
    for name, predicted in reserved.items():
        both_ways = jax.value_and_grad(lambda x, name=name: calls[name](x).sum())
        assert max(compilers_smem(both_ways, jnp.ones((12, 512)))) == predicted


def test_statistics_count_every_trip():
    state = 12 * 512 * 4
    assert make_plan().manager.get_stats() == TierStats(
        hits=8 + 4 + 3,
        misses=0,
        transfers=8 * 3 + 4 * 2 + 3 * 2,
        bytes_to_sram=(8 * 2 + 4 + 3) * state,
        bytes_to_dram=(8 + 4 // 2 + 3) * state,
        dram_bytes=(4 * 3 + 3) * state,
        peak_sram_bytes=66_576,
    )
    assert make_plan(1024).manager.get_stats().misses == 15


def test_an_unknown_implementation_is_refused():
    with pytest.raises(ValueError, match=r"'triton'.*mosaic_gpu"):
        make_plan(implementation="triton")


def test_an_implementation_that_only_multiplies_is_refused():
    with pytest.raises(ValueError, match=r"'mosaic_gpu_mma' cannot run.*Leave out"):
        make_plan(implementation="mosaic_gpu_mma")


def test_planning_changes_nothing_in_place():
    manager = MemoryTierManager()
    plan = manager.plan(WORKLOAD)
    assert manager.get_events() == ()
    assert hash(plan) == hash(manager.plan(WORKLOAD))
    assert "L.norm" in str(plan)
    np.testing.assert_array_equal(plan.hand_over(jnp.arange(6.0)), np.arange(6.0))


@pytest.mark.parametrize(
    ("budget", "routing", "message"),
    [
        (1023, "L", r"Not even the H tier.*1,024 bytes.*1,023.*Raise sram_bytes"),
        (1023, "H", "Not even the H tier"),
        (0, "L", "sram_bytes=0"),
        (10**6, "L", "232,448"),
        (4096, "both", "routing='both'.*split"),
    ],
)
def test_bad_plans(budget, routing, message):
    with pytest.raises(ValueError, match=message):
        make_plan(budget, routing)
