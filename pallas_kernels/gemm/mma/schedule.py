"""How the `mma` kernel divides a product: its blocks, its stages and its split of K."""

import dataclasses
import math
from typing import Self

import jax
import numpy as np

from pallas_kernels import smem
from pallas_kernels.gemm.problem import Problem
from pallas_kernels.gemm.schemes.bfloat16 import Bfloat16Passes
from pallas_kernels.hardware import HOPPER, Device
from pallas_kernels.tiers import Block, cdiv, round_up, unaligned_block

MMA_ROWS = 16  # Of A, in one `mma` instruction.

_SWIZZLE_BYTES = 128
_BLOCK = 64  # With a tile larger than this squared, the sums and B's terms spill from registers.
_MOST_STAGES = 4
_FEWEST_STEPS = 4  # Of a split of K. Fewer do not pay for adding up the partial sums.
_RESERVED_SMEM_BYTES = 1536  # Two programs on a core have this much less than half of one's each.


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The sizes of one launch.

    Attributes:
      problem: What is multiplied. B is the large operand.
      scheme: Its terms and passes.
      by_tma: Whether TMA copies the blocks, or else `cp.async`.
      packs_a: Whether XLA splits A into terms before the kernel. B is always split in registers.
      block_m: Rows of a program's tile.
      block_n: Its columns.
      block_k: The depth of one step.
      stages: The number of steps that SMEM holds.
      splits: The number of programs that share a tile, each taking a range of K.
    """

    problem: Problem
    scheme: Bfloat16Passes
    by_tma: bool
    packs_a: bool
    block_m: int
    block_n: int
    block_k: int
    stages: int = 1
    splits: int = 1

    @classmethod
    def of(cls, problem: Problem, device: Device) -> Self:
        scheme = Bfloat16Passes.of(problem, "high")
        assert scheme is not None
        block_m = round_up(cdiv(problem.m, cdiv(problem.m, _BLOCK)), MMA_ROWS)
        # Every warp splits all of A's block, which for more rows costs more than a launch.
        is_cheap = block_m == MMA_ROWS or scheme.terms(0) == 1
        packs_a = not (is_cheap and problem.a.k_major and len(problem.a.dtypes) == 1)
        # If the registers allow, blocks are twice as long along the stored rows of B, so that even
        # its int8 plane is read in whole lines of 128 bytes.
        along_rows = _BLOCK * (2 if block_m <= _BLOCK // 2 else 1)
        block_n, block_k = problem.b.as_stored(_BLOCK, along_rows)
        by_tma = _has_tma(device) and problem.b.is_aligned(problem.n, problem.k)
        one_stage = cls(problem, scheme, by_tma, packs_a, block_m, block_n, block_k)
        if 2 * one_stage.smem_bytes > device.smem_bytes:  # Copying would not overlap multiplying.
            one_stage = dataclasses.replace(one_stage, block_n=_BLOCK, block_k=_BLOCK)
        return one_stage._filling(device)

    def _filling(self, device: Device) -> Self:
        """Returns it with the stages that fit in SMEM, and the splits that occupy all cores."""

        def most_stages(smem_bytes: int) -> int:
            return min(_MOST_STAGES, smem_bytes // self.smem_bytes)

        # Of two programs on a core, one converts while the other multiplies.
        stages, per_core = most_stages(device.smem_bytes // 2 - _RESERVED_SMEM_BYTES), 2
        if stages < 2:
            stages, per_core = most_stages(device.smem_bytes), 1
        splits = max(1, min(per_core * device.cores // self.programs, self.steps // _FEWEST_STEPS))
        steps = cdiv(self.steps, splits)
        return dataclasses.replace(self, stages=min(stages, steps), splits=cdiv(self.steps, steps))

    @property
    def grid(self) -> tuple[int, int, int, int]:
        """The matrices, splits, columns of tiles and rows of tiles. The last share blocks of B."""
        problem = self.problem
        columns, rows = cdiv(problem.n, self.block_n), cdiv(problem.m, self.block_m)
        return problem.batch, self.splits, columns, rows

    @property
    def programs(self) -> int:
        return math.prod(self.grid)

    @property
    def steps(self) -> int:
        """The blocks of K that a program multiplies."""
        return cdiv(self.problem.k, self.block_k * self.splits)

    @property
    def b_is_aligned(self) -> bool:
        return self.problem.b.is_aligned(self.problem.n, self.problem.k)

    @property
    def a_blocks(self) -> list[Block]:
        terms = (self.scheme.term_dtype,) * self.scheme.terms(0)
        dtypes = terms if self.packs_a else self.problem.a.dtypes
        return [_block(self.block_m, self.block_k, dtype) for dtype in dtypes]

    @property
    def b_blocks(self) -> list[Block]:
        b = self.problem.b
        shape = b.as_stored(self.block_n, self.block_k)
        if self.b_is_aligned:
            return [_block(*shape, dtype) for dtype in b.dtypes]
        _, row_length = b.as_stored(self.problem.n, self.problem.k)
        return [unaligned_block(shape, dtype, row_length) for dtype in b.dtypes]

    @property
    def scratch(self) -> tuple[list[smem.Buffer], smem.Barriers | None]:
        """The stages of each block and, with TMA, a barrier for when each stage is full."""
        ring = smem.Stages.of(self.a_blocks + self.b_blocks, self.stages, consumers=1)
        return list(ring.buffers), ring.full if self.by_tma else None

    @property
    def smem_bytes(self) -> int:
        return smem.footprint(self.scratch)


def _has_tma(device: Device) -> bool:
    """Says whether TMA copies are there, and are safe to use.

    On compute capability 12, jax 0.11 makes each a call into the driver, which is reported to take
    gigabytes (jax-ml/jax 40721).
    """
    is_faulty = device.capability[0] == 12 and jax.__version_info__ < (0, 12)
    return device.capability >= HOPPER and not is_faulty


def _block(rows: int, columns: int, dtype: np.dtype) -> Block:
    strip = min(columns, _SWIZZLE_BYTES // dtype.itemsize)
    return Block((rows, columns), dtype, strip, swizzled=True)
