"""The online softmax, which takes a row's scores a few at a time.

It follows each row's largest score. The bfloat16 kernels save that work by keeping an offset from
their first keys, which a mask or a bias could make infinite here.
"""

import math
from typing import Any, NamedTuple, Self

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np

_LOWEST = float(np.finfo(np.float32).min)  # From −∞, a masked score would make NaN.


class Running(NamedTuple):
    """Of the keys so far: each row's largest score, and its sums of shares and of values."""

    largest: jax.Array
    total: jax.Array
    mixed: jax.Array

    @classmethod
    def empty(cls, shape: tuple[int, int], layout: Any) -> Self:
        zeros = plgpu.layout_cast(jnp.zeros(shape[0], jnp.float32), layout.reduce(1))
        return cls(zeros + _LOWEST, zeros, plgpu.layout_cast(jnp.zeros(shape, jnp.float32), layout))

    def rise(self, scores: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the largest scores with one more each, and the factor by which the sums fade."""
        largest = jnp.maximum(self.largest, scores)
        return largest, exp(self.largest - largest)


def divisor(total: jax.Array) -> jax.Array:
    """Returns 1 in place of the total of a row that is wholly masked, which then gets zeros."""
    return jnp.where(total == 0, 1, total)


def exp(x: jax.Array) -> jax.Array:
    return jnp.exp2(x * math.log2(math.e))
