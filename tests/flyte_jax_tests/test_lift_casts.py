"""Under `lift`, a product reads a bfloat16 weight that the function casts to float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flyte_jax as fj
from tests.flyte_jax_tests.lifting import assert_close, equations, floats, on_decoded
from tests.products import error


def read_as(function, w, x):
    """Returns the types in which the products read an array of the weight's size."""
    products = [e for e in equations(function, w, x) if e.primitive.name == "flyte_matmul"]
    matrices = [matrix for e in products for matrix in e.params["tree"].unflatten(e.invars)]
    planes = [plane.aval for matrix in matrices for plane in matrix.planes]
    return {plane.dtype.name for plane in planes if plane.size == w.size}


def dense(w, x):
    return nn.Dense(24, use_bias=False).apply({"params": {"kernel": w}}, x)


def tied(w, x):
    w = w.astype(jnp.float32)
    return jnp.tanh(x @ w) @ w.T


@pytest.mark.parametrize("layer", [dense, tied])
def test_no_copy_is_made_in_a_step(layer):
    w, x = floats(32, 24).astype(jnp.bfloat16), floats(8, 32)
    with jax.numpy_dtype_promotion("standard"):
        loss = lambda w, x: jnp.sum(jnp.sin(layer(w, x)))  # noqa: E731
        both = jax.grad(loss, (0, 1))
        expected = on_decoded(both, w, x)
        for step in fj.lift(both), jax.grad(fj.lift(loss), (0, 1)):
            assert read_as(step, w, x) == {"bfloat16"}
            by_w, by_x = jax.jit(step)(w, x)
            assert_close(by_w, expected[0], 1e-2)
            assert_close(by_x, expected[1], 1e-4)


@pytest.mark.parametrize(
    "other", [lambda w: w.T, lambda w: w / 3, lambda w: jnp.dot(w.T, w, precision="F32_F32_F32")]
)
def test_a_cast_that_has_another_reader_is_kept(other):
    def function(w, x):
        w = w.astype(jnp.float32)
        return x @ w, other(w)

    args = floats(32, 24).astype(jnp.bfloat16), floats(8, 32)
    assert "bfloat16" not in read_as(fj.lift(function), *args)
    assert_close(fj.lift(function)(*args), on_decoded(function, *args))


def test_the_gradients_of_several_products_add_up_in_float32():
    def difference(w, a, b):
        w = w.astype(jnp.float32)
        return (a @ w - b @ w).sum()

    w, a = floats(8, 8).astype(jnp.bfloat16), floats(4, 8)
    b = a + floats(4, 8, seed=2) / 1000
    exact = np.repeat((np.float64(a) - np.float64(b)).sum(0)[:, None], 8, 1)
    assert error(jax.grad(fj.lift(difference))(w, a, b), exact) < 5e-3
