"""The epilogue: it cuts a product into subtiles, and each goes to HBM through a staging buffer."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gemm import scaling
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.hopper.storage import STAGING_BUFFERS
from pallas_kernels.gpu import staging
from pallas_kernels.gpu.ring import Index, Ref, Ring, store_unoptimized
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.hopper.exchange import ClusterExchange
from pallas_kernels.hopper.layouts import WGMMA, WGMMA_SCALARS


class WorkTile(NamedTuple):
    """Tile (`i`, `j`) of one `matrix` of the result, over one `split` of K.

    `start` is the number of its first step in its program's ring.
    """

    start: jax.Array
    split: jax.Array
    matrix: jax.Array
    i: jax.Array
    j: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Subtile:
    """As much of a result as one staging buffer takes.

    Attributes:
      operands: Its values, or what `combine` makes them of.
      combine: Work that waits until the subtile is stored.
      output: Which of the kernel's outputs it belongs to.
      corner: Its first row and column there, for the first consumer of the first tile.
    """

    operands: Sequence[jax.Array]
    combine: Callable[..., jax.Array] | None = dataclasses.field(metadata={"static": True})
    output: int = dataclasses.field(metadata={"static": True})
    corner: tuple[int, int] = dataclasses.field(metadata={"static": True})


class WarpgroupTile(NamedTuple):
    """One consumer's rows of a work tile, with all that an epilogue needs to store them."""

    schedule: Schedule
    ring: Ring
    staging: Ref
    exchange: ClusterExchange | None
    outs: Sequence[Ref]
    consumer: jax.Array
    tile: WorkTile

    @property
    def row(self) -> jax.Array:
        """Its first row in the work tile."""
        return self.consumer * self.schedule.tiling.register_block[0]

    def side_input(self, index: int) -> jax.Array:
        """Returns these rows and columns of a side input. Ask for each of them, in order."""
        schedule, parts = self.schedule, []
        rows = pl.ds(self.row, schedule.tiling.register_block[0])
        for k in range(schedule.tiling.side_steps):
            step = self.tile.start + schedule.tiling.steps + index * schedule.tiling.side_steps + k
            blocks = self.ring.wait(step)
            parts += [plgpu.load(block.at[0, rows], layout=WGMMA) for block in blocks]
            plgpu.commit_smem()  # Orders the loads before TMA refills the stage.
            self.ring.release(step)
        return jnp.concatenate(parts, axis=1)

    def undo_scaling(self, sums: jax.Array, left_roots: Ref, right_roots: Ref) -> jax.Array:
        """Returns `sums` for the unscaled operands. Roots are indexed [matrix, row or column]."""
        schedule, tile = self.schedule, self.tile

        def spread(roots: Ref, first: jax.Array, axis: int) -> jax.Array:
            own = roots.at[tile.matrix, pl.ds(first, sums.shape[axis])]
            loaded = plgpu.load(own, layout=WGMMA.reduce(1 - axis), optimized=False)
            return lax.broadcast_in_dim(loaded, sums.shape, (axis,))

        rows = spread(left_roots, tile.i * schedule.left.block + self.row, 0)
        return scaling.undo(sums, rows, spread(right_roots, tile.j * schedule.right.block, 1))

    def sum_rows(self, values: jax.Array) -> jax.Array:
        """Returns the sum of each row of `values`, and of the peer's columns of that row."""
        sums = jnp.sum(values, axis=1)
        return sums + self.exchange.exchange(self.consumer, sums) if self.exchange else sums

    def load_by_row(self, numbers: Ref) -> jax.Array:
        """Returns its rows' part of `numbers`, which has one for each row of the result."""
        first = self.tile.i * self.schedule.left.block + self.row
        own = numbers.at[pl.ds(first, self.schedule.tiling.register_block[0])]
        return plgpu.load(own, layout=WGMMA.reduce(1), optimized=False)

    def store_by_row(self, numbers: jax.Array, output: int) -> None:
        """Stores a number for each row, in an output that is indexed [tile's column, row]."""
        rows = pl.ds(self.tile.i * self.schedule.left.block + self.row, len(numbers))
        store_unoptimized(self.outs[output].at[self.tile.j, rows], numbers)

    def cut(
        self,
        *operands: jax.Array,
        combine: Callable[..., jax.Array] | None = None,
        output: int = 0,
        column: int = 0,
    ) -> list[Subtile]:
        """Returns the subtiles that put `combine(*operands)` in an output, from `column` on."""
        (rows, columns), width = operands[0].shape, min(self.schedule.storage.staging_block.shape)

        def subtile(i: int, j: int) -> Subtile:
            parts = [x[i : i + WGMMA_ROWS, j : j + width] for x in operands]
            return Subtile(parts, combine, output, (i, column + j))

        corners = ((i, j) for i in range(0, rows, WGMMA_ROWS) for j in range(0, columns, width))
        return [subtile(*corner) for corner in corners]

    def is_lower(self) -> jax.Array:
        """Returns which of its sums lie on the product's diagonal or below it."""
        schedule, shape = self.schedule, self.schedule.tiling.register_block
        i, j = (plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=WGMMA) for axis in (0, 1))
        row, column = self.tile.i * schedule.left.block, self.tile.j * schedule.right.block
        return i + (row + self.row - column) >= j

    def store(
        self, index: int, subtile: Subtile, shift: Sequence[Index] = (0, 0), adds: bool = False
    ) -> None:
        """Starts to store its subtile number `index`, moved by `shift` rows and columns.

        If it `adds`, TMA adds the subtile to what is there. TMA drops what is beyond the edge.
        """
        schedule, tile, (values, *_) = self.schedule, self.tile, subtile.operands
        if subtile.combine:
            # The barrier keeps the compiler from doing the work before the next product starts.
            values = subtile.combine(*lax.optimization_barrier(subtile.operands))
        row = subtile.corner[0] + tile.i * schedule.left.block + self.row
        column = subtile.corner[1] + tile.j * (schedule.right.block // schedule.needs.parts)
        out = self.outs[subtile.output].at[tile.split * schedule.problem.batch + tile.matrix]
        part = pl.ds(row + shift[0], len(values)), pl.ds(column + shift[1], values.shape[1])
        buffer = source = self.staging.at[self.consumer, index % STAGING_BUFFERS, 0]
        if schedule.config.swap:  # These are the sums of the transposed product.
            values = plgpu.layout_cast(values.astype(out.dtype), WGMMA_SCALARS)
            buffer, part = source.transpose((1, 0)), part[::-1]
        staging.stage([buffer], [values], min(index, STAGING_BUFFERS - 1), optimized=False)
        plgpu.copy_smem_to_gmem(source, out.at[part], reduction_op="add" if adds else None)


class Epilogue(NamedTuple):
    """What a kernel makes of its product. The schedule holds its `EpilogueNeeds`.

    Attributes:
      name: The kernel's name in a profile.
      outputs: The types of its outputs, or arrays to which it adds its results in place.
      finish: Takes a consumer's tile and its float32 sums, and returns the subtiles to store.
      by_row: Arrays with a number for each row of whole tiles. `finish` also takes its rows' part
        of each.
    """

    name: str
    outputs: Sequence[jax.ShapeDtypeStruct] | Sequence[jax.Array]
    finish: Callable[..., list[Subtile]]
    by_row: Sequence[jax.Array] = ()

    @property
    def adds(self) -> bool:
        return isinstance(self.outputs[0], jax.Array)
