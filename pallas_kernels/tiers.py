"""The two memory tiers, and the on-chip byte budget that sizes every kernel's blocks."""

import dataclasses
import enum
import math
from collections.abc import Iterable

import numpy as np

from pallas_kernels.hardware import H100

# Hopper's, for which the kernels' blocks are sized.
SMEM_BYTES = H100.smem_bytes
L2_BYTES = H100.l2_bytes

CHUNK_BYTES = 16  # Asynchronous copies move whole, aligned chunks.

_ALIGNMENT = 1024  # Of every allocation, because a swizzle repeats over that many bytes.
_BARRIER_BYTES = 8


class Tier(enum.Enum):
    """The memory in which a kernel keeps its operands. Nothing on chip outlives a launch.

    The HRM's L and H *levels* are parts of a model, and either can run in either tier.
    """

    L = "L"  # Blocks on chip: SMEM on a GPU, VMEM on a TPU.
    H = "H"  # Whole arrays in HBM, read when they are needed.


@dataclasses.dataclass(frozen=True)
class Block:
    """A block of a matrix, as it lies in SMEM.

    Attributes:
      shape: Its rows and columns.
      dtype: The type of its elements.
      strip: It is stored in strips of this many columns.
      swizzled: Whether each strip is permuted so that a warp meets no bank conflicts.
      tiled: Whether the strips are cut into the tiles of eight rows that `wgmma` reads. TMA can
        then copy only from a matrix that is made of whole tiles.
    """

    shape: tuple[int, int]
    dtype: np.dtype
    strip: int
    swizzled: bool = False
    tiled: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def panels(self) -> int:
        """The TMA copies that fill it. One copy spans several strips only if they are tiled."""
        return 1 if self.tiled else self.shape[1] // self.strip


def unaligned_block(shape: tuple[int, int], dtype: np.dtype, row_length: int) -> Block:
    """Returns the buffer for a block of a matrix whose rows, of `row_length`, are not aligned.

    Its rows have room for one more chunk, and end as far into a chunk as the matrix's do. They are
    so many that the buffer ends on a whole chunk, where the next stage's can start.
    """
    chunk = CHUNK_BYTES // dtype.itemsize
    pitch = shape[1] + chunk + row_length % chunk
    return Block((round_up(shape[0], chunk), pitch), dtype, pitch)


def footprint(buffers: Iterable[tuple[int, Block]], barriers: int = 0) -> int:
    """Returns the SMEM bytes of a kernel that has `barriers`, and so many copies of each block."""
    sizes = (round_up(copies * block.nbytes, _ALIGNMENT) for copies, block in buffers)
    return sum(sizes) + barriers * _BARRIER_BYTES


def cdiv(size: int, step: int) -> int:
    return -(-size // step)


def round_up(size: int, step: int) -> int:
    return cdiv(size, step) * step
