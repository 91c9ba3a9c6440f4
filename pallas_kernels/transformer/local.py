"""Local mixing: a 3 × 3 depthwise convolution over the positions that make a square grid."""

import itertools

import jax
import jax.numpy as jnp

TAPS = 9


def mix_locally(x: jax.Array, taps: jax.Array, side: int) -> jax.Array:
    """Returns `x`, (batch, positions, hidden), with each cell a weighted sum of its neighbourhood.

    The last `side` × `side` positions are the grid, row by row, and the others pass unchanged.
    `taps`, (9, hidden), has each feature's weights in the same order. Beyond the edge lie zeros.
    """
    prefix, cells = jnp.split(x, [x.shape[1] - side * side], axis=1)
    framed = jnp.pad(cells.reshape(len(x), side, side, -1), [(0, 0), (1, 1), (1, 1), (0, 0)])
    mixed = sum(
        framed[:, i : i + side, j : j + side].astype(jnp.float32) * tap[None, None, None]
        for tap, (i, j) in zip(
            taps.astype(jnp.float32), itertools.product(range(3), repeat=2), strict=True
        )
    )
    return jnp.concatenate([prefix, jnp.reshape(mixed, cells.shape).astype(x.dtype)], axis=1)
