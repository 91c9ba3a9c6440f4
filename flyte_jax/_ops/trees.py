"""Encoding and decoding whole pytrees."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from flyte_jax import _nnx
from flyte_jax._array import FlyteArray, is_flyte
from flyte_jax._codec.noise import seeds
from flyte_jax._codec.rounding import Rounding, round_to_planes
from flyte_jax._formats import Format, as_format, check_x64
from flyte_jax._ops.encoding import decode, encode


def encode_tree(
    tree: Any,
    format: Format | str,
    where: Callable[[jax.tree_util.KeyPath, Any], bool] | None = None,
) -> Any:
    """Encodes the float arrays of `tree`, to nearest. Flytes and all other leaves stay as they are.

    Args:
      tree: Any pytree.
      format: A format such as `fj.flyte24`, or its name.
      where: Says whether to encode a float array, as `where(path, leaf)`. By default all but the
        scalars are encoded. Those are often hyperparameters, and 0.999 is 1 in flyte16.

    Returns:
      `tree`, with a `FlyteArray` in the place of each array that was encoded.

    Raises:
      ValueError: Two layers of an NNX model share a `Param`. The message says what to do.
    """
    format = as_format(format)
    _nnx.refuse_shared_params(tree)

    def encode_leaf(path: jax.tree_util.KeyPath, leaf: Any) -> Any:
        if _is_float_array(leaf) and (where(path, leaf) if where else leaf.ndim > 0):
            return encode(leaf, format)
        return leaf

    return _nnx.shared_like(jax.tree.map_with_path(encode_leaf, tree, is_leaf=is_flyte), tree)


def encode_like(tree: Any, like: Any, key: jax.Array | None) -> Any:
    """Encodes the leaves of `tree` where `like` has flytes, each to the format that it has there.

    Args:
      tree: A pytree with the structure of `decode_tree(like)`.
      like: A pytree of which only the formats are read, so it may come from `jax.eval_shape`.
      key: A PRNG key for stochastic rounding, or None to round to nearest. Training needs a fresh
        key for each step: to nearest, an update below half a unit in the last place is lost.

    Returns:
      `tree`, with flytes where `like` has them and nowhere else.
    """
    leaves, structure = jax.tree.flatten_with_path(like, is_leaf=is_flyte)
    try:
        values = structure.flatten_up_to(decode_tree(tree))  # type: ignore[attr-defined]
    except ValueError as error:
        error.add_note("fj.encode_like needs `tree` to have the structure of fj.decode_tree(like).")
        raise
    all_seeds = [None] * len(leaves) if key is None else seeds(key, len(leaves))

    rounding: Rounding = "nearest" if key is None else "stochastic"

    def encode_leaf(entry: tuple[jax.tree_util.KeyPath, Any], value: Any, seed: Any) -> Any:
        path, leaf = entry
        if not is_flyte(leaf):
            return value
        if not _is_float_array(value):
            raise TypeError(
                f"like{jax.tree_util.keystr(path)} is a flyte, but the tree has "
                f"{getattr(value, 'dtype', type(value).__name__)} there. Pass an array of floats."
            )
        check_x64(leaf.format)
        return FlyteArray(leaf.format, round_to_planes(value, leaf.format, rounding, seed))

    encoded = jax.tree.unflatten(structure, map(encode_leaf, leaves, values, all_seeds))
    return _nnx.shared_like(encoded, like)


def decode_tree(tree: Any) -> Any:
    """Returns the pytree `tree`, with its flytes decoded and all other leaves as they are."""
    decoded = jax.tree.map(lambda x: decode(x) if is_flyte(x) else x, tree, is_leaf=is_flyte)
    return _nnx.shared_like(decoded, tree)


def _is_float_array(x: Any) -> bool:
    return isinstance(x, jax.Array | np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)
