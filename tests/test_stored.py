"""Pickles and Orbax checkpoints that users wrote with d8c74ae open. Never regenerate `stored/`."""

import dataclasses
import pickle
from pathlib import Path

import chex
import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import flyte_jax as fj
import hrm
from tests import oracle
from tests.stored import objects

STORED = Path(__file__).parent / "stored"


@pytest.fixture(scope="module")
def pickled():
    return pickle.loads((STORED / "objects.pickle").read_bytes())


def test_a_pickled_flyte_has_its_values_and_multiplies(pickled):
    w, exact = pickled["flyte"], oracle.round_to(objects.VALUES.astype(np.float32), "flyte24")
    assert w.format == fj.flyte24
    oracle.assert_identical(fj.decode(w), exact)
    oracle.assert_identical(jax.jit(lambda w: fj.decode(w.mT))(w), exact.T)
    x = np.array([1, 0, 1e-31], np.float32)
    chex.assert_trees_all_close(w[:1] @ x, exact[:1] @ x, rtol=1e-5)


def test_a_pickled_optimizer_state_takes_its_next_step(pickled):
    optimizer, gradient = objects.optimizer(), objects.GRADIENT
    chex.assert_trees_all_equal_structs(pickled["state"], optimizer.init(gradient))
    with jax.numpy_dtype_promotion("standard"):  # Optax needs it.
        _, state = jax.jit(optimizer.update)(gradient, pickled["state"])
    assert int(state.step) == int(state.inner.count) == 2
    for moment, exact in (state.inner.mu, 0.19 * gradient), (state.inner.nu, 2e-3 * gradient**2):
        chex.assert_trees_all_close(fj.decode(moment), exact, rtol=2**-6)


@pytest.mark.parametrize("name", ["fj.Config", "hrm.Config", "hrm.Recipe"])
def test_a_pickled_config_equals_a_fresh_one(pickled, name):
    old, fresh = pickled[name], objects.configs()[name]
    assert old == fresh == dataclasses.replace(old)
    assert (hash(old), repr(old)) == (hash(fresh), repr(fresh))


def test_pickled_configs_describe_a_training_step(pickled):
    config, recipe = pickled["hrm.Config"], pickled["hrm.Recipe"]
    tokens, identifiers = np.ones((4, 16), np.int32), np.zeros(4, np.int32)
    batch = {"inputs": tokens, "labels": tokens, "puzzle_identifiers": identifiers}
    state = jax.eval_shape(lambda: hrm.init_training(config, recipe))
    stepped, _ = jax.eval_shape(lambda state: hrm.train_step(state, batch, config, recipe), state)
    chex.assert_trees_all_equal_shapes_and_dtypes(stepped, state)


def test_an_orbax_checkpoint_of_every_format_opens(x64):
    target = jax.tree.map(np.zeros_like, objects.flytes())
    with ocp.StandardCheckpointer() as checkpointer:
        restored = checkpointer.restore(STORED / "orbax", target)
    assert set(restored) == set(oracle.MANTISSA_BITS)
    for name, w in restored.items():
        exact = oracle.round_to(objects.VALUES.astype(oracle.dtype(name)), name)
        oracle.assert_identical(fj.decode(w), exact)
