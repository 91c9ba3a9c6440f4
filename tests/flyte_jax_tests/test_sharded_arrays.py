"""Flytes on four devices: placement, rounding, gradients and updates."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import flyte_jax as fj
from tests import oracle

RAW, X = np.random.default_rng(0).normal(size=(2, 16, 8)).astype(np.float32)
W = oracle.round_to(RAW, fj.flyte24)
COLLECTIVES = ("all-gather", "all-reduce", "all-to-all", "collective-permute")


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def mesh(request):
    return jax.make_mesh((2, 2), ("x", "y"), (request.param,) * 2, devices=jax.devices("cpu"))


def place(tree, mesh, *spec):
    return jax.device_put(tree, NamedSharding(mesh, P(*spec)))


def shard_shapes(tree):
    return {leaf.sharding.shard_shape(leaf.shape) for leaf in jax.tree.leaves(tree) if leaf.ndim}


def run_without_communication(fun, *args):
    compiled = jax.jit(fun).lower(*args).compile()
    assert not [name for name in COLLECTIVES if name in compiled.as_text()]
    return compiled(*args)


def assert_close(actual, expected):
    chex.assert_trees_all_close(oracle.widen(actual), expected, rtol=1e-5, atol=1e-6)


def loss(w, x):
    return jnp.sum(fj.decode(w) ** 2 * x) / 2


def test_one_spec_shards_every_plane(mesh):
    w = place(fj.encode(RAW, fj.flyte24), mesh, "x", "y")
    assert shard_shapes(w) == {(8, 4)}
    with jax.set_mesh(mesh):
        transposed = run_without_communication(lambda w: fj.decode(w.T), w)
        by_rows = jax.jit(lambda w: w, out_shardings=P(("x", "y")))(w)
    assert shard_shapes(transposed) == {(4, 8)}
    assert shard_shapes(by_rows) == {(4, 8)}
    oracle.assert_identical(transposed, W.T)
    assert fj.to_bytes(by_rows) == fj.to_bytes(fj.encode(RAW, fj.flyte24))


@pytest.mark.parametrize("spec", [("x", "y"), (None, ("y", "x"))], ids=["tiles", "columns"])
def test_one_key_gives_the_same_bits_on_one_device_and_on_four(mesh, spec):
    def encode(x):
        return fj.encode(x, fj.flyte24, "stochastic", jax.random.key(0))

    x, alone = place(RAW, mesh, *spec), fj.to_bytes(encode(RAW))
    assert fj.to_bytes(encode(x)) == alone
    with jax.set_mesh(mesh):
        w = run_without_communication(encode, x)
    assert shard_shapes(w) == shard_shapes(x)
    assert fj.to_bytes(w) == alone


def test_float64_is_narrowed_in_place(mesh, x64):
    x = place(RAW.astype(np.float64), mesh, "x", "y")
    w = run_without_communication(lambda x: fj.encode(x, fj.flyte24), x)
    oracle.assert_identical(fj.decode(w), W)


def test_gradients_are_sharded_like_their_flytes(mesh):
    w, x = place((fj.encode(RAW, fj.flyte24), X), mesh, "x", "y")
    with jax.set_mesh(mesh):
        gradient = run_without_communication(fj.grad(loss), w, x)
    assert shard_shapes(gradient) == {(8, 4)}
    assert_close(gradient, W * X)


@pytest.mark.parametrize("format", oracle.NARROW)
def test_gradients_around_shard_map(mesh, format):
    @jax.shard_map(mesh=mesh, in_specs=(P(None, "y"), P("x", None, "y")), out_specs=P())
    def total(w, batch):
        return jax.lax.psum(loss(w, batch[0]), ("x", "y"))

    w = place(fj.encode(RAW, format), mesh, None, "y")
    batch, values = place(np.stack([X, 2 * X]), mesh, "x", None, "y"), oracle.round_to(RAW, format)
    with jax.set_mesh(mesh):
        assert_close(jax.jit(fj.grad(total))(w, batch), 3 * values * X)
        assert_close(jax.jit(jax.grad(total, argnums=1))(w, batch), np.stack([values**2 / 2] * 2))


def test_gradients_and_rounding_inside_shard_map(mesh):
    @jax.shard_map(mesh=mesh, in_specs=(P(None, "y"), P("x", None, "y")), out_specs=P(None, "y"))
    def descend(w, batch):
        gradient = fj.grad(loss)(w, batch[0])  # Summed over "x", along which `w` is replicated.
        key = jax.random.fold_in(jax.random.key(0), jax.lax.axis_index("y"))
        return gradient, fj.apply_updates(w, -gradient, key=key)

    w = place(fj.encode(RAW, fj.flyte24), mesh, None, "y")
    with jax.set_mesh(mesh):
        gradient, w = jax.jit(descend)(w, place(np.stack([X, 2 * X]), mesh, "x", None, "y"))
    assert_close(gradient, 3 * W * X)
    chex.assert_trees_all_close(oracle.widen(fj.decode(w)), W - 3 * W * X, rtol=2**-15, atol=1e-6)


def test_a_spec_for_each_plane_cannot_give_a_wrong_gradient(mesh):
    w = place(fj.encode(RAW[:2], fj.flyte24), mesh, "x")
    specs = jax.tree.map(lambda _: P("x"), w)
    first_rows = jax.shard_map(
        lambda w: fj.decode(w[0]), mesh=mesh, in_specs=(specs,), out_specs=P("x")
    )
    with jax.set_mesh(mesh), pytest.raises(ValueError, match=r"\(1, 8\).*\(2, 8\).*one spec"):
        jax.jit(fj.grad(lambda w: first_rows(w).sum()))(w)


def test_round_to_with_a_key_for_each_device(mesh):
    @jax.shard_map(mesh=mesh, in_specs=P(), out_specs=P("x"))
    def twice(x):
        key = jax.random.fold_in(jax.random.key(0), jax.lax.axis_index("x"))
        return fj.round_to(x, fj.flyte24, "stochastic", key)

    with jax.set_mesh(mesh):
        gradient = jax.jit(jax.grad(lambda x: twice(x).sum()))(place(X, mesh))
    assert_close(gradient, np.full(X.shape, 2.0))


def test_an_optimiser_step_gives_the_same_bits_on_one_device_and_on_four(mesh):
    optimizer = fj.compress_state(optax.rmsprop(1e-3), fj.flyte16, key=jax.random.key(0))

    def step(w, grads):
        updates, state = optimizer.update(grads, optimizer.init(w), w)
        return fj.apply_updates(w, updates, key=jax.random.key(1)), state

    args = fj.encode(RAW, fj.flyte24), X
    alone, args = jax.jit(step)(*args), place(args, mesh, "x", "y")
    with jax.set_mesh(mesh):
        together = run_without_communication(step, *args)
    assert shard_shapes(together) == {(8, 4)}
    chex.assert_trees_all_equal(*jax.device_get((together, alone)))
