"""Which work tiles a launch makes, and in what order."""

from typing import NamedTuple, Self

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gemm.hopper.tiling import Tiling
from pallas_kernels.gpu.launch import divide
from pallas_kernels.gpu.ring import Index, Ref

_SNAKE_WIDTH = 8  # Tiles that run together form a patch this wide, and share their blocks in L2.


class Region(NamedTuple):
    """The work tiles from `first` to the last. Of a Gram product, only the lower ones count.

    Attributes:
      tiling: The division of the whole product.
      first: The first work tile down and across.
      shift: The rows and columns by which each result is moved when it is stored.
    """

    tiling: Tiling
    first: tuple[Index, Index] = (0, 0)
    shift: tuple[Index, Index] = (0, 0)

    @classmethod
    def of(cls, tiling: Tiling, window: Ref | None) -> Self:
        """Returns the whole product, or the part that the numbers of a `panels.Window` give."""
        if window is None:
            return cls(tiling)
        i, j = (divide(window[axis], tiling.work_tile[axis])[0] for axis in (0, 1))
        return cls(tiling, (i, j), (window[2], window[3]))

    @property
    def grid(self) -> tuple[Index, Index]:
        return self.tiling.grid[0] - self.first[0], self.tiling.grid[1] - self.first[1]

    @property
    def tiles(self) -> Index:
        """The number of work tiles in all matrices, and in all splits of K."""
        return self.tiling.stacks * self.tiling.count(self.grid)

    def locate(self, index: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the stack of a work tile, and its place down and across."""
        stack, place = divide(index, self.tiling.count(self.grid))
        if self.tiling.problem.is_gram:
            i, j = self._in_triangle(place)
        else:
            i, j = plgpu.planar_snake(place, self.grid, 1, _SNAKE_WIDTH * self.tiling.needs.parts)
        return stack, self.first[0] + i, self.first[1] + j

    def _in_triangle(self, place: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Walks through a triangle of squares, as the rectangle into which it folds.

        The triangle's right half is turned to lie above its left half, as in LAPACK's rectangular
        full packed format. Neighbours stay neighbours, and so still share their blocks.
        """
        down, across = self.tiling.square
        side = jnp.int32(self.tiling.squares(self.grid))
        is_even = 1 - lax.rem(side, jnp.int32(2))
        square, within = divide(place, down * across)
        rectangle = side + is_even, (side + 1) >> 1
        row, column = plgpu.planar_snake(square, rectangle, 1, max(_SNAKE_WIDTH // across, 1))
        is_turned = row - is_even < column
        i = jnp.where(is_turned, side - 1 - row, row - is_even)
        j = jnp.where(is_turned, side - is_even - column, column)
        i, j = (j, i) if self.tiling.config.swap else (i, j)
        i_within, j_within = divide(within, across)
        return i * down + i_within, j * across + j_within
