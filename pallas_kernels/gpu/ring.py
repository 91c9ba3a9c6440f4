"""A ring of stages in SMEM, through which a producer passes blocks to consumers.

Steps are numbered over the whole life of a program, so the ring stays full from one output tile to
the next. Pallas's own pipeline has no place for a converter between producer and consumers.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.tiers import Block

Ref = Any  # Pallas has no one type for refs and their views.
Index = int | jax.Array

CLUSTER = "peer"  # The axis of the programs in a cluster, which share each work tile.


def block_spec(
    block: Block, index_map: Callable[..., tuple[Index, ...]], shared: bool = False
) -> plgpu.BlockSpec:
    """Describes the copy of `block` from a stack of matrices in HBM, multicast if `shared`."""
    return plgpu.BlockSpec(
        (None, *block.shape),
        index_map,
        transforms=transforms(block),
        memory_space=plgpu.SMEM,
        collective_axes=(CLUSTER,) if shared else None,
    )


def window(panels: Ref, row: Index, column: Index, shape: tuple[int, int]) -> list[Ref]:
    """Returns a part of a block, as one view for each panel that the part touches."""
    (count, _, width), rows = panels.shape, pl.ds(row, shape[0])
    if count == 1:
        return [panels.at[0, rows, slice(None) if width == shape[1] else pl.ds(column, shape[1])]]
    first = column // width if isinstance(column, int) else lax.div(column, jnp.int32(width))
    return [panels.at[first + panel, rows] for panel in range(shape[1] // width)]


def store_unoptimized(ref: Ref, value: jax.Array) -> None:
    """Stores `value` even at the cost of bank conflicts. jax 0.12 wants to be told so."""
    if store := getattr(plgpu, "store", None):
        store(ref, value, optimized=False)
    else:
        ref[...] = value


class Ring(NamedTuple):
    """The stages of some blocks, each with a barrier for when it is full and for when empty."""

    buffers: Sequence[Ref]
    full: Ref
    empty: Ref

    @property
    def stages(self) -> int:
        return self.buffers[0].shape[0]

    def blocks(self, step: Index) -> list[Ref]:
        """Returns the blocks of a step, to a warpgroup that has acquired or awaited them."""
        stage = self._stage(step)
        return [buffer.at[stage] for buffer in self.buffers]

    # For the producer.

    def split_last_block(self, parts: int) -> Self:
        """Returns a view whose last block is cut by rows into `parts`, each with its own copy."""
        if parts == 1:
            return self
        *others, last = self.buffers
        rows = last.shape[2] // parts
        shares = [last.at[:, :, pl.ds(part * rows, rows)] for part in range(parts)]
        return self._replace(buffers=[*others, *shares])

    def acquire(self, step: Index) -> list[Ref]:
        """Returns the blocks of a step, once the consumers have released what was in them."""
        stage = self._stage(step)
        pl.when(step >= self.stages)(lambda: plgpu.barrier_wait(self.empty.at[stage]))
        return [buffer.at[stage] for buffer in self.buffers]

    def commit(self, step: Index) -> None:
        """Hands the blocks of a step, which this warpgroup has stored, to the consumers."""
        plgpu.commit_smem()  # `wgmma` does not otherwise see ordinary stores.
        self.arrive(step)

    def arrive(self, step: Index) -> None:
        """Says that a block of a step is there, for consumers that read it with ordinary loads."""
        plgpu.barrier_arrive(self.full.at[self._stage(step)])

    def fetch(
        self, step: Index, sources: Sequence[Ref], specs: Sequence[plgpu.BlockSpec], *indices: Any
    ) -> None:
        """Acquires a step's blocks and has TMA fill them. Beyond a source's edge lie zeros."""
        full = self.full.at[self._stage(step)]
        for source, spec, block in zip(sources, specs, self.acquire(step), strict=True):
            assert spec.index_map is not None
            matrix, i, j = spec.index_map(*indices)
            (panels, rows, width), axes = block.shape, CLUSTER if spec.collective_axes else None
            for panel in range(panels):
                part = matrix, pl.ds(i * rows, rows), pl.ds((j * panels + panel) * width, width)
                plgpu.copy_gmem_to_smem(
                    source.at[part], block.at[panel], full, collective_axes=axes
                )

    def fill(self, step: Index, sources: Sequence[Ref]) -> None:
        """Acquires a step's blocks, of one panel each, and has TMA copy `sources` to them."""
        for source, block in zip(sources, self.acquire(step), strict=True):
            plgpu.copy_gmem_to_smem(source, block.at[0], self.full.at[self._stage(step)])

    def drain(self, steps: jax.Array) -> None:
        """Waits for the last releases, so that no barrier ends with a phase unobserved."""

        @pl.loop(steps, steps + self.stages)
        def _(step: jax.Array) -> None:
            self.acquire(step)

    # For the consumers.

    def wait(self, step: Index) -> list[Ref]:
        """Returns the blocks of a step, once they have arrived."""
        stage = self._stage(step)
        plgpu.barrier_wait(self.full.at[stage])
        return [buffer.at[stage] for buffer in self.buffers]

    def release(self, step: Index) -> None:
        """Hands the blocks of a step back to the producer."""
        plgpu.barrier_arrive(self.empty.at[self._stage(step)])

    def _stage(self, step: Index) -> jax.Array:
        return lax.rem(jnp.int32(step), jnp.int32(self.stages))


def transforms(block: Block) -> tuple[plgpu.Transform, ...]:
    """Returns how `block` is tiled and swizzled in SMEM."""
    if not block.swizzled:
        return ()
    tiling = plgpu.TilingTransform((8, block.strip))  # type: ignore[abstract]
    swizzle = plgpu.SwizzleTransform(block.strip * block.dtype.itemsize)  # type: ignore[abstract]
    return (tiling, swizzle) if block.tiled else (swizzle,)
