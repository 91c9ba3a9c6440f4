"""The load stage: a ring of blocks in SMEM, which the program that reads it also fills.

TMA copies from compute capability 9.0 on, and `cp.async` below. Either way a block can start at any
multiple of 16 bytes, and beyond the edges of its matrix lie zeros. A `Window`, which only
`cp.async` copies, can start anywhere.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ring import Index, Ref
from pallas_kernels.gpu.unaligned import Window

T = TypeVar("T")


class Source(NamedTuple):
    """Where a block lies in HBM: a stack of matrices, which of them, and its first element."""

    stack: Ref
    matrix: Index
    row: Index
    column: Index


class Pipeline(NamedTuple):
    """The stages of some blocks. With TMA, each stage has a barrier for when it is full."""

    buffers: Sequence[Ref]
    full: Ref | None

    def run(
        self,
        steps: int,
        sources: Callable[[jax.Array], Sequence[Source | Window]],
        consume: Callable[[list[Ref], T], T],
        carry: T,
    ) -> T:
        """Folds `consume(blocks, carry)` over the steps, whose blocks come from `sources(step)`."""
        stages = self.buffers[0].shape[0]

        def fetch(step: jax.Array, stage: jax.Array) -> None:
            pl.when(step < steps)(lambda: self._copy(sources(step), stage))
            if self.full is None:  # Even an empty group, so that each wait counts the same number.
                ptx.commit_copies()

        def advance(step: jax.Array, carry: T) -> T:
            stage = lax.rem(step, jnp.int32(stages))
            if self.full is None:
                ptx.wait_for_copies(pending=stages - 1)
            else:
                plgpu.barrier_wait(self.full.at[stage])
            blocks = zip(sources(step), (buffer.at[stage] for buffer in self.buffers), strict=True)
            carry = consume([s.view(b) if isinstance(s, Window) else b for s, b in blocks], carry)
            # Every thread must have read the stage before it is filled again.
            ptx.synchronise() if self.full is None else plgpu.commit_smem()
            fetch(step + stages, stage)
            return carry

        pl.loop(0, stages)(lambda step: fetch(step, step))
        return lax.fori_loop(0, steps, advance, carry)

    def _copy(self, sources: Sequence[Source | Window], stage: jax.Array) -> None:
        for source, block in zip(sources, self.buffers, strict=True):
            if isinstance(source, Window):
                source.fetch(block.at[stage])
                continue
            (stack, matrix, row, first), (_, panels, height, width) = source, block.shape
            for panel in range(panels):
                column, destination = first + panel * width, block.at[stage, panel]
                if self.full is None:
                    ptx.copy_async(stack.at[matrix], row, column, destination)
                else:
                    part = stack.at[matrix, pl.ds(row, height), pl.ds(column, width)]
                    plgpu.copy_gmem_to_smem(part, destination, self.full.at[stage])
