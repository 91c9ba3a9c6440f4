"""Under `lift`, a product reads a bfloat16 weight that the function casts to float32."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

import flyte_jax as fj
from tests.flyte_jax_tests.lifting import assert_close, equations, floats, on_decoded


def widened(function, *args):
    """Returns the shapes of the bfloat16 arrays that a function converts."""
    casts = [e for e in equations(function, *args) if e.primitive.name == "convert_element_type"]
    return [e.invars[0].aval.shape for e in casts if e.invars[0].aval.dtype == jnp.bfloat16]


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
        assert w.shape in widened(both, w, x)
        expected = on_decoded(both, w, x)
        for step in fj.lift(both), jax.grad(fj.lift(loss), (0, 1)):
            assert w.shape not in widened(step, w, x)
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
    assert_close(fj.lift(function)(*args), on_decoded(function, *args))
