"""How the scaling pack kernel cuts a matrix: into strips of lines, and each strip along K."""

import dataclasses
from typing import Self

from pallas_kernels.gemm.hopper.packing.base import Job
from pallas_kernels.gemm.problem import MatrixType
from pallas_kernels.tiers import cdiv, round_up

_BLOCK_VALUES = 4096
_LONGEST_COPY = 256  # TMA's limit on each axis of a block.
_WIDEST_WORK_TILE = 512


@dataclasses.dataclass(frozen=True)
class Strips:
    """The launch of the scaling pack kernel for one operand.

    Attributes:
      matrices: The number of matrices in the stack.
      terms: The number of terms that each value is split into.
      size: The lines in a matrix: A's rows, or B's columns.
      k: The length of a line.
      operand: How it is stored. A line is contiguous if it is K-major.
      lines: The lines of one program.
      depth: The part of K in one block.
    """

    matrices: int
    terms: int
    size: int
    k: int
    operand: MatrixType
    lines: int
    depth: int

    @classmethod
    def of(cls, job: Job, k: int, cores: int) -> Self:
        """Takes the widest strips that give each core a program, for long runs in HBM."""
        matrices, size, k_major = len(job.stack[0]), job.route.size, job.route.loaded.k_major
        operand = MatrixType(job.route.stored.dtypes, k_major)
        depth = next(d for d in (64, 128, _LONGEST_COPY) if d >= min(k, _LONGEST_COPY))
        widest = _BLOCK_VALUES // depth if k_major else 64
        enough = (n for n in (widest, widest // 2) if matrices * cdiv(size, n) >= 0.9 * cores)
        lines = next(enough, widest // 4)
        depth = depth if k_major else _BLOCK_VALUES // lines
        return cls(matrices, job.route.terms, size, k, operand, lines, depth)

    @property
    def is_aligned(self) -> bool:
        return self.operand.is_aligned(self.size, self.k)

    @property
    def stages(self) -> int:
        """The blocks that a program has in flight. Unaligned ones take more room."""
        return 6 if self.is_aligned else 4

    @property
    def k_axis(self) -> int:
        return int(self.operand.k_major)

    @property
    def block(self) -> tuple[int, int]:
        return self.operand.as_stored(self.lines, self.depth)

    @property
    def count(self) -> int:
        """The strips in a matrix. The GEMM reads whole tiles of 8 rows and 64 columns."""
        return cdiv(round_up(self.size, 8 if self.operand.k_major else 64), self.lines)

    @property
    def programs(self) -> int:
        return self.matrices * self.count

    @property
    def steps(self) -> int:
        return cdiv(self.k, self.depth)

    @property
    def padded(self) -> tuple[int, int]:
        """The stored shape of a term: whole blocks, with zeros beyond the operand's edges."""
        return self.operand.as_stored(self.count * self.lines, self.steps * self.depth)

    @property
    def padded_scales(self) -> int:
        """The length of a vector of scales: enough that the GEMM can load a whole last tile's."""
        return round_up(self.count * self.lines, _WIDEST_WORK_TILE)
