"""The three ways to round. Each adds something to the bits below the cut, and then cuts.

A carry out of the mantissa raises the exponent, which is just what rounding up should do.
"""

import functools
from typing import Literal

import jax
import numpy as np

from flyte_jax._codec.ieee import ieee_bits
from flyte_jax._codec.noise import Seed, noise_like
from flyte_jax._codec.tangents import refuse_tangents
from flyte_jax._formats import Format
from pallas_kernels import bits

Rounding = Literal["nearest", "truncate", "stochastic"]

_NO_DERIVATIVE = (
    "Encoding has no derivative. Use fj.round_to for a straight-through gradient, or encode "
    "jax.lax.stop_gradient(x)."
)


def round_to_planes(
    x: jax.Array | np.ndarray, format: Format, rounding: Rounding, seed: Seed | None
) -> bits.Planes:
    """Returns the planes of the floats `x` in `format`. Only stochastic rounding has a `seed`."""
    if isinstance(x, jax.Array):
        x = refuse_tangents(x, _NO_DERIVATIVE)
    return _round_and_cut(ieee_bits(x, format.dtype), format, rounding, seed)


@functools.partial(jax.jit, static_argnames=("format", "rounding"))
def _round_and_cut(ieee: jax.Array, format: Format, rounding: Rounding, seed: Seed) -> bits.Planes:
    cut = format.cut_bits
    match rounding:
        case "nearest":
            rounded = bits.to_nearest(ieee, cut)
        case "stochastic":
            rounded = ieee + noise_like(ieee, seed, cut).astype(ieee.dtype)
        case "truncate":
            rounded = ieee
    return bits.cut(bits.keep_nan(ieee, rounded), format.plane_dtypes)
