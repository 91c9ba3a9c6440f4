"""The Hopper GEMM over its whole family: types, storage orders, blocks and ragged edges."""

import functools
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.gemm.config import K_BLOCKS, LEFT_BLOCKS, RIGHT_BLOCKS, STRATEGIES, Config
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.problem import BFLOAT16, FLOAT32, Matrix, Problem
from pallas_kernels.gemm.schemes.bfloat16 import Bfloat16Passes
from pallas_kernels.gemm.schemes.bfloat16_six import ExactBfloat16Passes
from pallas_kernels.gemm.schemes.float16_one import OnePass
from pallas_kernels.gemm.schemes.float16_three import ThreePasses
from pallas_kernels.gemm.schemes.float16_two import GuardedTwoPasses, TwoPasses
from tests.products import GPU, INTERPRETER, compilers_smem, error, on_hopper, operand, running

BATCHES = [((), ()), ((), ()), ((2,), (1,)), ((1, 2), (2, 1))]
SPLIT = functools.partial(Bfloat16Passes((True, True)).split, 0)


def matrix(shape, kind, transposed, positive=False):
    stored_shape = (*shape[:-2], *shape[:-3:-1]) if transposed else shape
    x, values = operand(stored_shape, kind, len(kind), positive)
    return Matrix(tuple(jax.tree.leaves(x)), transposed), values.mT if transposed else values


def scheduled(problem, config):
    return Schedule.of(problem, Bfloat16Passes.of(problem, "high"), config)


def draw_high(seed, largest, scheme=Bfloat16Passes, precision="high"):
    """Returns a random product, and a schedule that fits. Eight seeds cover strategy and swap."""
    rng = random.Random(seed)
    strategy, swap = list(itertools.product(STRATEGIES, [False, True]))[seed % 8]
    m, k, n = (rng.choice([rng.randint(2, 20), *rng.sample(range(21, largest), 2)]) for _ in "mkn")
    batches = rng.choice(BATCHES)
    kinds = rng.choices(["flyte24", "float32", "bfloat16"], [3, 2, seed >= 8], k=2)
    (a, x), (b, y) = (
        matrix((*batch, *shape), kind, transposed=rng.random() < 0.5)
        for batch, shape, kind in zip(batches, [(m, k), (k, n)], kinds, strict=True)
    )
    problem = Problem.of(a, b, rng.choice([FLOAT32] * 4 + [BFLOAT16]))
    while True:
        blocks = [rng.choice(LEFT_BLOCKS), rng.choice(RIGHT_BLOCKS)][:: -1 if swap else 1]
        depths = rng.choice(K_BLOCKS), rng.randint(2, 4), rng.choice([1, 1, 3])
        config = Config(strategy, *blocks, *depths, swap, rng.random() < 0.8)
        schedule = Schedule.of(problem, scheme.of(problem, precision), config)
        if not schedule.obstacle and (largest > 200 or schedule.tiling.tiles <= 12):
            return a, b, schedule, x @ y


def draw_fast(seed, largest, scheme=TwoPasses, precision="fast"):
    """The same for two float16 passes. Four seeds cover the storage orders."""
    rng = random.Random(seed)
    m, k, n = (rng.choice([rng.randint(2, 20), *rng.sample(range(21, largest), 3)]) for _ in "mkn")
    k += rng.choice([0, 1024, 2048]) * (largest > 200)
    shapes, orders = [(m, k), (k, n)], [seed % 2 == 1, seed % 4 > 1]
    (a, x), (b, y) = (
        matrix((*batch, *shape), rng.choice(["flyte24", "float32"]), transposed)
        for batch, shape, transposed in zip(rng.choice(BATCHES), shapes, orders, strict=True)
    )
    problem = Problem.of(a, b, rng.choice([FLOAT32] * 4 + [BFLOAT16]))
    while True:
        swap, blocks = rng.random() < 0.3, [rng.choice([64, 128, 256]), rng.choice([16, 128, 256])]
        depths = rng.choice([32, 64, 64, 128]), rng.randint(2, 4), rng.choice([1, 1, 3])
        config = Config("pack_a_pack_b", *blocks[:: -1 if swap else 1], *depths, swap)
        schedule = Schedule.of(problem, scheme.of(problem, precision), config)
        if not schedule.obstacle and (largest > 200 or schedule.tiling.tiles <= 12):
            return a, b, schedule, x @ y


def draw_highest(seed, largest):
    """The same for up to six bfloat16 passes, which can split a value into three terms."""
    return draw_high(seed, largest, ExactBfloat16Passes, "highest")


def draw_guarded(seed, largest):
    """The same for one, two and three guarded passes, without their guard."""
    kinds = (OnePass, "tensorfloat32"), (GuardedTwoPasses, "high"), (ThreePasses, "highest")
    return draw_fast(seed, largest, *kinds[seed % 3])


def members(high, fast, highest, guarded):
    """Parametrises a test over these seeds of each precision's products."""
    cases = [(draw_high, seed) for seed in high] + [(draw_fast, seed) for seed in fast]
    cases += [(draw_highest, seed) for seed in highest] + [(draw_guarded, seed) for seed in guarded]
    return pytest.mark.parametrize(("draw", "seed"), cases)


def check(a, b, schedule, exact):
    result = on_hopper(schedule, a, b)
    limit = {OnePass: 5e-4, ThreePasses: 1e-6, ExactBfloat16Passes: 1e-6}.get(
        type(schedule.scheme), 1e-5
    )
    assert result.dtype == schedule.problem.out_dtype
    assert error(result, exact) <= (limit if result.dtype == FLOAT32 else 4e-3), schedule


@pytest.mark.interpreter
@members(high=range(12), fast=[2, 3], highest=[1, 6, 7], guarded=[0, 2])
def test_random_members_in_the_interpreter(draw, seed):
    with running("interpreter"):
        check(*draw(seed, largest=150))


@pytest.mark.gpu
@members(high=range(96), fast=range(40), highest=range(48), guarded=range(48))
def test_random_members_on_the_gpu(draw, seed):
    check(*draw(seed, largest=1500))


@pytest.mark.parametrize("backend", [GPU, INTERPRETER])
def test_sums_survive_the_flush_of_the_accumulator(backend):
    (a, x), (b, y) = matrix((64, 2300), "flyte24", False), matrix((2300, 16), "float32", True)
    with running(backend):
        check(a, b, scheduled(Problem.of(a, b), Config(STRATEGIES[3], 64, 16, 256, 2)), x @ y)


@pytest.mark.parametrize("backend", [GPU, INTERPRETER])
def test_sums_survive_the_flushes_in_a_cluster(backend):
    (a, x), (b, y) = (matrix(s, "flyte24", False, positive=True) for s in [(72, 2100), (2100, 16)])
    config = Config("pack_a_pack_b", 64, 128, 256, 2)
    schedule = Schedule.of(Problem.of(a, b), TwoPasses(32, 768), config)
    assert schedule.tiling.cluster_size == 2
    with running(backend):
        assert error(on_hopper(schedule, a, b), x @ y) <= 5e-6


@pytest.mark.lowering
@members(
    high=range(100, 124), fast=range(100, 104), highest=range(100, 108), guarded=range(100, 106)
)
def test_members_lower_with_the_predicted_smem(draw, seed):
    a, b, schedule, _ = draw(seed, largest=300)
    assert (
        compilers_smem(functools.partial(on_hopper, schedule), a, b)[-1]
        == schedule.storage.smem_bytes
    )


# Ragged results whose rows are exactly as long as a staging buffer.
EXACT_ROWS = [
    (64, FLOAT32, Config(STRATEGIES[3], 8, 64, 64, 2, swap=True)),
    (62, FLOAT32, Config(STRATEGIES[0], 64, 128, 64, 2, split_k=2, swap=True)),
    (64, BFLOAT16, Config(STRATEGIES[1], 32, 64, 64, 2, swap=True)),
    (8, BFLOAT16, Config(STRATEGIES[2], 64, 8, 64, 2)),
]


def with_exact_rows(n, out_dtype, config):
    (a, x), (b, y) = matrix((3, 6, 100), "flyte24", False), matrix((3, 100, n), "flyte24", False)
    return a, b, scheduled(Problem.of(a, b, out_dtype), config), x @ y


@pytest.mark.lowering
@pytest.mark.parametrize("case", EXACT_ROWS)
def test_no_result_leaves_by_a_copy_that_ignores_edges(case):
    a, b, schedule, _ = with_exact_rows(*case)
    text = on_hopper.trace(schedule, a, b).lower(lowering_platforms=("cuda",)).as_text()
    assert "flyte_gemm" in text
    assert "cp.async.bulk.global.shared" not in text


@pytest.mark.parametrize("backend", [GPU, INTERPRETER])
@pytest.mark.parametrize("case", EXACT_ROWS)
def test_a_ragged_tile_leaves_its_neighbours_alone(backend, case):
    with running(backend):
        check(*with_exact_rows(*case))


@pytest.mark.parametrize("backend", [GPU, INTERPRETER])
@pytest.mark.parametrize("kind", ["flyte24", "float32"])
def test_pack_makes_terms_that_add_up(backend, kind):
    from pallas_kernels.gemm.hopper.packing.elementwise_kernel import pack

    x, values = matrix((24, 128), kind, False)
    with running(backend):
        hi, residual = (
            np.asarray(term, np.float64)
            for term in jax.jit(lambda x: pack(x, SPLIT, len(x) - 1))(x.planes)
        )
    np.testing.assert_allclose(hi, values, rtol=2**-8)
    np.testing.assert_allclose(hi + residual, values, rtol=0 if kind == "flyte24" else 2**-16)


def test_the_compiler_keeps_the_rounding_of_a_split():
    assert jax.jit(SPLIT)([jnp.float32(1 + 2**-10)]) == (1, 2**-10)


@pytest.mark.parametrize("backend", [GPU, INTERPRETER])
def test_a_packed_operand_can_be_multiplied_again(backend):
    from pallas_kernels.gemm.hopper import kernel

    (a, x), (b, y), (c, z) = (
        matrix((64, 64), kind, False) for kind in ("flyte24", "float32", "float32")
    )
    c, z = c.map(jnp.flip), np.flip(z)
    schedule = Schedule.of(Problem.of(a, b), ThreePasses(), Config(STRATEGIES[0], 64, 64, 64, 2))

    @jax.jit
    def products(a, b, c):
        packed_a, packed_b = kernel.pack(a, b, schedule, cores=2)
        return [kernel.gemm(packed_a, other, schedule, cores=2) for other in (packed_b, c)]

    with running(backend):
        first, second = products(a, b, c)
    assert max(error(first, x @ y), error(second, x @ z)) <= 1e-6
