"""The fused block: the plan selects it or says why not, and it computes what XLA does."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

import flyte_jax as fj
import hrm
from hrm.model import layers, weights
from pallas_kernels.transformer import Fusion
from tests.hrm_tests import models, oracle
from tests.hrm_tests.models import by_name, random_batch, random_weights
from tests.products import (
    GPU,
    INTERPRETER,
    as_if_on,
    context_of,
    cuda_text,
    error,
    kernels,
    kernels_in,
    operand,
)

CONFIG = models.config(hidden_size=128, puzzle_emb_ndim=128, forward_dtype="bfloat16")
PUBLISHED = hrm.Config(81, 11)
FUSED = {"flyte_gemm_plain", "flyte_attention", "flyte_gemm_swiglu", "flyte_gemm_rms_norm"}
BACKWARD = {"flyte_attention_backward", "flyte_gemm_swiglu_backward", "flyte_norm_backward"}
NARROW = {"flyte_gemm_plain", "flyte_attention", "flyte_tail"}
NARROW_BACKWARD = {"flyte_attention_backward", "flyte_tail_backward", "flyte_weight_gradients"}
NO_TAIL = 190_000  # A budget at which `CONFIG` has the kernels of a wide model.


def plan_for(config, *how, budget=232_448, batch=2):
    return hrm.MemoryTierManager(budget).plan(hrm.workload(config, batch), *how)


def spills(plan):
    return {e.name: e.reason for e in plan.manager.get_events() if e.kind == "spill" and e.trips}


def logits(config, plan, params, batch):
    return hrm.apply(params, config, batch["inputs"], batch["puzzle_identifiers"], plan=plan)[1][0]


def gradient(config, plan, params, batch):
    def loss(dense):
        return (logits(config, plan, params | dense, batch) ** 2).sum()

    return fj.grad(loss)(weights.dense_part(params))


def shapes(config, batch=2):
    return models.shapes_of(config), random_batch(config, batch)


def test_the_published_model_is_fused_wherever_it_is_on_chip():
    plan, split = plan_for(PUBLISHED), plan_for(PUBLISHED, "split")
    assert sum(map(bool, plan.L.fusion)) == 4
    assert plan.H == plan.L == split.L
    assert split.H.fusion == plan_for(PUBLISHED, "L", "xla").L.fusion == Fusion()
    assert (plan.manager.get_stats().hits, spills(plan)) == (5 * 24, {})


@pytest.mark.parametrize(
    ("changes", "part", "reason"),
    [
        ({"hidden_size": 1024, "num_heads": 16}, "gemm+norm", "1,024 columns.*or 512"),
        ({"num_heads": 4}, "attention", "128 features.*takes 64"),
    ],
)
def test_a_model_that_is_too_wide_spills_that_part(changes, part, reason):
    plan = plan_for(hrm.Config(81, 11, **changes))
    assert sum(map(bool, plan.L.fusion)) == 3
    assert spills(plan).keys() == {f"L.{part}", f"H.{part}"}
    assert plan.manager.get_stats().misses == 0
    assert re.search(reason, spills(plan)[f"L.{part}"])


@pytest.mark.parametrize(("budget", "fused"), [(190_000, 4), (125_000, 4), (100_000, 4), (9999, 0)])
def test_a_smaller_budget_spills_and_says_why(budget, fused):
    plan = plan_for(PUBLISHED, budget=budget)
    assert sum(map(bool, plan.L.fusion)) == fused
    for part in "qkv", "attention", "gemm+swiglu", "gemm+norm":
        assert f"there are {budget:,}" in spills(plan)[f"L.{part}"]
    assert plan.manager.get_stats().peak_sram_bytes <= budget


@pytest.mark.parametrize("width", [128, 256])
def test_a_narrow_block_is_three_launches_if_its_tail_fits(width):
    config = hrm.Config(81, 11, hidden_size=width, num_heads=width // 64, normed_mlp=True)
    plan, small = plan_for(config), plan_for(config, budget=NO_TAIL)
    assert (plan.manager.get_stats().hits, spills(plan)) == (3 * 24, {})
    assert "L.fused   attention, qkv, tail\n  H.fused" in str(plan)
    assert (small.L.fusion.tail, small.manager.get_stats().hits) == (None, 5 * 24)
    assert f"there are {NO_TAIL:,}" in spills(small)["L.tail"]


def test_float32_fuses_only_its_attention_and_xlas_attention_is_not_fused():
    mixed = plan_for(hrm.Config(81, 11, L_dtype="float32"))
    assert mixed.L.fusion == Fusion(float32_attention=True)
    assert mixed.H.fusion == plan_for(PUBLISHED).H.fusion
    in_xla = plan_for(hrm.Config(81, 11, L_dtype="float32", cudnn_attention=False))
    assert (in_xla.L.fusion, in_xla.H.fusion.attention) == (Fusion(), None)


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("heads", "routing", "budget", "spill"),
    [
        (2, "L", 232_448, None),
        (2, "H", 232_448, None),
        (2, "L", 9999, "there are 9,999"),
        (8, "L", 232_448, "a head has 16 features"),
    ],
)
def test_float32_attention_runs_on_the_kernels_where_it_is_planned(heads, routing, budget, spill):
    config = dataclasses.replace(CONFIG, forward_dtype="float32", num_heads=heads)
    plan = plan_for(config, routing, budget=budget)
    with as_if_on():
        text = cuda_text(functools.partial(logits, config, plan), *shapes(config))
    is_fused = any("attention" in name for name in kernels_in(text))
    assert is_fused == (routing == "L" and not spill)
    assert spill in spills(plan)["L.attention"] if spill else "L.attention" not in spills(plan)


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("plan", "forward", "backward", "wide"),
    [
        (None, NARROW, NARROW_BACKWARD, f"<{2 * CONFIG.intermediate_size // 64}x40x64xbf16>"),
        (
            plan_for(CONFIG, budget=NO_TAIL),
            FUSED,
            BACKWARD,
            f"x{2 * CONFIG.intermediate_size}xbf16>",
        ),
    ],
)
def test_on_hopper_a_plan_launches_its_fused_kernels_and_no_others(plan, forward, backward, wide):
    with as_if_on():
        texts = [
            cuda_text(functools.partial(f, CONFIG, plan), *shapes(CONFIG))
            for f in (logits, gradient)
        ]
    assert [set(kernels_in(text)) for text in texts] == [forward, forward | backward]
    # Only a gradient makes the kernel write the wide product.
    assert [wide in text for text in texts] == [False, True]


@pytest.mark.lowering
def test_the_fused_kernels_run_or_raise_when_named():
    named = jax.jit(functools.partial(logits, CONFIG, plan_for(CONFIG, "L", "mosaic_gpu")))
    with pytest.raises(ValueError, match="need a Hopper GPU, and this is for cpu"):
        named.trace(*shapes(CONFIG)).lower(lowering_platforms=("cpu",))


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("width", "heads", "message"),
    [(768, 12, r"shape \(768, 768\).*256 columns"), (512, 4, "heads of 128 features")],
)
def test_another_models_plan_is_refused(width, heads, message):
    config, plan = hrm.Config(81, 11, hidden_size=width, num_heads=heads), plan_for(PUBLISHED)
    with as_if_on(), pytest.raises(ValueError, match=f"{message}.*Make the plan for this model"):
        jax.eval_shape(functools.partial(logits, config, plan), *shapes(config))


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("budget", "names"), [(232_448, NARROW | NARROW_BACKWARD), (NO_TAIL, FUSED | BACKWARD)]
)
def test_the_fused_kernels_go_under_vmap_and_shard_map(budget, names):
    blocks, plan = shapes(CONFIG)[0]["L_level"]["layers"], plan_for(CONFIG, budget=budget).L

    @jax.shard_map(in_specs=(P(), P("data")), out_specs=P("data"))
    @functools.partial(jax.vmap, in_axes=(None, 0))
    def run(blocks, h):
        return plan.run(functools.partial(layers.stack, blocks, CONFIG), h)

    with as_if_on(axis_type=AxisType.Auto, data=2):
        h = jax.ShapeDtypeStruct((4, 1, 17, 128), jnp.bfloat16)
        assert set(kernels(fj.grad(lambda *args: run(*args).sum()), blocks, h)) == names


@pytest.mark.slow
@pytest.mark.parametrize("backend", [GPU, INTERPRETER])
def test_a_block_and_its_gradients_agree_with_xla(backend):
    block = hrm.from_state_dict(random_weights(CONFIG), CONFIG, "flyte24")["L_level"]["layers"]["0"]
    h, g = (operand((1, 17, 128), "bfloat16", seed)[0] for seed in (0, 1))

    def run(implementation):
        def loss(block, h):
            level = plan_for(CONFIG, "L", implementation).L
            y = level.run(functools.partial(layers.stack, {"0": block}, CONFIG), h)
            return (y * g).sum(), y

        function = jax.jit(fj.grad(loss, argnums=(0, 1), has_aux=True))
        text = str(function.trace(block, h).jaxpr)
        assert {name in text for name in NARROW} == {implementation == "mosaic_gpu"}
        return jax.tree.leaves(function(block, h))

    with context_of(backend):
        for fused, plain in zip(run("mosaic_gpu"), run("xla"), strict=True):
            assert error(fused, np.float64(plain)) < 2e-2


@pytest.mark.gpu
@pytest.mark.parametrize("seq_len", [81, 900])
def test_the_fused_model_is_as_close_to_float64_as_xla_is(seq_len):
    config = hrm.Config(seq_len, 11, H_layers=1, L_layers=1)
    arrays, batch = random_weights(config), random_batch(config, 3)
    params = hrm.from_state_dict(arrays, config, "flyte24")
    exact = oracle.segment(arrays, config, batch["inputs"], batch["puzzle_identifiers"])[1]
    plans = plan_for(config, "L", "mosaic_gpu", batch=3), plan_for(config, "L", "xla", batch=3)
    fused, plain = (jax.jit(logits, static_argnums=(0, 1))(config, p, params, batch) for p in plans)
    assert error(fused, exact) < 1.25 * error(plain, exact) < 3e-2

    differentiate = jax.jit(gradient, static_argnums=(0, 1))
    fused, plain = (by_name(differentiate(config, plan, params, batch)) for plan in plans)
    for name in fused:
        assert error(fused[name], np.float64(plain[name])) < 4e-2, name
