"""A block's tail, in one kernel and as its twin, against NumPy in float64."""

import jax
import pytest
from jax import lax

from pallas_kernels import transformer
from pallas_kernels.transformer.linear import epilogues
from pallas_kernels.transformer.tail.schedule import TailSchedule
from tests.pallas_kernels_tests.test_block import (
    EPS,
    SLOW_INTERPRETER,
    TWIN,
    Dense,
    check,
    config_of,
    gated,
    gated_and_normed,
    layer_kernels,
    normed,
    on,
    rejoined,
    weight,
)
from tests.products import GPU, compilers_smem, operand, stored


def three_launches(width, inner):
    return {
        "swiglu": config_of(epilogues.SWIGLU, inner, 0),
        "norm": config_of(epilogues.RMS_NORM, width, 0),
    }


def tail(backend, is_normed, **fusion):
    kernels = layer_kernels(backend, **fusion or {"tail": True})

    def function(mixed, skip, *weights):
        weights = tuple(map(Dense, weights))
        return rejoined(transformer.project_and_mlp(kernels, mixed, skip, weights, EPS, is_normed))

    return function


def oracle(is_normed):
    def both_ways(g, mixed, skip, projection, gate_up, down):
        x = normed(g, mixed, projection, skip)[0]
        y, by_x, *by_weights = (gated_and_normed if is_normed else gated)(g, x, gate_up, down)
        _, by_mixed, by_projection, by_skip = normed(by_x, mixed, projection, skip)
        return y, by_mixed, by_skip, by_projection, *by_weights

    return both_ways


def operands(rows, width, inner):
    states = [operand((rows, width), "bfloat16", seed) for seed in (0, 1)]
    return [*states, weight(width, width), weight(2 * inner, width), weight(width, inner)]


@pytest.mark.parametrize(
    ("backend", "rows", "width", "inner", "is_normed"),
    on(TWIN, (5, 128, 128, True))
    + on(SLOW_INTERPRETER, (5, 128, 128, True))
    + on(
        GPU,
        (1100, 256, 768, True),
        (501, 256, 768, False),
        (333, 128, 512, True),
        (82, 128, 64, False),
        (600, 256, 192, True),
    ),
)
def test_tail(backend, rows, width, inner, is_normed):
    function = tail(backend, is_normed)
    check(backend, function, oracle(is_normed), operands(rows, width, inner), width)


@pytest.mark.gpu
@pytest.mark.parametrize("fusion", [{}, three_launches(128, 256)], ids=["one", "three"])
def test_a_branch_below_the_streams_rounding_gets_its_gradient_in_a_rematerialised_scan(fusion):
    *others, (_, down) = operands(333, 128, 256)
    block = jax.checkpoint(tail("gpu", True, **fusion))

    def scanned(mixed, skip, *weights):
        return lax.scan(lambda h, _: (block(mixed, h, *weights), None), skip, length=1)[0]

    check("gpu", scanned, oracle(True), [*others, stored(down / 4096, "bfloat16")], 128)


@pytest.mark.lowering
@pytest.mark.parametrize("fusion", [{}, three_launches(128, 256)], ids=["one", "three"])
def test_under_checkpoint_only_the_second_pass_saves(fusion):
    block = jax.checkpoint(tail("gpu", True, **fusion))
    arrays = [array for array, _ in operands(8, 128, 256)]
    first, _ = jax.make_jaxpr(lambda *a: jax.vjp(block, *a), return_shape=True)(*arrays)
    both = jax.make_jaxpr(jax.grad(lambda *a: block(*a).sum()))(*arrays)
    wide = "bf16[1,8,512]" if fusion else "bf16[8,8,64]"
    assert (wide in str(first), wide in str(both)) == (False, True)


@pytest.mark.lowering
def test_the_kernels_lower_with_the_predicted_smem():
    gradient = jax.grad(lambda *a: tail("gpu", False)(*a).sum(), argnums=(0, 2))
    *tails, weights = compilers_smem(gradient, *(array for array, _ in operands(8, 128, 64)))
    assert tails == [TailSchedule(kind, 8, 128, 64).smem_bytes for kind in ("saving", "backward")]
    assert weights <= max(tails)  # The planner reserves only the latter.


def test_a_plan_for_a_narrower_model_is_refused():
    with pytest.raises(ValueError, match=r"384 columns.*128 or 256\. Make the plan for this model"):
        tail("gpu", False)(*(array for array, _ in operands(8, 384, 64)))


@pytest.mark.parametrize(("rows", "clusters"), [(1, 1), (16_728, 66), (20_992, 98), (33_793, 133)])
def test_a_wave_fills_every_cores_first_consumer_before_any_second(rows, clusters):
    assert TailSchedule("forward", rows, 256, 768, cores=132).clusters == clusters
