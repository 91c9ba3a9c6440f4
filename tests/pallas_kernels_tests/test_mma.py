"""The `mma` back end: where it is chosen, that it fits each GPU, and its results on random shapes.

The suite of `matmul` runs on it too. No interpreter has `mma`, so results need a GPU.
"""

import dataclasses
import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flyte_jax as fj
from pallas_kernels import hardware
from pallas_kernels.gemm import mma
from pallas_kernels.gemm.problem import BFLOAT16, FLOAT32, MatrixType, Problem
from pallas_kernels.hardware import Device
from tests import oracle
from tests.flyte_jax_tests.test_choice import CONFIG, typed
from tests.products import (
    MMA,
    as_if_on,
    compilers_smem,
    cuda_text,
    error,
    kernels,
    on_a_machine_with,
    operand,
    posing_as,
    running,
    stored,
    tolerance,
)

# Each card with the most SMEM that a program can have there, in KiB.
CARDS = {
    Device("cuda", "NVIDIA A100-SXM4-80GB", (8, 0), 108): 163,
    Device("cuda", "NVIDIA RTX A6000", (8, 6), 84): 99,
    Device("cuda", "NVIDIA GeForce RTX 4090", (8, 9), 128): 99,
    Device("cuda", "NVIDIA B200", (10, 0), 148): 227,
    Device("cuda", "NVIDIA RTX PRO 6000 Blackwell", (12, 0), 188): 99,
}
A100 = next(iter(CARDS))
KINDS = "flyte24", "float32", "bfloat16"

on_every_card = pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
named = functools.partial(fj.matmul, implementation="mosaic_gpu_mma")


@pytest.mark.lowering
@on_every_card
@pytest.mark.parametrize(("rows", "transposed"), [(16, False), (128, True)])
def test_the_default_is_the_kernel_and_it_lowers_within_the_cards_smem(card, rows, transposed):
    x, w, chosen = typed(rows, 8192, kind="float32"), typed(8192, 8192), []

    def layer(x, w):
        w = w.T if transposed else w
        chosen.append(fj.explain(x, w))
        return x @ w

    with posing_as(card):
        (smem,) = compilers_smem(layer, x, w)
    assert chosen[0].implementation == "mosaic_gpu_mma"
    assert smem == chosen[0].smem_bytes <= CARDS[card] * 1024


@on_every_card
def test_every_schedule_fits_the_card_and_covers_its_product(card):
    planes = (BFLOAT16,), (FLOAT32,), (BFLOAT16, np.dtype("int8"))
    operands = [MatrixType(dtypes, k_major) for dtypes in planes for k_major in (False, True)]
    sizes = itertools.product([1, 17, 64, 100, 128], [5, 4097, 1 << 20], [3, 50_257])
    for (m, k, n), a, b in itertools.product(sizes, operands, operands):
        schedule = mma.plan(Problem(1, m, k, n, a, b), card)
        assert schedule.smem_bytes <= CARDS[card] * 1024
        assert schedule.stages >= min(2, schedule.steps)
        share = schedule.steps * schedule.block_k
        assert (schedule.splits - 1) * share < k <= schedule.splits * share


def test_k_is_split_for_the_cores_that_the_card_has():
    weight = MatrixType((BFLOAT16, np.dtype("int8")), k_major=True)
    problem = Problem(1, 16, 65_536, 512, weight, weight)
    for cores in 20, 108, 188:
        schedule = mma.plan(problem, dataclasses.replace(A100, cores=cores))
        assert 0.8 * cores < schedule.programs <= 2 * cores


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("name", "m", "n", "kind", "implementation", "reason"),
    [
        *((card.name, 128, 4096, "flyte24", "mosaic_gpu_mma", "fastest") for card in CARDS),
        (A100.name, 4096, 2, "flyte24", "mosaic_gpu_mma", "fastest"),
        (A100.name, 129, 4096, "flyte24", "xla", "at most 128 rows or columns, not 129 × 4096"),
        (A100.name, 4096, 1, "flyte24", "xla", "matrix-vector"),
        (A100.name, 16, 4096, "flyte16", "xla", "nothing needs converting"),
        ("NVIDIA H200", 16, 4096, "flyte24", "mosaic_gpu", "fastest"),
        ("Tesla T4", 16, 4096, "flyte24", "xla", "compute capability 8.0 or later"),
    ],
)
def test_what_each_card_chooses(name, m, n, kind, implementation, reason):
    with on_a_machine_with(name):
        chosen = fj.explain(typed(m, 4096, kind=kind), typed(4096, n, kind=kind))
    assert chosen.implementation == implementation
    assert reason in chosen.reason


@pytest.mark.lowering
def test_a_card_unlike_the_default_device_gets_xla():
    """Mosaic would lower the kernel for Hopper."""
    x, w = typed(16, 4096, kind="float32"), typed(4096, 4096)
    with as_if_on(A100.name):
        assert "unlike it" in fj.explain(x, w).reason
        assert not kernels(fj.matmul, x, w)
        with pytest.raises(ValueError, match="unlike it"):
            jax.eval_shape(named, x, w)


@pytest.mark.lowering
@on_every_card
def test_tma_copies_only_where_they_are_safe(card):
    is_safe = card.capability == (10, 0) or (card.capability[0] == 12 and jax.__version__ >= "0.12")
    with posing_as(card):
        reason = fj.explain(typed(16, 4096, kind="float32"), typed(4096, 4096)).reason
    assert f"that {'TMA' if is_safe else 'cp.async'} fills" in reason


@pytest.mark.parametrize("precision", ["high", "fast"])
@pytest.mark.parametrize("name", ["Tesla T4", "Tesla V100-SXM2-16GB"])
def test_before_ampere_a_product_is_one_float32_dot(name, precision):
    product = functools.partial(fj.matmul, precision=precision)
    with as_if_on(name):
        text = cuda_text(product, typed(4096, 4096), typed(4096, 4096))
    (dot,) = re.findall(r"stablehlo\.dot_general.*", text)
    assert "HIGHEST" in dot
    assert "f16" not in dot


@pytest.mark.lowering
@pytest.mark.parametrize("card", [A100, hardware.H100], ids=["cp.async", "TMA"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_ragged_weight_is_read_in_place(x64, card, transposed):
    x, w = typed(3, 1008 + 5 * (not transposed), kind="float32"), typed(1013, 1008)
    with posing_as(card):
        text = cuda_text(lambda x, w: named(x, w.T if transposed else w), x, w)
    (launch,) = re.findall(r"@mosaic_gpu_v2.*", text)
    assert "tensor<1x1013x1008xbf16>, tensor<1x1013x1008xi8>" in launch
    assert "stablehlo.transpose" not in text
    assert "output_operand_alias<" not in launch  # XLA would copy an operand that may be written.


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("card", "others"), [(A100, 0), (hardware.H100, 1)], ids=["XLA", "Hopper's kernel"]
)
@pytest.mark.parametrize(
    "grad", [fj.grad, lambda *args: fj.lift(jax.grad(*args))], ids=["fj.grad", "lifted"]
)
def test_the_gradient_of_a_large_weight_is_left_to_the_default(card, others, grad):
    x, w = typed(32, 256, kind="float32"), typed(256, 512)
    with posing_as(card):
        names = kernels(grad(lambda x, w: jnp.sin(named(x, w)).sum(), (0, 1)), x, w)
    products = [name for name in names if name.startswith("flyte_gemm")]
    assert (products.count("flyte_gemm_mma"), len(products)) == (2, 2 + others)


@pytest.mark.parametrize("function", [fj.matmul, fj.explain])
@pytest.mark.parametrize(
    ("name", "m", "options", "message"),
    [
        (A100.name, 129, {}, "at most 128 rows or columns, not 129 × 256.*Leave out"),
        (A100.name, 8, {"precision": "highest"}, "float32 arithmetic"),
        (A100.name, 8, {"config": CONFIG}, "no strategy or config"),
        (A100.name, 8, {"strategy": "kern_a_kern_b"}, "no strategy or config"),
        ("Tesla T4", 8, {}, "8.0 or later, and this is Tesla T4|need jax 0.11.2"),
    ],
)
def test_what_it_cannot_run_is_refused(function, name, m, options, message):
    call = functools.partial(function, implementation="mosaic_gpu_mma", **options)
    with on_a_machine_with(name), pytest.raises(ValueError, match=message):
        jax.eval_shape(call, typed(m, 64), typed(64, 256))


def test_it_does_not_fall_back_on_a_cpu():
    w = jax.device_put(fj.encode(np.ones((16, 16)), "flyte24"), jax.devices("cpu")[0])
    reason = "this is for cpu" if jax.__version_info__ >= (0, 11, 2) else jax.__version__
    with pytest.raises(ValueError, match=f"'mosaic_gpu_mma' cannot run here.*{reason}"):
        named(w, w)


@pytest.mark.parametrize("backend", MMA)
@pytest.mark.parametrize("positive", [False, True])
def test_one_program_keeps_the_contract_over_a_long_k(backend, positive):
    k = 1 << 18
    (a, x), (b, y) = operand((8, k), positive=positive), operand((k, 256), positive=positive)
    with running(backend) as matmul, posing_as(dataclasses.replace(hardware.target(), cores=1)):
        assert "split_k=1," in fj.explain(a, b, implementation="mosaic_gpu_mma").reason
        assert error(matmul(a, b), x @ y) <= 5e-6


@pytest.mark.parametrize("backend", MMA)
@pytest.mark.parametrize("transposed", [False, True])
def test_special_values_stay_in_their_rows_and_columns_across_steps_and_edges(backend, transposed):
    rng = np.random.default_rng(0)
    x, y = rng.random((2, 20, 1000)) + 1, rng.random((2, 1000, 144)) + 1
    x[0, 19, 999], x[1, 0, 0], y[0, 500, 143], y[1, 0, 0] = np.inf, np.nan, -np.inf, np.inf
    (a, x), (b, y) = stored(x), stored(y.mT if transposed else y)
    with running(backend) as matmul, np.errstate(invalid="ignore"):
        result = jax.jit(lambda a, b: matmul(a, b.mT if transposed else b))(a, b)
        exact = np.einsum("bmk,bkn->bmn", x, y.mT if transposed else y)
    np.testing.assert_allclose(result, exact, rtol=1e-5)


@pytest.mark.parametrize("backend", MMA)
@pytest.mark.parametrize("transposed", [False, True])
def test_the_compiled_product_holds_no_copy_of_the_weight(backend, transposed):
    x, w = typed(16, 4112 if transposed else 4099, kind="float32"), typed(4099, 4112)
    with running(backend) as matmul:
        compiled = jax.jit(lambda x, w: matmul(x, w.T if transposed else w)).lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes / 10


@pytest.mark.parametrize("backend", MMA[1:])
def test_an_unaligned_float32_weight_takes_shorter_blocks_in_99_kib(backend):
    (w, x), (b, y) = operand((2050, 1003), "float32"), operand((1003, 24))
    with running(backend) as matmul:
        assert "block_m=32, block_n=64, block_k=64" in fj.explain(w, b).reason
        assert error(matmul(w, b), x @ y) <= tolerance("float32")


def random_product(seed):
    """Returns the batch, M, K and N, then each operand's kind and whether it is transposed."""
    rng = np.random.default_rng(seed)

    def size(most):
        length = round(most ** rng.uniform(0.3, 1))
        step = rng.choice([1, 16, 128], p=[0.5, 0.3, 0.2])
        return -(-length // int(step)) * int(step)

    m, k, n = int(rng.integers(1, rng.choice([17, 129]))), size(8192), size(2048)
    m, n = (n, m) if rng.random() < 0.15 else (m, n)
    batch = (int(rng.integers(2, 4)),) * (rng.random() < 0.15)
    kinds = rng.choice(KINDS), rng.choice(KINDS, p=[0.7, 0.2, 0.1])
    return batch, m, k, n, tuple(map(str, kinds)), rng.random() < 0.25, rng.random() < 0.5


@pytest.mark.parametrize("backend", MMA)
@pytest.mark.parametrize("seed", range(200))
def test_random_shapes_keep_the_contract(backend, seed):
    batch, m, k, n, kinds, a_transposed, b_transposed = random_product(seed)
    positive = seed % 3 == 0
    a, x = operand((*batch, k, m) if a_transposed else (*batch, m, k), kinds[0], 0, positive)
    b, y = operand((*batch, n, k) if b_transposed else (*batch, k, n), kinds[1], 1, positive)

    def oriented(a, b):
        return a.mT if a_transposed else a, b.mT if b_transposed else b

    with running(backend) as matmul:
        result = jax.jit(lambda a, b: matmul(*oriented(a, b)))(a, b)
    x, y = oriented(x, y)
    assert np.all(np.abs(oracle.widen(result) - x @ y) <= 2.0**-14 * (np.abs(x) @ np.abs(y)))
    assert result.size < 1024 or error(result, x @ y) <= tolerance(*kinds)
