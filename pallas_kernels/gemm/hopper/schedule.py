"""What a config means for a problem: who does what, and which blocks lie in SMEM.

The kernel allocates exactly the blocks that are listed here, so the budget is known before anything
is traced. It knows its operands only as left and right, in the sense of `wgmma`.
"""

import dataclasses
from typing import Self

import numpy as np

from pallas_kernels.gemm.config import STRATEGIES, Config, Strategy, is_packed
from pallas_kernels.gemm.problem import BFLOAT16, FLOAT32, Operand, Problem
from pallas_kernels.gemm.schemes.base import SplitScheme
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.tiers import (
    CHUNK_BYTES,
    SMEM_BYTES,
    Block,
    cdiv,
    footprint,
    round_up,
    unaligned_block,
)

CONVERTED_STAGES = 2  # One is written while the other is multiplied.
STAGING_BUFFERS = 2  # One is written while the other is stored.

# Of a thread's 240 at most. The rest hold addresses and the left operand.
_ACCUMULATOR_REGISTERS = 192
_LONGEST_K = 65_536  # For one program, whose accumulator of cross terms is never emptied.


def possible_strategies(scheme: SplitScheme) -> tuple[Strategy, ...]:
    """A scale depends on a whole row or column, and so only Pack can apply it."""
    return ("pack_a_pack_b",) if scheme.is_scaled else STRATEGIES


@dataclasses.dataclass(frozen=True)
class Side:
    """One operand, as the kernel receives it.

    Attributes:
      index: 0 for A, and 1 for B.
      operand: The planes that a step loads, which are terms unless it `converts`.
      size: Its length along the axis that is not contracted.
      block: The length of a block along that axis.
      packs: Whether the pack kernel makes its terms.
      converts: Whether the GEMM makes its terms.
      transposes: Whether it is copied into the other storage order first.
      unaligned: Whether `cp.async` reads it in place, because TMA could copy it only if padded.
    """

    index: int
    operand: Operand
    size: int
    block: int
    packs: bool
    converts: bool
    transposes: bool
    unaligned: bool = False

    @classmethod
    def of(cls, index: int, problem: Problem, scheme: SplitScheme, config: Config) -> Self:
        operand, size = [(problem.a, problem.m), (problem.b, problem.n)][index]
        block, is_split = (config.block_m, config.block_n)[index], scheme.terms(index) > 1
        packs = is_split and is_packed(config.strategy)[index]
        terms_in_a_step = scheme.terms(index) if scheme.shares_terms else 1
        dtypes = (scheme.term_dtype,) * terms_in_a_step if packs else operand.dtypes
        transposes = block < 64 and not operand.k_major  # Its rows would be shorter than a strip.
        received = Operand(dtypes, operand.k_major or transposes)
        return cls(index, received, size, block, packs, is_split and not packs, transposes)


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A scheme and a config, applied to a problem.

    Attributes:
      parts: The product's columns are so many equal runs, and a tile has a like share of each.
      cluster: How many programs make neighbouring tiles, down and across. They get the block that
        they have in common from one read.
      side_inputs: How many bfloat16 matrices of the product's shape the epilogue reads. They lie
        side by side in one array.
      subtile_columns: The most that a staging buffer takes.
      overlaps: Whether a tile's subtiles are stored during the next tile's product, one a step.
      backwards: Whether the last tiles come first.
    """

    problem: Problem
    scheme: SplitScheme
    config: Config
    left: Side
    right: Side
    parts: int = 1
    cluster: tuple[int, int] = (1, 1)
    side_inputs: int = 0
    subtile_columns: int = 32
    overlaps: bool = False
    backwards: bool = False

    @classmethod
    def of(cls, problem: Problem, scheme: SplitScheme, config: Config) -> Self:
        a, b = (Side.of(index, problem, scheme, config) for index in (0, 1))
        left, right = (b, a) if config.swap else (a, b)
        # Passes that share no term load the most for their arithmetic, so two tiles share a block.
        pairs = scheme.is_scaled and right.block >= 128 and cdiv(left.size, left.block) % 2 == 0
        by_tma = cls(problem, scheme, config, left, right, cluster=(1 + pairs, 1))
        # A single pass runs on while the next step starts, so its operands cannot be in registers.
        if left.packs or len(scheme.passes) == 1 or not by_tma.pads[0]:
            return by_tma
        left = dataclasses.replace(left, converts=True, unaligned=True)
        in_place = dataclasses.replace(by_tma, left=left)
        return by_tma if in_place.obstacle else in_place  # Its blocks are a little larger.

    # The division of the work.

    @property
    def passes(self) -> list[tuple[int, int]]:
        """The left and the right term of each pass in a step, the leading pass first."""
        if not self.scheme.shares_terms:
            return [(0, 0)]
        return sorted((p[self.left.index], p[self.right.index]) for p in self.scheme.passes)

    @property
    def sweeps(self) -> int:
        """The steps for one block of K. Passes that share no term take one each."""
        return len(self.scheme.passes) // len(self.passes)

    @property
    def splits(self) -> int:
        wanted = max(self.config.split_k, cdiv(self.problem.k, _LONGEST_K))
        steps = cdiv(self.problem.k, self.config.block_k)
        return cdiv(steps, cdiv(steps, wanted))  # None is left without a step.

    @property
    def k_blocks(self) -> int:
        """The blocks of K in one tile."""
        return cdiv(self.problem.k, self.config.block_k * self.splits)

    @property
    def steps(self) -> int:
        """Pipeline steps for one tile."""
        return self.k_blocks * self.sweeps

    @property
    def chunk(self) -> int:
        """The blocks of K between two flushes of the accumulator.

        Where passes take turns, the sums run from −2/3 to +1 times what `flush_k` products give.
        """
        blocks = self.scheme.flush_k // self.config.block_k
        return blocks * 5 // 3 if self.sweeps > 1 else blocks

    @property
    def side_steps(self) -> int:
        """Those that follow for a side input, each with two blocks in the shape of a left block.

        A ring of its own would cost the operands a stage.
        """
        return self.right.block // (2 * self.config.block_k)

    @property
    def cluster_size(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def grid(self) -> tuple[int, int]:
        """Work tiles in one matrix of the result. Each has a tile for every peer."""
        rows, columns = self.cluster[0] * self.left.block, self.cluster[1] * self.right.block
        return cdiv(self.left.size, rows), cdiv(self.right.size, columns)

    @property
    def tiles(self) -> int:
        """Work tiles in all."""
        return self.splits * self.problem.batch * self.grid[0] * self.grid[1]

    @property
    def consumers(self) -> int:
        """Warpgroups that multiply. Each takes an equal share of the tile's rows."""
        return min(2, self.left.block // WGMMA_ROWS)

    @property
    def warpgroups(self) -> int:
        return self.consumers + 1 + self.right.converts

    @property
    def register_block(self) -> tuple[int, int]:
        return self.left.block // self.consumers, self.right.block

    @property
    def depth(self) -> int:
        """The part of a step's K that one `wgmma` call takes."""
        return min(self.config.block_k, 64)

    @property
    def out_dtype(self) -> np.dtype:
        """The type that the kernel stores. Partial sums stay float32."""
        narrows = self.problem.out_dtype == BFLOAT16 and self.splits == 1
        return BFLOAT16 if narrows else FLOAT32

    # The blocks in SMEM.

    @property
    def left_blocks(self) -> list[Block]:
        """One for each plane. If they are converted they go to registers, else to `wgmma`."""
        if self.left.converts:
            return [self._for_registers(dtype) for dtype in self.left.operand.dtypes]
        return [self._for_wgmma(self.left) for _ in self.left.operand.dtypes]

    @property
    def right_blocks(self) -> list[Block]:
        """One for each plane. If they are converted they go to the converter, else to `wgmma`."""
        return [self._for_converter(dtype) for dtype in self.right.operand.dtypes]

    @property
    def converted_blocks(self) -> list[Block]:
        """The terms that are made of the right operand, which `wgmma` reads only from SMEM."""
        made = (
            2 - self.right.operand.dtypes.count(self.scheme.term_dtype)
            if self.right.converts
            else 0
        )
        return [self._for_wgmma(self.right)] * made

    @property
    def exchange_block(self) -> Block:
        """A number for each row of each consumer, which a peer can read."""
        return Block((self.consumers, self.register_block[0]), FLOAT32, self.register_block[0])

    @property
    def staging_block(self) -> Block:
        """A staging buffer, through which a consumer stores one subtile."""
        columns = min(self.right.block, self.subtile_columns)
        if self.config.swap:
            return Block((columns, WGMMA_ROWS), self.out_dtype, WGMMA_ROWS)
        swizzled = columns * self.out_dtype.itemsize >= 32
        return Block((WGMMA_ROWS, columns), self.out_dtype, columns, swizzled)

    def _shape(self, side: Side) -> tuple[int, int]:
        return side.operand.as_stored(side.block, self.config.block_k)

    def _for_wgmma(self, side: Side) -> Block:
        return Block(self._shape(side), self.scheme.term_dtype, self.depth, True, tiled=True)

    def _for_registers(self, dtype: np.dtype) -> Block:
        rows, columns = self.left.operand.as_stored(self.left.size, self.problem.k)
        if self.left.unaligned:
            return unaligned_block(self._shape(self.left), dtype, columns)
        # A first term that `wgmma` reads in place saves registers, but is not worth padding for.
        if (
            dtype == self.scheme.term_dtype
            and self.right.block >= 64
            and rows % 8 == columns % self.depth == 0
        ):
            return self._for_wgmma(self.left)
        shape, widest_swizzle = self._shape(self.left), 128 // dtype.itemsize
        if self.left.operand.k_major:
            return Block(shape, dtype, min(self.depth, widest_swizzle), swizzled=True)
        return Block(shape, dtype, WGMMA_ROWS, swizzled=widest_swizzle >= WGMMA_ROWS)

    def _for_converter(self, dtype: np.dtype) -> Block:
        if dtype == self.scheme.term_dtype:
            return self._for_wgmma(self.right)  # It is a term as it is.
        return Block(self._shape(self.right), dtype, self.depth)

    # The matrices in HBM.

    @property
    def padded_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The stored shapes that the left and the right operand must have for TMA."""

        def padded(side: Side, blocks: list[Block]) -> tuple[int, int]:
            rows, columns = side.operand.as_stored(side.size, self.problem.k)
            if side.unaligned or self.scheme.is_scaled:  # Its pack kernel pads what it writes.
                return rows, columns
            if side.packs:
                return round_up(rows, 8), round_up(columns, 64)
            if blocks[0].tiled:
                return round_up(rows, 8) if rows > 8 else rows, round_up(columns, blocks[0].strip)
            return rows, round_up(columns, 16 // blocks[-1].dtype.itemsize)

        return padded(self.left, self.left_blocks), padded(self.right, self.right_blocks)

    @property
    def pads(self) -> tuple[bool, ...]:
        """Whether the left and the right operand are copied, to give them those shapes."""
        stored = (
            side.operand.as_stored(side.size, self.problem.k) for side in (self.left, self.right)
        )
        return tuple(a != b for a, b in zip(stored, self.padded_shapes, strict=True))

    @property
    def out_columns(self) -> int:
        """The length that the rows of the result must have for TMA."""
        unit = CHUNK_BYTES // self.out_dtype.itemsize
        columns, subtile = round_up(self.problem.n, unit), self.staging_block
        # Mosaic stores a subtile that is contiguous in HBM as one run of bytes. That is not clipped
        # at the edges of its matrix and would overwrite the next.
        return columns + unit if columns == subtile.shape[1] and not subtile.swizzled else columns

    # The budgets.

    @property
    def smem_bytes(self) -> int:
        buffers = [(self.config.stages, block) for block in self.left_blocks + self.right_blocks]
        buffers += [(CONVERTED_STAGES, block) for block in self.converted_blocks]
        buffers += [(self.consumers * STAGING_BUFFERS, self.staging_block)]
        stages = self.config.stages + CONVERTED_STAGES * self.right.converts
        if self.cluster[1] > 1:
            return footprint([*buffers, (1, self.exchange_block)], 2 * stages + self.consumers)
        return footprint(buffers, barriers=2 * stages)

    @property
    def accumulator_registers(self) -> int:
        """A thread's: for the leading pass and, in a step of more, its total and the cross terms.

        Half as many hold bfloat16: the total of passes that take turns, or the tile before, if its
        epilogue overlaps.
        """
        rows, columns = self.register_block
        sums = rows * columns // 128
        return (
            sums * (1 if len(self.passes) == 1 else 3)
            + (self.sweeps > 1 or self.overlaps) * sums // 2
        )

    @property
    def trades_registers(self) -> bool:
        """Whether the consumers need more than an equal share of the core's registers."""
        return self.warpgroups > 2 and self.accumulator_registers + 64 > self._equal_share

    @property
    def registers(self) -> tuple[int, int, int]:
        """For a thread of a consumer, of the producer and of the converter, after trading."""
        producer, converter = 40 if self.left.unaligned else 24, 40 * self.right.converts
        rest = self._equal_share * self.warpgroups - producer - converter
        return min(240, rest // self.consumers // 8 * 8), producer, converter

    @property
    def _equal_share(self) -> int:
        return 512 // self.warpgroups // 8 * 8

    @property
    def obstacle(self) -> str | None:
        """Why this schedule cannot run, if it cannot."""
        if self.config.strategy not in (possible := possible_strategies(self.scheme)):
            return f"{self.scheme.name} need another strategy. Use {' or '.join(possible)}"
        if self.smem_bytes > SMEM_BYTES:
            return (
                f"it needs {self.smem_bytes:,} bytes of SMEM, and Hopper has {SMEM_BYTES:,}. "
                "Use fewer stages or smaller blocks"
            )
        if self.accumulator_registers > _ACCUMULATOR_REGISTERS:
            return (
                f"its sums need {self.accumulator_registers} registers a thread, and "
                f"{_ACCUMULATOR_REGISTERS} are free. Use a smaller block_m or block_n"
            )
        return None
