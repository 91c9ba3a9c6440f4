"""Copies of a head's rows between SMEM and the packed arrays in HBM."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl

from pallas_kernels.gpu import staging
from pallas_kernels.gpu.ring import Index, Ref, Ring, block_spec
from pallas_kernels.hopper import WGMMA_ROWS, intrinsics
from pallas_kernels.tiers import Block
from pallas_kernels.transformer.attention.schedule import HEAD_SIZE


class Heads(NamedTuple):
    """The heads that start at number `first` in an array of (batch, positions, heads × size)."""

    array: Ref
    first: int = 0


class Head(NamedTuple):
    """One head of one sequence."""

    sequence: jax.Array
    number: jax.Array

    def fetch(
        self,
        ring: Ring,
        step: Index,
        sources: Sequence[Heads | Ref],
        blocks: Sequence[Block],
        i: Index,
    ) -> None:
        """Has TMA fill a step of `ring` with this head's `i`-th block of each of `sources`.

        One that is not `Heads` has a number for each row: (batch, heads, padded positions).
        """
        arrays, buffers, specs = [], [], []
        index: tuple[Index, Index, Index]
        for source, buffer, block in zip(sources, ring.buffers, blocks, strict=True):
            if isinstance(source, Heads):
                index = self.sequence, i, source.first + self.number
                source, buffer = source.array, intrinsics.untiled(buffer)
            else:
                index = self.sequence, self.number, i
            arrays.append(source)
            buffers.append(buffer)
            specs.append(block_spec(block, lambda index=index: index))
        ring._replace(buffers=buffers).fetch(step, arrays, specs)

    def per_row(self, array: Ref, position: Index, rows: int = WGMMA_ROWS) -> Ref:
        """Returns the part for some rows of an array of (batch, heads, padded positions)."""
        return array.at[self.sequence, self.number, pl.ds(position, rows)]

    def store(
        self, out: Heads, position: Index, tile: jax.Array, buffers: Ref, consumer: Index
    ) -> None:
        """Stores a tile through a consumer's staging buffer. TMA drops what is beyond the end."""
        columns = pl.ds((out.first + self.number) * HEAD_SIZE, HEAD_SIZE)
        part = out.array.at[self.sequence, pl.ds(position, WGMMA_ROWS), columns]
        source = intrinsics.untiled(buffers).at[consumer, 0]
        staging.store(tile, buffers.at[consumer, 0], part, source=source)


def split(packed: Ref) -> list[Heads]:
    """Returns the queries, the keys and the values of a packed array."""
    return [Heads(packed, part * count_heads(packed)) for part in range(3)]


def count_heads(packed: Ref) -> int:
    return packed.shape[2] // (3 * HEAD_SIZE)
