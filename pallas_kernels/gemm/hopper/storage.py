"""Where a product's data lies: the blocks in SMEM, and the shapes that TMA needs in HBM."""

import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from pallas_kernels import smem
from pallas_kernels.gemm.hopper.route import Route
from pallas_kernels.gemm.hopper.tiling import Tiling
from pallas_kernels.gemm.problem import BFLOAT16, FLOAT32
from pallas_kernels.gemm.schemes.base import SplitScheme
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.tiers import CHUNK_BYTES, Block, round_up, unaligned_block

CONVERTED_STAGES = 2  # One is written while the other is multiplied.
STAGING_BUFFERS = 2  # One is written while the other is stored.


class Scratch(NamedTuple):
    """A program's SMEM, as `smem` records or as the refs that they become.

    Attributes:
      ring: The stages of both operands.
      converted: The stages of the right operand's terms, if the kernel converts that operand.
      staging: Each consumer's staging buffers.
      exchange: The parts of a `ClusterExchange`, if peers share the rows of a work tile.
    """

    ring: Any
    converted: Any
    staging: Any
    exchange: Any


@dataclasses.dataclass(frozen=True)
class Storage:
    """The memory of one launch. The kernel allocates exactly its `scratch`."""

    tiling: Tiling
    scheme: SplitScheme

    @property
    def scratch(self) -> Scratch:
        tiling, consumers, made = self.tiling, self.tiling.consumers, self.converted_blocks
        ring = smem.Stages.of(
            self.left_blocks + self.right_blocks,
            tiling.config.stages,
            consumers,
            cluster_size=tiling.cluster_size,
            parts=tiling.needs.parts,
        )
        exchange = smem.Numbers(self.exchange_block), smem.Barriers(consumers, shared=True)
        return Scratch(
            ring,
            smem.Stages.of(made, CONVERTED_STAGES, consumers, by_tma=False) if made else None,
            smem.Buffer(self.staging_block, (consumers, STAGING_BUFFERS)),
            exchange if tiling.cluster[1] > 1 else None,
        )

    @functools.cached_property
    def smem_bytes(self) -> int:
        return smem.footprint(self.scratch)

    @property
    def out_dtype(self) -> np.dtype:
        """The type that the kernel stores. Partial sums stay float32."""
        narrows = self.tiling.problem.out_dtype == BFLOAT16 and self.tiling.splits == 1
        return BFLOAT16 if narrows else FLOAT32

    # The blocks in SMEM.

    @functools.cached_property
    def left_blocks(self) -> list[Block]:
        """One for each plane. If they are converted they go to registers, else to `wgmma`."""
        left = self.tiling.left
        if not left.converts:
            return [self._for_wgmma(left) for _ in left.loaded.dtypes]
        return [self._for_registers(x, i < left.kept) for i, x in enumerate(left.loaded.dtypes)]

    @functools.cached_property
    def right_blocks(self) -> list[Block]:
        """One for each plane. Terms go to `wgmma`, and other planes to the converter."""
        right, depth = self.tiling.right, self.tiling.depth
        terms = right.kept if right.converts else len(right.loaded.dtypes)
        others = [Block(self._shape(right), dtype, depth) for dtype in right.loaded.dtypes[terms:]]
        return [self._for_wgmma(right)] * terms + others

    @property
    def converted_blocks(self) -> list[Block]:
        """The terms that are made of the right operand, which `wgmma` reads only from SMEM."""
        right = self.tiling.right
        return [self._for_wgmma(right)] * (right.terms - right.kept) if right.converts else []

    @property
    def exchange_block(self) -> Block:
        """A number for each row of each consumer, which a peer can read."""
        rows, _ = self.tiling.register_block
        return Block((self.tiling.consumers, rows), FLOAT32, rows)

    @property
    def staging_block(self) -> Block:
        """A staging buffer, through which a consumer stores one subtile."""
        columns = min(self.tiling.right.block, self.tiling.needs.subtile_columns)
        if self.tiling.config.swap:
            return Block((columns, WGMMA_ROWS), self.out_dtype, WGMMA_ROWS)
        swizzled = columns * self.out_dtype.itemsize >= 32
        return Block((WGMMA_ROWS, columns), self.out_dtype, columns, swizzled)

    def _shape(self, route: Route) -> tuple[int, int]:
        return route.loaded.as_stored(route.block, self.tiling.config.block_k)

    def _for_wgmma(self, route: Route) -> Block:
        return Block(
            self._shape(route), self.scheme.term_dtype, self.tiling.depth, True, tiled=True
        )

    def _for_registers(self, dtype: np.dtype, is_term: bool) -> Block:
        left, depth = self.tiling.left, self.tiling.depth
        (rows, columns), shape = (
            left.loaded.as_stored(left.size, self.tiling.problem.k),
            self._shape(left),
        )
        if left.unaligned:
            return unaligned_block(shape, dtype, columns)
        # A first term that `wgmma` reads in place saves registers, but is not worth padding for.
        is_whole_tiles = rows % 8 == columns % depth == 0
        if is_term and self.tiling.right.block >= 64 and is_whole_tiles:
            return self._for_wgmma(left)
        widest_swizzle = 128 // dtype.itemsize
        if left.loaded.k_major:
            return Block(shape, dtype, min(depth, widest_swizzle), swizzled=True)
        return Block(shape, dtype, WGMMA_ROWS, swizzled=widest_swizzle >= WGMMA_ROWS)

    # The matrices in HBM.

    @property
    def padded_shapes(self) -> tuple[tuple[int, int], tuple[int, int]]:
        """The stored shapes that the left and the right operand must have for TMA."""

        def padded(route: Route, blocks: list[Block]) -> tuple[int, int]:
            rows, columns = route.loaded.as_stored(route.size, self.tiling.problem.k)
            if route.unaligned:
                return rows, columns
            if route.packs:
                return self.scheme.packer.source_shape(rows, columns)
            if blocks[0].tiled:
                return round_up(rows, 8) if rows > 8 else rows, round_up(columns, blocks[0].strip)
            return rows, round_up(columns, 16 // blocks[-1].dtype.itemsize)

        return padded(self.tiling.left, self.left_blocks), padded(
            self.tiling.right, self.right_blocks
        )

    @property
    def pads(self) -> tuple[bool, ...]:
        """Whether the left and the right operand are copied, to give them those shapes."""
        routes, k = (self.tiling.left, self.tiling.right), self.tiling.problem.k
        stored = (route.loaded.as_stored(route.size, k) for route in routes)
        return tuple(a != b for a, b in zip(stored, self.padded_shapes, strict=True))

    @property
    def out_columns(self) -> int:
        """The length that the rows of the result must have for TMA."""
        unit = CHUNK_BYTES // self.out_dtype.itemsize
        columns, subtile = round_up(self.tiling.problem.n, unit), self.staging_block
        # Mosaic stores a subtile that is contiguous in HBM as one run of bytes. That is not clipped
        # at the edges of its matrix and would overwrite the next.
        return columns + unit if columns == subtile.shape[1] and not subtile.swizzled else columns
