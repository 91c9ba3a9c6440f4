"""Derivatives of `matmul`, against the products that calculus gives in float64."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from jax.experimental.jet import jet

import flyte_jax as fj
from tests.products import (
    BACKENDS,
    FAST_BACKENDS,
    GPU,
    MMA,
    as_if_on,
    error,
    kernels,
    operand,
    running,
)

pytestmark = pytest.mark.unoptimised


def sum_to(shape, gradient):
    gradient = gradient.sum(tuple(range(gradient.ndim - len(shape))))
    return gradient.sum(tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


def check_gradients(product, a, b, x, y, transposed=False):
    y = y.mT if transposed else y
    g, weights = operand((x @ y).shape, "float32", seed=2)
    da, db = jax.jit(fj.grad(lambda a, b: jnp.vdot(product(a, b), g, precision="highest"), (0, 1)))(
        a, b
    )
    chex.assert_type([da, db], jnp.float32)
    assert error(da, sum_to(x.shape, weights @ y.mT)) <= 1e-5
    assert error(db.mT if transposed else db, sum_to(y.shape, x.mT @ weights)) <= 1e-5


@pytest.mark.parametrize("backend", BACKENDS)
def test_both_gradients(backend):
    (a, x), (b, y) = operand((24, 40), "float32"), operand((40, 56))
    with running(backend) as matmul:
        check_gradients(matmul, a, b, x, y)


@pytest.mark.parametrize("backend", ["xla", GPU, *MMA])
@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [((3, 8, 40), (40, 24)), ((8, 40), (3, 40, 24)), ((2, 1, 8, 40), (3, 40, 24))],
    ids=str,
)
def test_broadcast_operands_sum_their_gradients(backend, a_shape, b_shape):
    (a, x), (b, y) = operand(a_shape), operand(b_shape, "flyte16")
    with running(backend) as matmul:
        check_gradients(matmul, a, b, x, y)


@pytest.mark.parametrize("backend", FAST_BACKENDS)
def test_a_transposed_weight(backend):
    (a, x), (b, y) = operand((3, 8, 40), "float32"), operand((24, 40))
    with running(backend) as matmul:
        check_gradients(lambda a, b: matmul(a, b.T), a, b, x, y, transposed=True)


@pytest.mark.parametrize(
    "product",
    [
        pytest.param(jax.vmap(fj.matmul, (0, None)), id="vmap"),
        pytest.param(jax.checkpoint(fj.matmul), id="remat"),
        pytest.param(lambda a, b: jax.lax.map(lambda row: row @ b, a), id="scan"),
        pytest.param(lambda a, b: a[:, :8] @ b[:8] + a[:, 8:] @ b[8:], id="indexing"),
    ],
)
def test_under_transformations(product):
    (a, x), (b, y) = operand((24, 40)), operand((40, 56))
    check_gradients(product, a, b, x, y)


def test_gradients_for_each_example():
    (a, x), (b, y) = operand((5, 40), "float32"), operand((40, 24))
    db = jax.vmap(fj.grad(lambda b, a: jnp.sum((a @ b) ** 2) / 2), (None, 0))(b, a)
    assert error(db, x[:, :, None] * (x @ y)[:, None, :]) <= 1e-5


@pytest.mark.optimised
def test_a_weight_shared_under_vmap_gets_one_gradient():
    a, b = jnp.ones((512, 256)), fj.encode(jnp.ones((256, 256)), "flyte24")
    gradient = jax.jit(fj.grad(lambda b, a: jnp.sin(jax.vmap(lambda row: row @ b)(a)).sum()))
    temporary_bytes = gradient.lower(b, a).compile().memory_analysis().temp_size_in_bytes
    assert temporary_bytes < 512 * b.size * 4 / 2


@pytest.mark.optimised
def test_a_gradient_is_summed_in_float32():
    def total(w):
        return jax.lax.map(lambda x: x @ w, jnp.ones((1000, 1))).sum()

    assert fj.grad(total)(fj.encode(jnp.ones((1, 1)), "flyte24")) == 1000


@pytest.mark.parametrize("kind", ["float32", "bfloat16"])
def test_jax_grad_passes_a_frozen_flyte(kind):
    (a, x), (b, y) = operand((24, 40), kind), operand((40, 56))
    da = jax.grad(lambda a, b: jnp.sum((a @ b) ** 2) / 2)(a, b)
    chex.assert_type(da, a.dtype)
    assert error(da, x @ y @ y.T) <= (2e-5 if kind == "float32" else 4e-3)


@pytest.mark.parametrize("out_dtype", [jnp.float8_e4m3fn, jnp.float16, jnp.float64])
def test_any_result_type_has_a_gradient(x64, out_dtype):
    (a, x), (b, _) = operand((4, 8), "float32"), operand((8, 6))
    db = fj.grad(lambda b: fj.matmul(a, b, out_dtype=out_dtype).astype(jnp.float32).sum())(b)
    assert error(db, x.T @ np.ones((4, 6))) <= 1e-5


@pytest.mark.optimised
def test_wide_gradients_are_float64(x64):
    (a, x), (b, y) = operand((24, 40), "flyte40"), operand((40,), "float64")
    da, db = fj.grad(lambda a, b: jnp.sum((a @ b) ** 2) / 2, (0, 1))(a, b)
    assert error(da, np.outer(x @ y, y)) <= 1e-13
    assert error(db, x.T @ x @ y) <= 1e-13


def test_forward_mode_and_second_derivatives():
    (a, x), (b, y) = operand((12,), "float32"), operand((12, 20))

    def loss(a, b):
        return jnp.sum((a @ b) ** 2) / 2

    assert error(jax.jacfwd(fj.matmul)(a, b), y.T) <= 1e-5
    assert error(jax.hessian(loss)(a, b), y @ y.T) <= 2e-5
    # The inner gradient is x xᵀ y, so the sum of its entries has this one.
    second = fj.grad(lambda b: fj.grad(loss, 1)(a, b).sum())(b)
    assert error(second, np.outer(x * x.sum(), np.ones(20))) <= 2e-5


@pytest.mark.parametrize("format", ["flyte16", "flyte24"])
def test_jax_grad_of_a_flyte_raises(format):
    w = fj.encode(jnp.ones((4, 4)), format)
    with pytest.raises(TypeError, match=r"fj\.grad"):
        jax.grad(lambda w: (jnp.ones(4) @ w).sum(), allow_int=True)(w)


@pytest.mark.lowering
def test_backward_products_run_on_the_kernels():
    a, b = jnp.ones((128, 256)), fj.encode(jnp.ones((256, 512)), "flyte24")
    with as_if_on():
        names = kernels(fj.grad(lambda a, b: jnp.sin(a @ b).sum(), (0, 1)), a, b)
    assert sum(name.startswith("flyte_gemm") for name in names) == 3


@pytest.mark.parametrize("is_jitted", [False, True])
def test_jet_gives_the_derivatives_of_products(is_jitted):
    x, v, raw = np.random.default_rng(0).normal(size=(3, 4, 4)).astype(np.float32)
    w = fj.encode(raw, fj.flyte24)

    def function(w, x):
        return fj.matmul(x @ w.T, x)

    function = jax.jit(function) if is_jitted else function
    value, series = jet(lambda x: function(w, x), (x,), ([v, 0 * v, 0 * v],))
    x, v, w = (np.asarray(y, np.float64) for y in (x, v, fj.decode(w).T))
    expected = [x @ w @ x, v @ w @ x + x @ w @ v, 2 * v @ w @ v, 0 * v]
    np.testing.assert_allclose([value, *series], expected, atol=1e-4)


def test_checkify_sees_the_nan_that_a_product_makes():
    checked = checkify.checkify(fj.matmul, checkify.float_checks)
    w = fj.encode(np.float32([[1, 0], [2, 3]]), fj.flyte24)
    assert checked(jnp.ones((2, 2)), w)[0].get() is None
    assert "nan" in checked(jnp.full((2, 2), jnp.inf), w)[0].get()
