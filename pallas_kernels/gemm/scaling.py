"""The scaling of A's rows and B's columns by powers of four, and its undoing.

A row's scale times a column's can be out of range while their output is in range. The product of
their square roots never is, so a scale 4^e is kept as the exponent e, or as the root 2^e.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.bits import bitcast

FLOAT16_TOP = 13  # The highest `top` at which every float16 term is finite.


def half_exponent(size: jax.Array, top: int) -> jax.Array:
    """Returns the integers e that put `size` / 4^e in [2^top, 2^(top + 2)). `size` is not negative.

    Where `size` is zero or nearly so, e stops at the last value for which 4^−e is finite.
    """
    info = jnp.finfo(size.dtype)
    exponent = (bitcast(size, _integer(size.dtype)) >> info.nmant) - (info.maxexp - 1)
    return jnp.maximum((exponent - top) >> 1, info.minexp // 2)


def power_of_two(exponent: jax.Array) -> jax.Array:
    """Returns 2^`exponent` exactly: float32 for int32 exponents, and float64 for int64."""
    info = jnp.finfo(f"float{8 * exponent.dtype.itemsize}")
    return bitcast((exponent + (info.maxexp - 1)) << info.nmant, info.dtype)


def undo(sums: jax.Array, row_roots: jax.Array, column_roots: jax.Array) -> jax.Array:
    """Returns the product of the original operands, from the `sums` of the scaled ones."""
    root = row_roots * column_roots
    return sums * root * root


def _integer(dtype: DTypeLike) -> DTypeLike:
    return jnp.dtype(f"int{8 * jnp.dtype(dtype).itemsize}")
