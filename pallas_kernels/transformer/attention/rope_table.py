"""The angles of the rotary position embedding, made on the host. Nothing here imports Pallas."""

from typing import NamedTuple

import numpy as np

from pallas_kernels.transformer.attention.schedule import HEAD_SIZE

_STRIP = 8  # The columns that a warp loads at once. Stored apart, they are contiguous.


class Rotary(NamedTuple):
    """A rotary position embedding.

    Attributes:
      theta: The base of its frequencies.
      side: If given, the positions are a square grid of this side. Half of the frequencies then
        turn with the row, and half with the column.
      prefix: The positions ahead of such a grid, which do not turn.
    """

    theta: float
    side: int | None = None
    prefix: int = 0

    def angles(self, positions: int, half: int) -> np.ndarray:
        """Returns (positions, half): the angle by which features j and j + `half` rotate."""
        places = np.maximum(np.arange(positions) - self.prefix, 0)
        axes = np.divmod(places, self.side) if self.side else [places]
        count = half // len(axes)
        return np.hstack([np.outer(x, self.theta ** (-np.arange(count) / count)) for x in axes])


def in_strips(positions: int, rotary: Rotary) -> np.ndarray:
    """Returns the kernels' cosines and sines, each indexed [strip, position, column].

    In float32 they would not fit in the L1 cache that the backward kernel's SMEM leaves. Their
    rounding is an eighth of that of the bfloat16 which they rotate.
    """
    strips = rotary.angles(positions, HEAD_SIZE // 2).reshape(positions, -1, _STRIP).swapaxes(0, 1)
    return np.array([np.cos(strips), np.sin(strips)], np.float16)
