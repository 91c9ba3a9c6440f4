"""`lift` enters checkpoints and custom derivatives under JAX's newer implementations of them."""

import jax
import jax.numpy as jnp
import pytest

import flyte_jax as fj
from tests.flyte_jax_tests.lifting import (
    assert_close,
    check,
    floats,
    on_decoded,
    primitives,
    weight,
)


def layer(w, x):
    return jnp.sin(x @ w)


def checkpointed():
    return jax.checkpoint(layer, policy=jax.checkpoint_policies.dots_saveable)


def with_jvp():
    function = jax.custom_jvp(layer)
    function.defjvp(lambda at, by: (layer(*at), 3 * by[1] @ at[0]))
    return function


def with_vjp():
    function = jax.custom_vjp(layer)
    function.defvjp(lambda w, x: (layer(w, x), w), lambda w, g: (None, 3 * g @ w.T))
    return function


FLAGS = {"jax_remat3": checkpointed, "jax_custom_jvp3": with_jvp, "jax_custom_vjp3": with_vjp}


@pytest.fixture(params=FLAGS)
def function(request):
    if not hasattr(jax.config, request.param):
        pytest.skip(f"This release has no {request.param}.")
    before = getattr(jax.config, request.param)
    jax.config.update(request.param, True)
    yield FLAGS[request.param]()
    jax.config.update(request.param, before)


@pytest.mark.parametrize("batched", [False, True])
def test_the_body_reads_the_flyte_and_the_derivative_holds(function, batched):
    w, x = weight(24, 24), floats(3, 8, 24)
    function = jax.vmap(function, (None, 0)) if batched else function
    assert "call_hi_primitive" in primitives(function, fj.decode(w), x)

    def loss(w, x):
        return jnp.sum(jnp.square(function(w, x)))

    is_entered = jax.__version_info__ >= (0, 11) or not jax.config.jax_remat3
    for program in loss, jax.grad(loss, 1):
        (report,) = check(program, w, x, tolerance=1e-4).weights
        assert not is_entered or (report.products and not report.decoded)
    outside = jax.jit(jax.grad(fj.lift(loss), 1))(w, x)
    assert_close(outside, on_decoded(jax.grad(loss, 1), w, x), 1e-4)
