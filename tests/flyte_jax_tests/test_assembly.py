"""`fj.concatenate`, `fj.stack` and `w.at[index].set`."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flyte_jax as fj
from tests import oracle
from tests.oracle import assert_identical

pytestmark = pytest.mark.unoptimised

X, Y = oracle.round_to(np.random.default_rng(0).normal(size=(2, 4, 3)), fj.flyte24)
SPECIAL = np.array([[np.nan, -np.inf, -0.0], [2.0**-130, -(2.0**-140), 3.402e38]] * 2)
INDICES = {
    "element": (1, -1),
    "row": 2,
    "slices": np.s_[::2, 1:],
    "rows": np.array([3, 0]),
    "pairs": (np.array([0, 1]), np.array([2, 2])),
    "mask": X > 0,
}


def flyte(values):
    return fj.encode(values, fj.flyte24)


@pytest.mark.parametrize("format", ["flyte16", "flyte24", "flyte56"])
@pytest.mark.parametrize(
    ("join", "axis"), [("concatenate", 0), ("concatenate", None), ("stack", -1)]
)
@pytest.mark.optimised
def test_joining_keeps_every_bit(join, axis, format, x64):
    parts = [fj.encode(x, format) for x in (X, SPECIAL)]
    joined = jax.jit(getattr(fj, join), static_argnames="axis")(parts, axis=axis)
    exact = getattr(np, join)([oracle.round_to(x, format) for x in (X, SPECIAL)], axis)
    assert joined.format.name == format
    assert_identical(fj.decode(joined), exact)


@pytest.mark.parametrize("join", [fj.concatenate, fj.stack])
def test_only_flytes_of_one_format_join(join):
    with pytest.raises(ValueError, match=r"flyte24 and arrays\[1\] is flyte16.*astype"):
        join([flyte(X), fj.encode(X, fj.flyte16)])
    with pytest.raises(TypeError, match=r"arrays\[0\] is of type ndarray.*fj\.encode"):
        join([X, flyte(X)])
    with pytest.raises(ValueError, match="no arrays"):
        join([])


@pytest.mark.parametrize("index", INDICES.values(), ids=INDICES)
@pytest.mark.optimised
def test_set_rounds_once_to_nearest_and_keeps_the_rest(index):
    new = np.full(X[index].shape, 1 + 2**-16 + 2**-40)  # As a float32, it would be a tie.
    exact = oracle.round_to(SPECIAL, fj.flyte24)
    exact[index] = 1 + 2**-15
    assert_identical(fj.decode(flyte(SPECIAL).at[index].set(new)), exact)


@pytest.mark.parametrize(
    "values",
    [2, 2.0, [2, 2, 2], np.float16(2), jnp.int32(2), fj.encode(2.0, fj.flyte16)],
    ids=lambda values: type(values).__name__,
)
def test_set_takes_any_real_values(values):
    assert_identical(fj.decode(flyte(X).at[0].set(values)), np.vstack([[2, 2, 2], X[1:]]))


def test_set_takes_traced_indices_and_options(x64):
    put = jax.jit(lambda w, i, x: w.at[i].set(x, mode="drop", unique_indices=True))
    result = put(fj.encode(X, fj.flyte56), np.array([9, 0]), SPECIAL[:2] / 3)
    exact = np.vstack([oracle.round_to(SPECIAL[1] / 3, fj.flyte56), X[1:]])
    assert_identical(fj.decode(result), exact)


def test_set_takes_lists_of_traced_scalars():
    result = jax.jit(lambda w, i, x: w.at[0, [i, 1, 2]].set([x, x, 2.0]))(flyte(X), 0, 2.0)
    assert_identical(fj.decode(result), np.vstack([[2, 2, 2], X[1:]]))


def test_indices_that_may_repeat_are_written_in_one_scatter():
    def scatters(**options):
        program = jax.make_jaxpr(lambda w, i: w.at[i].set(Y[:2], **options))
        return str(program(flyte(X), np.array([1, 1]))).count(" scatter[")

    assert (scatters(), scatters(unique_indices=True)) == (1, 2)


PROGRAMS = {
    "concatenate": lambda xp, v, w, fixed: xp.concatenate([v, fixed, w[:2], v]),
    "stack": lambda xp, v, w, fixed: xp.stack([fixed, w, v], 1).transpose(2, 0, 1),
    "set a flyte": lambda xp, v, w, fixed: v.at[1:3].set(w[0]),
    "set a constant": lambda xp, v, w, fixed: v.at[0].set(1.0),
    "set a result": lambda xp, v, w, fixed: v.at[0].set(2 * w[1]),
    "set in a constant": lambda xp, v, w, fixed: fixed.at[0].set(w[1]),
    "set repeated rows": lambda xp, v, w, fixed: v.at[np.array([1, 1, 0])].set(2 * w[:3]),
    "set rows of a constant": lambda xp, v, w, fixed: fixed.at[np.array([1, 0])].set(w[:2]),
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_gradients_are_those_of_the_decoded_values(program):
    def loss(v, w, fixed, xp):
        return jnp.sum(program(xp, v, w, fixed) ** 3)

    flytes = flyte(X), flyte(Y), flyte(X[::-1])
    result = jax.jit(fj.value_and_grad(loss, (0, 1)), static_argnums=3)(*flytes, fj)
    plain = jax.jit(jax.value_and_grad(loss, (0, 1)), static_argnums=3)
    chex.assert_trees_all_close(result, plain(*fj.decode_tree(flytes), jnp), rtol=1e-5)


def test_a_derivative_that_would_be_lost_is_refused():
    with pytest.raises(TypeError, match="Encoding has no derivative"):
        fj.grad(lambda x: jnp.sum(flyte(X).at[0].set(x) * 1))(1.0)
    with pytest.raises(TypeError, match="computes on the leaves"):
        fj.grad(lambda w: jax.tree.leaves(fj.stack([w, flyte(X)]))[-1].sum())(flyte(Y))


def test_results_stay_sharded():
    mesh = jax.make_mesh((4,), ("rows",))
    w = jax.device_put(flyte(X), jax.NamedSharding(mesh, jax.P("rows", None)))
    with jax.set_mesh(mesh):
        assert w.sharding.spec == fj.concatenate([w, w], 1).sharding.spec == jax.P("rows", None)
        assert fj.stack([w, w]).transpose(1, 2, 0).sharding.spec == jax.P("rows", None, None)
        assert w.at[:, 0].set(1, out_sharding=w.sharding).sharding == w.sharding
        assert repr(w) == repr(flyte(X))
