"""Random bits for stochastic rounding: a keyed hash of each element's position.

`jax.random.bits` costs more than the rounding that it would serve. This hash is three
multiplications, which XLA fuses into the consumer. It depends on the position in the whole array,
so sharding does not change it.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

# Odd multipliers that mix well: 2³² over the golden ratio, and the two of MurmurHash3's finaliser.
_GOLDEN, _MIX_1, _MIX_2 = np.array([0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35], np.uint32)


def seeds(key: jax.Array | None, count: int) -> jax.Array:
    """Returns `count` independent seeds. Drawn together, they cost one kernel for a whole tree."""
    if key is None:
        raise ValueError("Stochastic rounding got key=None. Pass one from jax.random.key.")
    return jax.random.bits(key, (count, 2), jnp.uint32)


def noise_like(x: jax.Array, seed: jax.Array, width: int) -> jax.Array:
    """Returns a uint32 below `2**width`, uniformly random, for each element of `x`."""
    low, high = _position(x)
    state = low * _GOLDEN + seed[0]
    state = (state ^ (state >> 16) ^ (high * _GOLDEN + seed[1])) * _MIX_1
    state = (state ^ (state >> 15)) * _MIX_2
    return state >> (32 - width)  # A product mixes its top bits best.


def _position(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the low and high words of each element's index in C order."""
    if x.size < 2**32:
        return _flat_index(x, jnp.uint32), jnp.uint32(0)
    with jax.enable_x64(True):
        index = _flat_index(x, jnp.uint64)
        return index.astype(jnp.uint32), (index >> 32).astype(jnp.uint32)


def _flat_index(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    # One iota per axis, because each device can make its own part. A reshaped one is not so.
    sharding = jax.typeof(x).sharding
    index = jnp.zeros((), dtype)
    for axis in range(x.ndim):
        stride = np.array(math.prod(x.shape[axis + 1 :]), dtype)
        index += stride * lax.broadcasted_iota(dtype, x.shape, axis, out_sharding=sharding)
    return index
