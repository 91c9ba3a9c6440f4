"""One flyte from the elements of several: `concatenate` and `stack`."""

from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from flyte_jax._array import FlyteArray, is_flyte, leaves_of
from flyte_jax._codec.encoded import move


def concatenate(arrays: Iterable[FlyteArray], axis: int | None = 0) -> FlyteArray:
    """`jnp.concatenate` for flytes of one format. It returns a flyte, and decodes nothing."""
    return _join(jnp.concatenate, list(arrays), axis)


def stack(arrays: Iterable[FlyteArray], axis: int = 0) -> FlyteArray:
    """`jnp.stack` for flytes of one format and shape. It returns a flyte, and decodes nothing."""
    return _join(jnp.stack, list(arrays), axis)


def _join(join: Callable[..., jax.Array], arrays: list[Any], axis: int | None) -> FlyteArray:
    name = join.__name__
    if not arrays:
        raise ValueError(f"fj.{name} got no arrays. Pass at least one.")
    for i, array in enumerate(arrays):
        if not is_flyte(array):
            raise TypeError(
                f"fj.{name} joins flytes, but arrays[{i}] is of type {type(array).__name__}. "
                f"Encode it with fj.encode, or decode the others and use jnp.{name}."
            )
        if array.format != arrays[0].format:
            raise ValueError(
                f"fj.{name} joins flytes of one format, but arrays[0] is {arrays[0].format} and "
                f"arrays[{i}] is {array.format}. Convert one of them with w.astype(format)."
            )
    joined = move(lambda *leaves: join(leaves, axis), *map(leaves_of, arrays))
    return FlyteArray(arrays[0].format, *joined)
