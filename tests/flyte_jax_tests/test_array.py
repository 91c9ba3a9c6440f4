"""`FlyteArray` as an array and as a pytree."""

import copy
import pickle

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flyte_jax as fj
from tests import oracle
from tests.oracle import assert_identical

X = np.random.default_rng(0).normal(size=(4, 3, 2))
VALUES = oracle.round_to(X, fj.flyte24)

MOVES = {
    "T": lambda w: w.T,
    "mT": lambda w: w.mT,
    "matrix T": lambda w: w[1].T,
    "reshape": lambda w: w.reshape(6, -1),
    "reshape by tuple": lambda w: w.reshape((24,)),
    "element": lambda w: w[-1, 2, 0],
    "slices": lambda w: w[::-2, None, ..., 1:],
    "gather": lambda w: w[np.array([3, 0, 3])],
    "mask": lambda w: w[np.array([True, False, False, True])],
}


@pytest.fixture
def w():
    return fj.encode(X, fj.flyte24)


def test_attributes(w):
    assert (w.shape, w.ndim, w.size, w.nbytes, len(w)) == ((4, 3, 2), 3, 24, 72, 4)
    assert repr(w) == "FlyteArray(flyte24, shape=(4, 3, 2))"


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_elements_move_as_in_numpy(w, move):
    assert_identical(fj.decode(move(w)), move(VALUES))
    assert_identical(fj.decode(jax.jit(move)(w)), move(VALUES))


@pytest.mark.parametrize("format", ["flyte16", "flyte56"])
def test_one_plane_and_three_move_alike(format, x64):
    moved = jax.jit(lambda w, i: w.T[i].reshape(-1))(fj.encode(X, format), 1)
    assert_identical(fj.decode(moved), oracle.round_to(X, format).T[1].reshape(-1))


def test_iteration_ends(w):
    assert_identical([fj.decode(row) for row in w], VALUES)


def test_vmap_and_scan(w):
    assert_identical(jax.vmap(fj.decode, in_axes=1, out_axes=1)(w), VALUES)
    _, rows = jax.lax.scan(lambda _, row: (None, row.T), None, w)
    assert_identical(fj.decode(rows), VALUES.mT)
    encoded = jax.vmap(lambda x: fj.encode(x, fj.flyte24))(VALUES.astype(np.float32))
    chex.assert_trees_all_equal(encoded, w)


def test_the_bfloat16_view_is_nearest_with_ties_away_from_zero():
    x = oracle.value_of(np.arange(0x3F0000, 0x400000), fj.flyte24)
    x = np.concatenate([x, -x])
    toward, away = (oracle.round_to(x, fj.flyte16, way) for way in ("truncate", "away"))
    w = fj.encode(x, fj.flyte24)
    assert w.astype(jnp.bfloat16) is jax.tree.leaves(w)[0]
    assert_identical(
        w.astype(jnp.bfloat16), np.where(abs(away - x) <= abs(x - toward), away, toward)
    )


@pytest.mark.parametrize("dtype", [jnp.float16, jnp.float32, jnp.float64, jnp.int32])
def test_astype_converts_the_decoded_values(w, dtype, x64):
    chex.assert_trees_all_equal(np.asarray(w.astype(dtype)), VALUES.astype(dtype), strict=True)


@pytest.mark.parametrize(
    ("format", "planes"),
    [
        ("flyte16", {".hi": "bfloat16"}),
        ("flyte24", {".hi": "bfloat16", ".lo": "int8"}),
        ("flyte40", {".hi": "uint32", ".lo": "uint8"}),
        ("flyte48", {".hi": "uint32", ".lo": "uint16"}),
        ("flyte56", {".hi": "uint32", ".mid": "uint16", ".lo": "uint8"}),
    ],
)
def test_the_names_and_types_that_checkpoints_hold(format, planes, x64):
    leaves = jax.tree.leaves_with_path(fj.encode(X, format))
    assert {jax.tree_util.keystr(path): leaf.dtype.name for path, leaf in leaves} == planes
    assert {leaf.shape for _, leaf in leaves} == {X.shape}


def test_abstract_leaves(w):
    abstract = jax.eval_shape(lambda w: w.T, w)
    assert (abstract.format, abstract.shape, abstract.nbytes) == (fj.flyte24, (2, 3, 4), 72)
    assert "flyte24" in repr(jax.tree.map(lambda _: "not an array", w))


@pytest.mark.parametrize(
    "travel",
    [jax.device_get, copy.deepcopy, lambda w: pickle.loads(pickle.dumps(w))],
    ids=["host", "copy", "pickle"],
)
def test_copies_still_work(w, travel):
    assert jax.tree.structure(travel(w)) == jax.tree.structure(w)
    assert_identical(fj.decode(travel(w).T), VALUES.T)


@pytest.mark.parametrize(
    "misuse",
    [np.asarray, jnp.sum, lambda w: w + 1, lambda w: X * w, lambda w: jnp.ones(2) * w],
    ids=["asarray", "sum", "add", "numpy", "jax"],
)
def test_nothing_decodes_implicitly(w, misuse):
    with pytest.raises(TypeError, match="FlyteArray"):
        misuse(w)


def test_a_leaf_wise_cast_is_caught(w):
    cast = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), w)
    with pytest.raises(TypeError, match=r"float32.*fj\.decode_tree"):
        fj.decode(cast)
