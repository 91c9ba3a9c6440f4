"""Local mixing: a 3 × 3 depthwise convolution over the positions that make a square grid."""

import jax
import jax.numpy as jnp
from jax import lax

TAPS = 9


def mix_locally(x: jax.Array, taps: jax.Array, side: int) -> jax.Array:
    """Returns `x`, (batch, positions, hidden), with each cell a weighted sum of its neighbourhood.

    The last `side` × `side` positions are the grid, row by row, and the others pass unchanged.
    `taps`, (9, hidden), has each feature's weights in the same order. Beyond the edge lie zeros.
    """
    prefix, cells = jnp.split(x, [x.shape[1] - side * side], axis=1)
    # As shifted sums in XLA, this and its gradient take three times as long as in cuDNN.
    mixed = lax.conv_general_dilated(
        cells.reshape(len(x), side, side, x.shape[2]),
        taps.reshape(3, 3, 1, -1),
        window_strides=(1, 1),
        padding="SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[2],
        precision="highest" if x.dtype == jnp.float32 else "default",
    )
    return jnp.concatenate([prefix, mixed.reshape(cells.shape)], axis=1)
