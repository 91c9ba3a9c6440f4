"""Gradients with respect to flytes are right or raise. None is silently zero."""

import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.flatten_util import ravel_pytree

import flyte_jax as fj
from tests import oracle

pytestmark = pytest.mark.unoptimised

RAW, X = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)
W = oracle.round_to(RAW, fj.flyte24)


def assert_close(actual, expected):
    chex.assert_type(actual, jnp.float32)
    chex.assert_shape(actual, np.shape(expected))
    chex.assert_trees_all_close(oracle.widen(actual), expected, rtol=1e-5, atol=1e-6)


def loss(w, x):
    """Its derivatives are w²x by w, and w³/3 by x."""
    return jnp.sum(fj.decode(w) ** 3 * x) / 3


def scanned(w, x):
    return lax.scan(lambda total, row: (total + loss(*row), None), 0.0, (w, x))[0]


def carried(w, x):
    return lax.scan(lambda w, _: (w, loss(w, x) / 2), w, length=2)[1].sum()


SAME_LOSS = {
    "plain": loss,
    "jit": jax.jit(loss),
    "vmap": lambda w, x: jax.vmap(loss, in_axes=1)(w, x).sum(),
    "scan over": scanned,
    "scan carry": carried,
    "remat": jax.checkpoint(loss),
    "remat of scan": jax.checkpoint(scanned),
    "cond": lambda w, x: lax.cond(x[0, 0] < 9, loss, lambda w, x: 0.0, w, x),
    "transposed": lambda w, x: loss(w.T, x.T),
    "reshaped": lambda w, x: loss(w.reshape(2, 2, 3).mT, x.reshape(2, 2, 3).mT),
    "sliced": lambda w, x: loss(w[0], x[0]) + loss(w[1:], x[1:]),
}
each_way = pytest.mark.parametrize("fun", SAME_LOSS.values(), ids=SAME_LOSS)


@pytest.fixture
def w():
    return fj.encode(RAW, fj.flyte24)


@each_way
def test_gradients_through(fun, w):
    value, (by_w, by_x) = jax.jit(fj.value_and_grad(fun, argnums=(0, 1)))(w, X)
    assert_close(value, np.sum(W**3 * X) / 3)
    assert_close(by_w, W**2 * X)
    assert_close(by_x, W**3 / 3)


@each_way
def test_jax_grad_works_beside_a_frozen_flyte(fun):
    # flyte16 is the hard case: JAX could differentiate its only plane.
    by_x = jax.jit(jax.grad(fun, argnums=1))(fj.encode(RAW, fj.flyte16), X)
    assert_close(by_x, oracle.round_to(RAW, fj.flyte16) ** 3 / 3)


@each_way
def test_jax_grad_of_a_flyte16_points_to_fj_grad(fun):
    with pytest.raises(TypeError, match=r"fj\.grad"):
        jax.jit(jax.grad(fun)).trace(fj.encode(RAW, fj.flyte16), X)


@pytest.mark.parametrize("format", ["flyte16", *oracle.WIDE])
def test_gradients_have_the_decoded_type(format, x64):
    x = X.astype(oracle.dtype(format))
    gradient = jax.jit(fj.grad(loss))(fj.encode(RAW, format), x)
    chex.assert_type(gradient, x.dtype)
    expected = oracle.round_to(RAW, format) ** 2 * x
    chex.assert_trees_all_close(oracle.widen(gradient), expected, rtol=8 * np.finfo(x.dtype).eps)


@pytest.mark.parametrize("format", oracle.NARROW)
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
def test_a_thousand_uses_sum_to_a_thousand(format, dtype):
    def total(w):
        return lax.scan(lambda s, _: (s + jnp.float32(w.astype(dtype)), None), 0.0, length=1000)[0]

    assert_close(jax.jit(fj.grad(total))(fj.encode(1.0, format)), 1000.0)


def test_repeated_indices_add_up(w):
    ids = np.array([0, 2, 2] * 300)
    gradient = jax.jit(fj.grad(lambda w: fj.decode(w[ids]).sum()))(w)
    assert_close(gradient, np.outer([300, 0, 600, 0], np.ones(3)))


def test_per_example_and_per_weight_gradients(w):
    assert_close(jax.vmap(fj.grad(loss), (None, 0))(w[0], X), W[0] ** 2 * X)
    assert_close(jax.vmap(fj.grad(loss))(w, X), W**2 * X)


def test_an_axis_for_each_plane_cannot_give_a_wrong_gradient(w):
    by_rows = jax.vmap(loss, (jax.tree.map(lambda _: 0, w), 0))
    with pytest.raises(ValueError, match=r"\(3,\).*\(4, 3\).*one spec or axis"):
        fj.grad(lambda w: by_rows(w, X).sum())(w)


def test_trees_argnums_keywords_and_aux(w):
    def fun(label, params, *, scale):
        return scale * loss(params["w"], params["x"]), (label, params["w"])

    params = {"w": w, "x": X, "unused": w}
    grads, (label, returned) = fj.grad(fun, argnums=-1, has_aux=True)(7, params, scale=2.0)
    assert_close(grads["w"], 2 * W**2 * X)
    assert_close(grads["x"], 2 * W**3 / 3)
    assert_close(grads["unused"], 0 * W)
    assert label == 7
    chex.assert_trees_all_equal(returned, w)


def test_stop_gradient_freezes_a_flyte(w):
    assert_close(fj.grad(lambda w: loss(w, X) + loss(lax.stop_gradient(w), X))(w), W**2 * X)
    w16 = fj.encode(RAW, fj.flyte16)
    grads = jax.grad(lambda pair: loss(lax.stop_gradient(pair[0]), pair[1]))((w16, X))
    assert_close(grads[1], oracle.round_to(RAW, fj.flyte16) ** 3 / 3)


@pytest.mark.optimised
def test_the_tap_takes_no_memory():
    w = jax.eval_shape(lambda: fj.encode(jnp.zeros((512, 512)), fj.flyte24))
    gradient = jax.jit(fj.grad(lambda w: jnp.sum(fj.decode(w) ** 2)))
    assert gradient.lower(w).compile().memory_analysis().temp_size_in_bytes < w.size


@pytest.mark.parametrize("name", ["plain", "vmap", "scan over", "scan carry", "remat of scan"])
def test_second_derivatives(name, w):
    fun = SAME_LOSS[name]

    @jax.jit
    def derivatives(w, x):
        return (
            fj.grad(lambda w: fj.grad(fun)(w, x).sum())(w),
            fj.grad(lambda w: jax.grad(fun, argnums=1)(w, x).sum())(w),
            fj.grad(lambda w: jax.jvp(lambda x: fun(w, x), (x,), (x,))[1])(w),
            jax.jvp(lambda x: fj.grad(fun)(w, x), (x,), (x,))[1],
        )

    expected = (2 * W * X, W**2, W**2 * X, W**2 * X)
    for actual, right in zip(derivatives(w, X), expected, strict=True):
        assert_close(actual, right)


@pytest.mark.parametrize("name", ["plain", "scan over", "remat of scan"])
def test_jax_grad_of_a_gradient_raises_too(name):
    def by_x(w):
        return jax.grad(SAME_LOSS[name], argnums=1)(w, X).sum()

    with pytest.raises(TypeError, match=r"fj\.grad"):
        jax.jit(jax.grad(by_x)).trace(fj.encode(RAW, fj.flyte16))


def test_nested_gradients_keep_their_variables_apart(w):
    def inner_gradient(outer):
        return fj.grad(lambda inner: loss(inner, fj.decode(outer)))(outer).sum()

    assert_close(fj.grad(inner_gradient)(w), 3 * W**2)


def test_jax_grad_of_a_flyte24_raises(w):
    with pytest.raises(TypeError, match="int8"):
        jax.grad(loss)(w, X)
    with pytest.raises(TypeError, match=r"fj\.grad"):
        jax.grad(loss, allow_int=True)(w, X)
    with pytest.raises(TypeError, match=r"fj\.grad"):
        jax.vjp(loss, w, X)


def test_allow_int_gives_no_usable_zero_for_a_wide_flyte(x64):
    gradient = jax.grad(loss, allow_int=True)(fj.encode(RAW, fj.flyte40), W)
    with pytest.raises(TypeError, match=r"fj\.grad"):
        fj.decode(gradient)


def test_forward_mode_on_a_flyte_raises():
    w = fj.encode(RAW, fj.flyte16)
    with pytest.raises(TypeError, match=r"fj\.grad"):
        jax.jvp(fj.decode, (w,), (w,))
    with pytest.raises(TypeError, match=r"fj\.grad"):
        jax.jacfwd(lambda w: fj.grad(loss)(w, X))(w)


def test_a_flyte_in_aux_cannot_lose_an_outer_gradient(w):
    def through_aux(w):
        return loss(fj.grad(lambda w: (loss(w, X), w), has_aux=True)(w)[1], X)

    with pytest.raises(TypeError, match=r"auxiliary.*fj\.decode"):
        fj.grad(through_aux)(w)


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
def test_encoding_refuses_a_gradient(wrap):
    with pytest.raises(TypeError, match=r"fj\.round_to"):
        jax.grad(wrap(lambda x: fj.decode(fj.encode(x, fj.flyte24)).sum()))(X)


@pytest.mark.parametrize("rounding", ["nearest", "truncate", "stochastic"])
@pytest.mark.optimised
def test_round_to_is_straight_through(rounding):
    def round_to(x):
        return fj.round_to(x, fj.flyte16, rounding, jax.random.key(0))

    def cubes(x):
        return lax.map(lambda row: round_to(row) ** 3, x).sum() / 3

    @jax.jit
    def derivatives(x):
        return lax.map(round_to, x), *jax.jvp(jax.grad(jax.checkpoint(cubes)), (x,), (x,))

    rounded, first, second = derivatives(X)
    assert_close(first, oracle.widen(rounded) ** 2)
    assert_close(second, 2 * oracle.widen(rounded) * X)


def test_round_to_gives_the_gradient_the_type_of_its_input():
    x = jnp.array([1, jnp.inf], jnp.bfloat16)
    gradient = jax.vmap(jax.grad(lambda x: fj.round_to(x, fj.flyte24)))(x)
    chex.assert_trees_all_equal(gradient, jnp.ones_like(x), strict=True)


def squares(tree):
    return sum(jnp.sum(leaf.astype(jnp.float32) ** 2) for leaf in jax.tree.leaves(tree))


@jax.custom_vjp
def opaque(x):
    return x


opaque.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))


def late_in_a_scan(w):
    """The leaves reach the total only after the carries have changed places twice."""

    def step(carry, _):
        first, second, total = carry
        return (squares(w), first, total + second), None

    return lax.scan(step, (0.0, 0.0, 0.0), length=3)[0][2]


ON_LEAVES = {
    "squares": squares,
    "optax": optax.tree.norm,
    "ravel": lambda w: jnp.linalg.norm(ravel_pytree(w)[0]),
    "beside a true loss": lambda w: loss(w, X) + squares(w) / 100,
    "moved": lambda w: squares(w.T[1]),
    "jit": jax.jit(squares),
    "remat": jax.checkpoint(squares),
    "vmap": lambda w: jax.vmap(squares)(w).sum(),
    "scan": lambda w: lax.map(squares, w).sum(),
    "carry": late_in_a_scan,
    "cond": lambda w: lax.cond(X[0, 0] < 9, squares, lambda w: 0.0, w),
    "shard_map": jax.shard_map(
        squares, mesh=jax.sharding.AbstractMesh((2,), ("x",)), in_specs=jax.P(), out_specs=jax.P()
    ),
    "custom_vjp": lambda w: opaque(squares(w)),
    "outer gradient": lambda w: fj.grad(loss)(w, X).sum() * squares(w),
}


@pytest.mark.parametrize("format", ["flyte16", "flyte24"])
@pytest.mark.parametrize("fun", ON_LEAVES.values(), ids=ON_LEAVES)
def test_leaves_taken_for_values_are_refused(fun, format):
    refused = pytest.raises(TypeError, match=r"leaves.*fj\.decode_tree")
    with jax.numpy_dtype_promotion("standard"), refused:
        jax.eval_shape(fj.grad(fun), fj.encode(RAW, format))


@pytest.mark.parametrize("format", ["flyte24", "flyte40"])
def test_a_penalty_needs_the_decoded_tree(format, x64):
    params = {"w": fj.encode([1.001, 2.003, 3.005], format)}
    with pytest.raises(TypeError, match=r"fj\.decode_tree"):
        fj.value_and_grad(squares)(params)
    value, grads = fj.value_and_grad(lambda params: squares(fj.decode_tree(params)))(params)
    np.testing.assert_allclose([value, *grads["w"]], [14.044, 2.002, 4.006, 6.01], rtol=1e-4)


def round_trip(tree):
    flat, unravel = ravel_pytree(tree)
    return unravel(flat)


KEEPS_THE_TREE = {
    "stack": lambda tree: jax.tree.map(lambda leaf: jnp.stack([leaf, leaf])[1], tree),
    "where": lambda tree: jax.tree.map(lambda leaf: jnp.where(X > 0, leaf, leaf), tree),
    "barrier": lax.optimization_barrier,
    "device_put": jax.device_put,
    "ravel": round_trip,
    "carry": lambda tree: lax.scan(lambda tree, _: (tree, None), tree, length=2)[0],
    "custom_vjp": opaque,
}


@pytest.mark.parametrize("move", KEEPS_THE_TREE.values(), ids=KEEPS_THE_TREE)
def test_leaves_may_be_moved_together_with_plain_arrays(move, w):
    with jax.numpy_dtype_promotion("standard"):
        by_w, by_x = jax.jit(fj.grad(lambda pair: loss(*move(pair))))((w, X))
    assert_close(by_w, W**2 * X)
    assert_close(by_x, W**3 / 3)


def test_the_function_runs_once_and_may_branch_on_values(w):
    calls = []

    def fun(w):
        calls.append(w)
        return loss(w, X) if fj.decode(w)[0, 0] < 9 else 0.0

    assert_close(fj.grad(fun)(w), W**2 * X)
    assert len(calls) == 1


def test_what_jax_grad_refuses_is_refused(w):
    with pytest.raises(TypeError, match="scalar-output"):
        fj.grad(fj.decode)(w)
    with pytest.raises(TypeError, match="int32"):
        fj.grad(lambda pair: loss(pair[0], X))((w, jnp.arange(3)))
    with pytest.raises(TypeError, match="argnums=2"):
        fj.grad(loss, argnums=2)(w, X)


def test_a_gradient_passes_a_change_of_format(w):
    gradient = fj.grad(lambda w: loss(w.astype(fj.flyte16), X))(w)
    assert_close(gradient, oracle.round_to(W, fj.flyte16) ** 2 * X)


@pytest.mark.parametrize("format", ["flyte24", "flyte40"])
def test_a_filter_that_splits_a_flyte_names_the_one_that_works(format, x64):
    params, _ = eqx.partition({"w": fj.encode(RAW, format)}, eqx.is_inexact_array)
    with pytest.raises(TypeError, match=r"Partition with eqx\.is_array"):
        fj.grad(lambda params: 0.0)(params)


def test_fj_grad_reaches_a_wide_flyte_that_equinox_leaves_frozen(x64):
    def loss(w):
        return jnp.sum(fj.decode(w) ** 2)

    w = fj.encode(np.array([1.0, 2.0]), fj.flyte40)
    assert jax.tree.leaves(eqx.filter_grad(loss)(w)) == []
    np.testing.assert_array_equal(fj.grad(loss)(w), [2, 4])
