"""Encoding and decoding pytrees."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import flyte_jax as fj
from tests import oracle

X = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32)


def test_float_arrays_are_encoded_wherever_they_stand():
    tree = {"a": [X, (jnp.asarray(X),)], "b": X.astype(np.float64)}
    decoded = fj.decode_tree(fj.encode_tree(tree, "flyte24"))
    assert jax.tree.structure(decoded) == jax.tree.structure(tree)
    for leaf in jax.tree.leaves(decoded):
        oracle.assert_identical(leaf, oracle.round_to(X, "flyte24"))


def test_other_leaves_pass_through():
    others = [np.arange(3), np.complex64([1]), jax.random.key(0), 0.5, "name", None, jax.nn.relu]
    flyte = fj.encode(X, fj.flyte16)
    *encoded, still_flyte = fj.encode_tree([*others, flyte], fj.flyte24)
    assert still_flyte is flyte
    assert all(a is b for a, b in zip(fj.decode_tree(encoded), others, strict=True))


def test_where_chooses_among_the_float_arrays():
    tree, asked = {"bias": X[0], "count": np.arange(2), "layer": {"w": X}}, []

    def is_matrix(path, leaf):
        asked.append(jax.tree_util.keystr(path))
        return leaf.ndim == 2

    encoded = fj.encode_tree(tree, fj.flyte24, where=is_matrix)
    assert asked == ["['bias']", "['layer']['w']"]
    assert encoded["bias"] is tree["bias"]
    assert encoded["layer"]["w"].format == fj.flyte24


def test_an_unknown_format_is_refused_even_for_an_empty_tree():
    with pytest.raises(ValueError, match=r"'flyte8'.*flyte16"):
        fj.encode_tree({}, "flyte8")


def test_scalars_stay_as_they_are_unless_where_picks_them():
    adam = optax.inject_hyperparams(optax.adam)(1e-3)
    state = fj.encode_tree(adam.init({"w": X}), fj.flyte16)
    assert state.hyperparams["b2"] == np.float32(0.999)
    assert state.inner_state[0].nu["w"].format == fj.flyte16
    with jax.numpy_dtype_promotion("standard"):
        updates, _ = fj.lift(adam.update)({"w": X}, state)
    np.testing.assert_allclose(updates["w"], -1e-3 * np.sign(X), rtol=1e-4)
    assert fj.encode_tree(jnp.float32(1), fj.flyte16, lambda *_: True).format == fj.flyte16


def test_encode_like_needs_to_be_told_how_to_round():
    with pytest.raises(TypeError, match="key"):
        fj.encode_like(X, fj.encode(X, fj.flyte24))


OF_ONE = "max min norm ones_like size sum dtype"
OF_TWO = "add allclose cast_like div mul sub vdot"
ARITHMETIC = {
    **{name: getattr(optax.tree, name) for name in OF_ONE.split()},
    **{name: lambda w, name=name: getattr(optax.tree, name)(w, w) for name in OF_TWO.split()},
    "add_scale": lambda w: optax.tree.add_scale(w, 2.0, w),
    "bias_correction": lambda w: optax.tree.bias_correction(w, 0.9, 1),
    "cast": lambda w: optax.tree.cast(w, jnp.float16),
    "clip": lambda w: optax.tree.clip(w, 0, 1),
    "full_like": lambda w: optax.tree.full_like(w, 0.1),
    "random_like": lambda w: optax.tree.random_like(jax.random.key(0), w),
    "scale": lambda w: optax.tree.scale(2.0, w),
    "update_infinity_moment": lambda w: optax.tree.update_infinity_moment(w, w, 0.9, 0.0),
    "update_moment": lambda w: optax.tree.update_moment(w, w, 0.9, 1),
    "update_moment_per_elem_norm": lambda w: optax.tree.update_moment_per_elem_norm(w, w, 0.9, 2),
    "apply_updates": lambda w: optax.apply_updates(w, w),
    "incremental_update": lambda w: optax.incremental_update(w, w, 0.1),
    "projection_non_negative": optax.projections.projection_non_negative,
    "projection_l2_ball": optax.projections.projection_l2_ball,
    "projection_simplex": optax.projections.projection_simplex,
    "adagrad": optax.adagrad(0.1).init,
    "inject_hyperparams": optax.inject_hyperparams(optax.adam)(0.1).init,
}


@pytest.mark.parametrize("helper", ARITHMETIC.values(), ids=ARITHMETIC)
def test_optax_does_no_arithmetic_on_planes(helper):
    tree = {"w": fj.encode(X, fj.flyte24)}
    for function in helper, jax.jit(helper):
        with pytest.raises(TypeError, match=r"fj\.decode_tree"):
            function(tree)
    with jax.numpy_dtype_promotion("standard"):
        helper(fj.decode_tree(tree))


def test_optax_may_move_planes_and_make_zeros():
    w = fj.encode(X, fj.flyte24)
    zeros = optax.tree.zeros_like(w)
    oracle.assert_identical(fj.decode(zeros), np.zeros(X.shape))
    oracle.assert_identical(fj.decode(optax.tree.where(True, w, zeros)), fj.decode(w))
