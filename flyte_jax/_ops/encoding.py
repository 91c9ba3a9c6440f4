"""From floats to flytes and back, and to and from the published byte layout."""

import math
from collections.abc import Sequence
from typing import get_args

import jax
import numpy as np
from jax.typing import ArrayLike

from flyte_jax._array import FlyteArray, unpack
from flyte_jax._codec.encoded import as_floats
from flyte_jax._codec.noise import seeds
from flyte_jax._codec.rounding import Rounding, round_to_planes
from flyte_jax._codec.tangents import with_tangent_of
from flyte_jax._formats import Format, as_format, check_x64


def encode(
    x: ArrayLike | FlyteArray,
    format: Format | str,
    rounding: Rounding = "nearest",
    key: jax.Array | None = None,
) -> FlyteArray:
    """Rounds `x`, once, to a flyte format.

    Zeros, subnormals and infinities keep their meaning, and every NaN becomes the quiet NaN.

    Args:
      x: An array of any real floating-point type, or a flyte of any format.
      format: A format such as `fj.flyte24`, or its name.
      rounding: "nearest" (ties to even), "truncate" (towards zero) or "stochastic" (to either
        neighbour, with the probabilities that make the mean `x`).
      key: The PRNG key that stochastic rounding needs.

    Returns:
      A `FlyteArray` with the shape of `x`.
    """
    format = as_format(format)
    check_x64(format)
    if rounding not in get_args(Rounding):
        raise ValueError(f"Unknown {rounding=}. Use one of {', '.join(get_args(Rounding))}.")
    seed = seeds(key, 1)[0] if rounding == "stochastic" else None
    if isinstance(x, FlyteArray):
        check_x64(x.format)
        return FlyteArray(format, *unpack(x).converted(format, rounding, seed))
    return FlyteArray(format, round_to_planes(as_floats(x), format, rounding, seed))


def decode(w: FlyteArray) -> jax.Array:
    """Returns the exact values of `w`: float32, or float64 for flyte40, flyte48 and flyte56."""
    if not isinstance(w, FlyteArray):
        raise TypeError(
            f"Expected a FlyteArray, but got {type(w).__name__}. Make one with fj.encode, or use "
            "fj.decode_tree, which passes other leaves through."
        )
    return w.astype(w.format.dtype)


def round_to(
    x: ArrayLike | FlyteArray,
    format: Format | str,
    rounding: Rounding = "nearest",
    key: jax.Array | None = None,
) -> jax.Array:
    """Returns the values of `x` rounded to `format`, as an ordinary array of the decoded type.

    It is `decode(encode(x, format, rounding, key))`, with the derivative of the identity.
    """
    x = decode(x) if isinstance(x, FlyteArray) else as_floats(x)
    if isinstance(x, np.ndarray):
        return decode(encode(x, format, rounding, key))
    return with_tangent_of(decode(encode(jax.lax.stop_gradient(x), format, rounding, key)), x)


def to_bytes(w: FlyteArray) -> bytes:
    """Returns the top bytes of each IEEE value of `w`, little-endian, in C order."""
    values = np.asarray(decode(w)).reshape(-1, 1)
    return values.view(np.uint8)[:, -w.format.itemsize :].tobytes()


def from_bytes(data: bytes, format: Format | str, shape: int | Sequence[int]) -> FlyteArray:
    """Returns the `FlyteArray` of `format` and `shape` for which `to_bytes` gives `data`."""
    format = as_format(format)
    shape = tuple(np.ravel(shape).tolist())
    if not all(isinstance(length, int) for length in shape):
        raise TypeError(f"{shape=} is not a shape. Give the lengths as integers.")
    if any(length < 0 for length in shape):
        raise ValueError(f"{shape=} has a negative length. Give the length of every axis.")
    stored, size = np.frombuffer(data, np.uint8), math.prod(shape)
    if stored.size != size * format.itemsize:
        raise ValueError(
            f"A {format} array of shape {shape} takes {size * format.itemsize} bytes, but got "
            f"{stored.size}. Pass the format and shape that the bytes were written with."
        )
    padded = np.zeros((size, format.dtype.itemsize), np.uint8)
    padded[:, -format.itemsize :] = stored.reshape(size, format.itemsize)
    return encode(padded.view(format.dtype).reshape(shape), format)
