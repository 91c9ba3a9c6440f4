"""The angles of the rotary position embedding, made on the host. Nothing here imports Pallas."""

import numpy as np

from pallas_kernels.transformer.attention.schedule import HEAD_SIZE

_STRIP = 8  # The columns that a warp loads at once. Stored apart, they are contiguous.


def angles(positions: int, half: int, theta: float) -> np.ndarray:
    """Returns (positions, half): the angle by which features j and j + `half` rotate."""
    return np.outer(np.arange(positions), theta ** (-np.arange(half) / half))


def in_strips(positions: int, theta: float) -> np.ndarray:
    """Returns the kernels' cosines and sines, each indexed [strip, position, column].

    In float32 they would not fit in the L1 cache that the backward kernel's SMEM leaves. Their
    rounding is an eighth of that of the bfloat16 which they rotate.
    """
    strips = angles(positions, HEAD_SIZE // 2, theta).reshape(positions, -1, _STRIP).swapaxes(0, 1)
    return np.array([np.cos(strips), np.sin(strips)], np.float16)
