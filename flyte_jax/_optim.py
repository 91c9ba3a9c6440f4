"""Optax with flyte parameters and flyte state.

Both are rounded stochastically, because rounding to nearest drops every change below half a unit in
the last place: Adam's second moment in flyte16 would stick at a quarter of its value.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp

from flyte_jax._array import is_flyte
from flyte_jax._codec.noise import checked_key
from flyte_jax._formats import Format, as_format
from flyte_jax._ops.trees import decode_tree, encode_like, encode_tree
from flyte_jax._training.moments import parameter_paths

if TYPE_CHECKING:
    import optax


class CompressedState(NamedTuple):
    """The state of `compress_state`: the number of updates so far, and the wrapped state."""

    step: jax.Array
    inner: Any


jax.export.register_namedtuple_serialization(
    CompressedState, serialized_name="flyte_jax.CompressedState"
)


def compress_state(
    transform: optax.GradientTransformation,
    format: Format | str,
    *,
    key: jax.Array,
    where: Callable[[jax.tree_util.KeyPath, Any], bool] | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Wraps an optax transformation so that its state is stored as flytes.

    `transform` sees only decoded state and parameters. Scalars, integers and arrays that are no
    wider than `format` always stay as they are.

    Args:
      transform: Any optax transformation.
      format: The format of the state, or its name.
      key: The rounding is a function of this key and of the step count in the state, so a resumed
        run repeats its bits if it is given the same key.
      where: `init` compresses the arrays of the wrapped state for which `where(path, leaf)` is
        true. By default those are all but the ones that hold parameters, as L-BFGS's does. To
        restore a checkpoint in which those are flytes too, pass `lambda path, leaf: True`.

    Returns:
      A transformation whose state has the fields `step` and `inner`. Its `init` and `update` take
      parameters that may hold flytes. `update` keeps the formats of the state that it is given.
    """
    import optax  # Here, because it brings in absl's flags and slows `import flyte_jax`.

    format, key = as_format(format), checked_key(key)
    transform = optax.with_extra_args_support(transform)

    def init(params: Any) -> CompressedState:
        params = decode_tree(params)
        with _explaining_masks():
            inner = transform.init(params)
        exact = parameter_paths(transform, params, inner) if where is None else ()

        def chosen(path: jax.tree_util.KeyPath, leaf: jax.Array) -> bool:
            shrinks = leaf.ndim > 0 and leaf.dtype.itemsize > format.itemsize
            return shrinks and (path not in exact if where is None else where(path, leaf))

        return CompressedState(jnp.zeros((), jnp.uint32), encode_tree(inner, format, chosen))

    def update(
        updates: Any, state: CompressedState, params: Any = None, **extra_args: Any
    ) -> tuple[Any, CompressedState]:
        inner, params = decode_tree((state.inner, params))
        with _explaining_masks():
            updates, inner = transform.update(updates, inner, params, **extra_args)
        # Counting down keeps clear of `fold_in(key, step)`, the usual key for `apply_updates`.
        inner = encode_like(inner, state.inner, jax.random.fold_in(key, ~state.step))
        return updates, CompressedState(state.step + 1, inner)

    return optax.GradientTransformationExtraArgs(init, update)


def apply_updates(params: Any, updates: Any, *, key: jax.Array) -> Any:
    """`optax.apply_updates` for parameters that hold flytes, which it rounds stochastically.

    Args:
      params: A pytree of flytes and ordinary arrays.
      updates: Ordinary arrays in the same places. None, here or in `params`, leaves a parameter or
        a whole subtree as it is.
      key: A fresh key for each step, such as `jax.random.fold_in(key, step)`.

    Returns:
      `params + updates`, with the structure, formats and types of `params`.
    """
    return encode_like(_add_trees(decode_tree(params), updates), params, checked_key(key))


@contextlib.contextmanager
def _explaining_masks() -> Iterator[None]:
    """Adds the remedy to JAX's error for a tree that has flytes where the parameters have none."""
    try:
        yield
    except ValueError as error:
        if "FlyteArray" not in str(error):
            raise
        raise ValueError(
            "The transformation sees decoded parameters, but a mask, labels or gradients hold a "
            "FlyteArray. Build masks and labels by mapping over fj.decode_tree(params), and take "
            "gradients with fj.grad."
        ) from error


def _add_trees(params: Any, updates: Any) -> Any:
    if params is None or updates is None:
        return params
    if jax.tree_util.all_leaves([params]):
        return _add(params, updates)
    # One level at a time, because either tree may end where the other goes on.
    return jax.tree.map(_add_trees, params, updates, is_leaf=lambda node: node is not params)


def _add(param: jax.Array, update: jax.Array) -> jax.Array:
    if is_flyte(update):
        raise TypeError(
            f"Updates are ordinary arrays, but got a FlyteArray of shape {update.shape}. Take "
            "gradients with fj.grad, or pass fj.decode_tree(updates)."
        )
    with jax.numpy_dtype_promotion("standard"):
        total = jnp.add(param, update)
    if total.shape != jnp.shape(param):
        raise ValueError(
            f"An update of shape {jnp.shape(update)} would reshape its parameter, of shape "
            f"{jnp.shape(param)}. Reduce per-example gradients over their batch axis first."
        )
    return total.astype(jnp.result_type(param))
