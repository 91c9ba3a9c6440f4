"""The contract of `matmul`, on every implementation."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flyte_jax as fj
from tests import oracle
from tests.products import BACKENDS, FAST_BACKENDS, error, operand, running, stored, tolerance

on_every_backend = pytest.mark.parametrize("backend", BACKENDS)
on_fast_backends = pytest.mark.parametrize("backend", FAST_BACKENDS)

KINDS = [
    ("flyte24", "flyte24"),
    ("float32", "flyte24"),
    ("bfloat16", "flyte24"),
    ("flyte24", "flyte16"),
    ("flyte16", "float32"),
    ("float32", "float32"),
]


@on_fast_backends
@pytest.mark.parametrize("kinds", KINDS, ids="@".join)
@pytest.mark.parametrize("k", [100, 65_536])
def test_error_is_within_the_contract(backend, kinds, k):
    with running(backend) as matmul:
        for positive in False, True:
            a, x = operand((32, k), kinds[0], 0, positive)
            b, y = operand((k, 32), kinds[1], 1, positive)
            result = matmul(a, b)
            chex.assert_type(result, jnp.float32)
            assert error(result, x @ y) <= tolerance(*kinds)


@pytest.mark.parametrize(("k", "n"), [(127, 64), (128, 64), (300, 4100), (65_537, 32)])
def test_a_row_vector_keeps_the_contract_whatever_its_blocks_leave_over(k, n):
    (a, x), (b, y) = operand((1, k), positive=True), operand((k, n), seed=1, positive=True)
    with running("xla") as matmul:
        assert error(matmul(a, b), x @ y) <= 5e-6


@pytest.mark.gpu
@pytest.mark.parametrize("k", [65_536, 1 << 19])
@pytest.mark.parametrize("positive", [False, True])
def test_one_program_keeps_the_contract_over_a_long_k(k, positive):
    (a, x), (b, y) = operand((64, k), positive=positive), operand((k, 16), positive=positive)
    config = fj.Config("kern_a_kern_b", 64, 16, 64, stages=4, split_k=1)
    assert error(fj.matmul(a, b, config=config), x @ y) <= 5e-6


def test_the_contract_rejects_cheaper_products():
    (_, x), (_, y) = operand((32, 512)), operand((512, 32))

    def tf32(values):
        fraction, exponent = np.frexp(values)
        return np.ldexp(np.rint(fraction * 2**11), exponent - 11)

    assert error(tf32(x) @ tf32(y), x @ y) > 1e-5
    assert error(x @ oracle.round_to(y, "flyte16"), x @ y) > 1e-5


@pytest.mark.gpu
def test_the_contract_rejects_a_single_accumulator():
    """With nothing to convert, the kernel keeps one. Its truncation is then the only error."""
    (a, x), (b, y) = (operand(s, "bfloat16", positive=True) for s in [(64, 65_536), (65_536, 32)])
    config = fj.Config("kern_a_kern_b", 64, 32, 64, stages=4)
    assert 1e-5 < error(fj.matmul(a, b, config=config), x @ y) < 1e-3


@on_every_backend
def test_each_output_is_bounded_whatever_the_scales(backend):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal(s) * 2.0 ** rng.integers(-50, 50, s) for s in [(40, 96), (96, 24)])
    (a, x), (b, y) = stored(x, "float32"), stored(y)
    with running(backend) as matmul:
        result = oracle.widen(matmul(a, b))
    assert np.all(np.abs(result - x @ y) <= 2.0**-14 * (np.abs(x) @ np.abs(y)))


@on_every_backend
@pytest.mark.parametrize("kind", ["flyte24", "float32"])
def test_special_values_come_out_as_in_ieee_arithmetic(backend, kind):
    specials = [np.inf, -np.inf, np.nan, 0, 1, 1 - 2.0**-12, -1 - 2.0**-12]
    (a, x), (b, y) = stored(np.c_[specials], kind), stored(np.c_[specials].T)
    with running(backend) as matmul, np.errstate(invalid="ignore"):
        np.testing.assert_allclose(matmul(a, b), x * y, rtol=1e-6)


@on_fast_backends
@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        pytest.param([[np.inf]], [[1.0]], np.inf, id="infinity"),
        pytest.param(np.ones((2, 16)), np.full((16, 2), 1 + 2**-12), 16.00390625, id="no TF32"),
        pytest.param(np.full((2, 1), 1 + 2**-10), np.ones((1, 2)), 1 + 2**-10, id="residual"),
        pytest.param(np.ones((3, 7)), np.ones((7, 5)), 7, id="ragged"),
        pytest.param(np.ones((3, 7392)), np.ones((7392, 5)), 7392, id="ragged K"),
        pytest.param(np.ones((3, 24)), np.ones((24, 50_257)), 24, id="ragged N"),
        pytest.param(np.ones((0, 8)), np.ones((8, 4)), 0, id="no rows"),
        pytest.param(np.ones((4, 0)), np.ones((0, 4)), 0, id="no K"),
    ],
)
def test_exact_cases(backend, a, b, expected):
    with running(backend) as matmul:
        for kind in "flyte24", "float32":
            result = matmul(stored(a, kind)[0], stored(b)[0])
            expected = np.full((len(a), np.shape(b)[1]), expected, np.float32)
            np.testing.assert_array_equal(result, expected, strict=True)


SHAPES = [
    ((40,), (40,)),
    ((40,), (40, 9)),
    ((9, 40), (40,)),
    ((40,), (3, 40, 9)),
    ((3, 9, 40), (40,)),
    ((2, 3, 5, 40), (40, 9)),
    ((9, 40), (2, 3, 40, 5)),
    ((9, 40), (2, 40, 130)),
    ((3, 5, 40), (3, 40, 9)),
    ((2, 1, 5, 40), (3, 40, 9)),
    ((0, 5, 40), (1, 40, 9)),
    ((300, 4200), (4200, 130)),
    ((4200, 70), (70, 3)),
]


@on_fast_backends
@pytest.mark.parametrize(("a_shape", "b_shape"), SHAPES, ids=str)
@pytest.mark.unoptimised
def test_shapes_follow_numpy(backend, a_shape, b_shape):
    (a, x), (b, y) = operand(a_shape), operand(b_shape, seed=1)
    with running(backend) as matmul:
        if backend.startswith("mma") and a_shape == (300, 4200):
            with pytest.raises(ValueError, match="at most 128 rows or columns"):
                matmul(a, b)
        else:
            assert error(matmul(a, b), x @ y) <= 3e-5  # Few outputs, so no average.


@on_fast_backends
@pytest.mark.unoptimised
def test_transposed_operands(backend):
    (a, x), (b, y) = operand((2, 72, 40)), operand((56, 72))
    with running(backend) as matmul:
        assert error(jax.jit(lambda a, b: matmul(a.mT, b.T))(a, b), x.mT @ y.T) <= 5e-6


@on_fast_backends
@pytest.mark.parametrize("in_axes", [(0, None), (None, 0), (1, 2)], ids=str)
@pytest.mark.unoptimised
def test_vmap(backend, in_axes):
    shapes = [[6, 40], [40, 64]]
    for shape, axis in zip(shapes, in_axes, strict=True):
        shape[axis or 0 : axis or 0] = [] if axis is None else [3]
    (a, x), (b, y) = map(operand, shapes)
    x, y = (v if i is None else np.moveaxis(v, i, 0) for v, i in zip((x, y), in_axes, strict=True))
    with running(backend) as matmul:
        assert error(jax.vmap(matmul, in_axes)(a, b), x @ y) <= 5e-6


@on_fast_backends
@pytest.mark.unoptimised
def test_vmap_over_more_products_than_a_grid_axis_holds(backend):
    (a, x), (b, y) = operand((70_000, 2, 4)), operand((70_000, 4, 3))
    with running(backend) as matmul:
        assert error(jax.vmap(matmul)(a, b), x @ y) <= 5e-6


@on_fast_backends
@pytest.mark.unoptimised
def test_scan_over_stacked_weights(backend):
    (a, x), (w, y) = operand((32, 48), "float32"), operand((3, 48, 48))
    with running(backend) as matmul:
        result, _ = jax.lax.scan(lambda h, w: (matmul(h, w), None), a, w)
    assert error(result, x @ y[0] @ y[1] @ y[2]) <= 2e-5


@on_fast_backends
def test_results_repeat_bit_for_bit(backend):
    (a, _), (b, _) = operand((16, 8192)), operand((8192, 256))
    with running(backend) as matmul:
        chex.assert_trees_all_equal(*(matmul(a, b) for _ in range(4)))


@on_fast_backends
@pytest.mark.parametrize("out_dtype", [jnp.bfloat16, jnp.float16])
def test_a_narrow_result_is_the_float32_one_rounded(backend, out_dtype):
    (a, _), (b, _) = operand((70, 64)), operand((64, 37))
    with running(backend) as matmul:
        narrow, wide = matmul(a, b, out_dtype=out_dtype), matmul(a, b)
    chex.assert_trees_all_equal(narrow, wide.astype(out_dtype), strict=True)


@on_fast_backends
def test_two_narrow_operands(backend):
    (a, x), (b, y) = operand((32, 300), "bfloat16"), operand((300, 32), "flyte16")
    with running(backend) as matmul:
        assert error(matmul(a, b), x @ y) <= 5e-6
        assert error(matmul(a, b, out_dtype=jnp.bfloat16), x @ y) <= 2e-3  # One rounding.


def test_the_operator_and_other_float_inputs():
    (w, y), (_, x) = operand((48, 48)), operand((48, 48), "float16")
    for a in x.astype(np.float16), jnp.asarray(x, jnp.float32), x, x.tolist():
        assert error(a @ w, x @ y) <= 1e-5
        assert error(w @ a, y @ x) <= 1e-5
    with jax.disable_jit():
        assert error(w @ w, y @ y) <= 5e-6


@pytest.mark.parametrize("scale", [2.0**-120, 2.0**127])
def test_highest_precision_holds_at_both_ends_of_the_range(scale):
    (a, x), (b, y) = stored(np.full((8, 1), (2 - 2.0**-15) * scale)), stored(np.ones((1, 8)))
    np.testing.assert_array_equal(fj.matmul(a, b, precision="highest"), x @ y)


@pytest.mark.parametrize("backend", ["xla", "xla_passes"])
@pytest.mark.parametrize(
    "kinds", [("flyte40", "float64"), ("float32", "flyte48"), ("flyte56", "flyte24")], ids="@".join
)
@pytest.mark.parametrize("n", [1, 32])
def test_wide_flytes_multiply_in_float64(x64, backend, kinds, n):
    (a, x), (b, y) = operand((32, 5000), kinds[0]), operand((5000, n), kinds[1])
    with running(backend) as matmul:
        result = matmul(a, b)
    chex.assert_type(result, jnp.float64)
    assert error(result, x @ y) <= 1e-13


@on_fast_backends
def test_narrow_flytes_stay_float32_in_64_bit_mode(x64, backend):
    (a, x), (b, y) = operand((32, 200), "float32"), operand((200, 32))
    with running(backend) as matmul:
        result = matmul(a, b)
    chex.assert_type(result, jnp.float32)
    assert error(result, x @ y) <= 1e-5


@pytest.mark.parametrize("shape", [(4096, 4096), (128, 131_072)], ids=str)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("m", [1, 2])
def test_the_cpu_never_decodes_a_whole_weight(shape, transposed, m):
    w = jax.eval_shape(lambda: fj.encode(jnp.ones(shape[::-1] if transposed else shape), "flyte24"))
    x = jax.ShapeDtypeStruct((m, shape[0]), jnp.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        compiled = jax.jit(lambda x, w: x @ (w.T if transposed else w)).lower(x, w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes / 6
