"""Encoding and decoding pytrees."""

import jax
import jax.numpy as jnp
import numpy as np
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
