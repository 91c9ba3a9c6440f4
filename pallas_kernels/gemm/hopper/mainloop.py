"""A consumer's mainloop: runs of pipeline steps, which an accumulation policy puts together."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.gemm.hopper import stages
from pallas_kernels.gemm.hopper.accumulation import Store
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gpu.ring import Index, Ref, Ring
from pallas_kernels.hopper.layouts import WGMMA


class Steps(NamedTuple):
    """The steps that multiply a tile's rows from `row` on. `start` is the first in the rings."""

    schedule: Schedule
    ring: Ring
    converted: Ring | None
    start: jax.Array
    row: jax.Array

    @property
    def k_blocks(self) -> int:
        return self.schedule.tiling.k_blocks

    @property
    def block_k(self) -> int:
        return self.schedule.config.block_k

    def zeros(self, dtype: DTypeLike) -> jax.Array:
        """Returns zeros in the shape and the layout of the sums."""
        return plgpu.layout_cast(jnp.zeros(self.schedule.tiling.register_block, dtype), WGMMA)

    def with_accumulator(self, body: Callable[[Ref], jax.Array]) -> jax.Array:
        """Returns `body(accumulator)`, for a new accumulator that holds zeros."""
        return pl.run_scoped(body, plgpu.ACC(self.schedule.tiling.register_block, jnp.float32))

    def sum_all(self, deferred: Sequence[Store]) -> jax.Array:
        """Returns the sum of all steps, and starts one of the `deferred` stores in each step."""
        steps = self.schedule.tiling.steps

        def accumulate(sums: Ref) -> jax.Array:
            self._keep_one_in_flight(self.start, steps, sums, deferred[:steps])
            for store in deferred[steps:]:
                store()
            result = sums[...]
            self.ring.release(self.start + steps - 1)
            return result

        return self.with_accumulator(accumulate)

    def add_run(self, first: Index, last: Index, sums: jax.Array) -> jax.Array:
        """Returns `sums` plus the steps from `first` up to `last`, each of one pass."""
        start, count = self.start + first, last - first
        sums = pl.run_state(lambda ref: self._keep_one_in_flight(start, count, ref))(
            plgpu.ACC.init(sums)
        )
        self.ring.release(self.start + last - 1)
        return sums

    def sum_chunk(self, chunk: jax.Array, length: int, cross: Ref) -> jax.Array:
        """Returns the leading pass of a chunk of `length` steps, and adds the others to `cross`."""
        # With `start` inside the minimum, the compiler would move the loop's addresses out of its
        # uniform registers, and large products would take 9% longer.
        first = self.start + chunk * length
        last = self.start + jnp.minimum((chunk + 1) * length, self.schedule.tiling.steps)

        def accumulate(leading: Ref) -> jax.Array:
            @pl.loop(first, last)
            def _(step: jax.Array) -> None:
                self._issue(step, leading, cross)
                plgpu.wgmma_wait(0)
                self.ring.release(step)
                if self.converted:
                    self.converted.release(step)

            return leading[...]

        return self.with_accumulator(accumulate)

    def _keep_one_in_flight(
        self, first: Index, steps: Index, sums: Ref, deferred: Sequence[Store] = ()
    ) -> None:
        """Issues steps of one pass, so that one consumer alone can keep the tensor cores busy.

        The caller releases the last step, once it has read `sums`.
        """

        @pl.loop(0, steps)
        def _(k: jax.Array) -> None:
            self._issue(first + k, sums, None)
            plgpu.wgmma_wait(self.block_k // self.schedule.tiling.depth)
            pl.when(k > 0)(lambda: self.ring.release(first + k - 1))
            for index, store in enumerate(deferred):
                pl.when(k == index)(store)

    def _issue(self, step: jax.Array, leading: Ref, cross: Ref) -> None:
        blocks, count = self.ring.wait(step), len(self.schedule.storage.left_blocks)
        left, right = blocks[:count], blocks[count:]
        if self.converted:
            right = [*right[: self.schedule.right.kept], *self.converted.wait(step)]
        stages.multiply(self.schedule, leading, cross, left, right, self.row)
