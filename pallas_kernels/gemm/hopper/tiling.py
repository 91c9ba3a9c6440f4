"""How a product is divided into tiles and pipeline steps, and among warpgroups."""

import dataclasses
import functools
from typing import Any, NamedTuple

from pallas_kernels.gemm.config import Config
from pallas_kernels.gemm.hopper.accumulation import Accumulation
from pallas_kernels.gemm.hopper.route import Route
from pallas_kernels.gemm.problem import Problem
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.tiers import cdiv


class EpilogueNeeds(NamedTuple):
    """What an epilogue asks of the kernel. The defaults suit one that stores the sums as they are.

    Attributes:
      parts: The number of equal column groups, such as gate and up. Each tile takes the same
        columns from every group.
      side_inputs: The number of bfloat16 matrices of the product's shape that the epilogue reads.
        They lie side by side in one array.
      subtile_columns: The most columns that one staging buffer takes.
      overlaps: Whether a tile is stored during the next tile's product, one subtile in each step.
      backwards: Whether the last tiles come first.
    """

    parts: int = 1
    side_inputs: int = 0
    subtile_columns: int = 32
    overlaps: bool = False
    backwards: bool = False


@dataclasses.dataclass(frozen=True)
class Tiling:
    """The division of the work. Operands are left and right in the sense of `wgmma`.

    A *work tile* is what one cluster makes at a time: a tile for each of its programs. `cluster` is
    the number of those tiles down and across. Programs get a block that they share from one read.
    """

    problem: Problem
    config: Config
    accumulation: Accumulation
    left: Route
    right: Route
    cluster: tuple[int, int]
    needs: EpilogueNeeds

    @functools.cached_property
    def splits(self) -> int:
        """The number of programs that share a tile, each with its own range of K."""
        wanted = max(self.config.split_k, cdiv(self.problem.k, self.accumulation.longest_k))
        steps = cdiv(self.problem.k, self.config.block_k)
        return cdiv(steps, cdiv(steps, wanted))  # None is left without a step.

    @property
    def k_blocks(self) -> int:
        """The number of blocks of K that a program multiplies for one tile."""
        return cdiv(self.problem.k, self.config.block_k * self.splits)

    @property
    def steps(self) -> int:
        """The number of pipeline steps that multiply one tile."""
        return self.k_blocks * self.accumulation.sweeps

    @property
    def side_steps(self) -> int:
        """The number of extra pipeline steps that load a side input, two left-sized blocks each.

        A ring of its own would cost the operands a stage.
        """
        return self.right.block // (2 * self.config.block_k)

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def work_tile(self) -> tuple[int, int]:
        """The rows and columns of a work tile."""
        return self.cluster[0] * self.left.block, self.cluster[1] * self.right.block

    @property
    def grid(self) -> tuple[int, int]:
        """The work tiles down and across one matrix of the result."""
        return cdiv(self.left.size, self.work_tile[0]), cdiv(self.right.size, self.work_tile[1])

    @property
    def square(self) -> tuple[int, int]:
        """The work tiles down and across the smallest square. A triangle is made of those."""
        rows, columns = self.work_tile
        return max(columns // rows, 1), max(rows // columns, 1)

    def squares(self, grid: tuple[Any, Any]) -> Any:
        """Returns the squares along each side of a Gram product's `grid`, which may be traced."""
        return grid[self.square[0] > 1]

    def count(self, grid: tuple[Any, Any]) -> Any:
        """Returns the number of work tiles that are made of such a grid."""
        if not self.problem.is_gram:
            return grid[0] * grid[1]
        return (self.squares(grid) * (self.squares(grid) + 1) >> 1) * max(self.square)

    @property
    def stacks(self) -> int:
        """The number of matrices that the kernel writes."""
        return self.splits * self.problem.batch

    @property
    def tiles(self) -> int:
        """The number of work tiles in all."""
        return self.stacks * self.count(self.grid)

    @property
    def consumers(self) -> int:
        """Warpgroups that multiply. Each takes an equal share of the tile's rows."""
        return min(2, self.left.block // WGMMA_ROWS)

    @property
    def register_block(self) -> tuple[int, int]:
        """The shape of one consumer's sums."""
        return self.left.block // self.consumers, self.right.block

    @property
    def depth(self) -> int:
        """The part of a step's K that one `wgmma` call takes."""
        return min(self.config.block_k, 64)
