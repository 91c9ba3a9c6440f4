"""A consumer's mainloop: the steps of one tile, and how a scheme's passes are summed over them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels import bits
from pallas_kernels.gemm.hopper import stages
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.schemes.bfloat16 import finite_part
from pallas_kernels.gpu.ring import Index, Ref, Ring
from pallas_kernels.hopper.layouts import WGMMA
from pallas_kernels.tiers import cdiv

Store = Callable[[], None]  # Starts to store one subtile.


class Mainloop(NamedTuple):
    """The product of a tile's rows from `row` on. `start` is the tile's first step in the rings."""

    schedule: Schedule
    ring: Ring
    converted: Ring | None
    start: jax.Array
    row: jax.Array

    def run(self, deferred: Sequence[Store] = ()) -> jax.Array:
        """Returns the float32 sums. One pass does a `deferred` store in each step, meanwhile."""
        if len(self.schedule.scheme.passes) == 1:
            return pl.run_scoped(functools.partial(self._one_pass, deferred), self._accumulator)
        assert not deferred, "More passes leave no registers for the tile before."
        if self.schedule.sweeps > 1:
            return self._passes_in_turn()
        return pl.run_scoped(self._passes_together, self._accumulator)

    def _one_pass(self, deferred: Sequence[Store], sums: Ref) -> jax.Array:
        steps = self.schedule.steps
        self._keep_one_in_flight(self.start, steps, sums, deferred[:steps])
        for store in deferred[steps:]:
            store()
        result = sums[...]
        self.ring.release(self.start + steps - 1)
        return result

    def _passes_together(self, cross: Ref) -> jax.Array:
        """Each step makes every pass. The leading one is flushed to a total in registers."""
        start, steps, length = self.start, self.schedule.steps, self.schedule.chunk

        def accumulate(first: Index, last: Index, leading: Ref) -> jax.Array:
            @pl.loop(first, last)
            def _(step: jax.Array) -> None:
                self._issue(step, leading, cross)
                plgpu.wgmma_wait(0)
                self.ring.release(step)
                if self.converted:
                    self.converted.release(step)

            return leading[...]

        def add_chunk(chunk: jax.Array, total: jax.Array) -> jax.Array:
            # With `start` inside the minimum, the compiler would move the loop's addresses out of
            # its uniform registers, and large products would take 9% longer.
            bounds = start + chunk * length, start + jnp.minimum((chunk + 1) * length, steps)
            return total + pl.run_scoped(functools.partial(accumulate, *bounds), self._accumulator)

        total = lax.fori_loop(0, cdiv(steps, length), add_chunk, self._zeros(jnp.float32))
        return total + finite_part(cross[...])

    def _passes_in_turn(self) -> jax.Array:
        """Sums passes that share no term in one accumulator, and flushes it to a bfloat16 total.

        A wide tile leaves no registers for a float32 total. What bfloat16 cannot hold stays in the
        accumulator, so accumulator + total is the same before and after a flush.

        The truncation error grows with the accumulator's magnitude. If each chunk of K adds 5 units
        to the sums, the flush comes when they reach 3, and moves 5. The chunk's other 2 then bring
        the accumulator from −2 back to zero, where the next chunk's small pass finds it.
        """
        schedule = self.schedule
        k_blocks, chunk, lead = schedule.k_blocks, schedule.chunk, schedule.chunk * 3 // 5

        def end_of(run: Index) -> Index:
            """Returns the step at which a run ends, in a flush or at the end of the tile."""
            least = min if isinstance(run, int) else jnp.minimum
            small, leading = ((run + 1) * chunk, run * chunk + lead)
            return (schedule.sweeps - 1) * least(small, k_blocks) + least(leading, k_blocks)

        def accumulate(first: Index, last: Index, sums: jax.Array) -> jax.Array:
            issue = functools.partial(self._keep_one_in_flight, self.start + first, last - first)
            sums = pl.run_state(issue)(plgpu.ACC.init(sums))
            self.ring.release(self.start + last - 1)
            return sums

        def flush_and_accumulate(run: jax.Array, state: tuple[jax.Array, jax.Array]) -> Any:
            sums, old = state[0], bits.join([state[1]])
            total = (old + sums * (chunk / lead)).astype(jnp.bfloat16)
            # Without the barriers, the compiler keeps the total in float32 as well, and spills.
            sums, total = lax.optimization_barrier((sums + (old - bits.join([total])), total))
            return lax.optimization_barrier((accumulate(end_of(run - 1), end_of(run), sums), total))

        sums = accumulate(0, end_of(0), self._zeros(jnp.float32))
        if k_blocks <= lead:
            return sums
        state = lax.optimization_barrier((sums, self._zeros(jnp.bfloat16)))
        sums, total = lax.fori_loop(
            1, 1 + cdiv(k_blocks - lead, chunk), flush_and_accumulate, state
        )
        return sums + bits.join([total])

    def _keep_one_in_flight(
        self, first: Index, steps: Index, sums: Ref, deferred: Sequence[Store] = ()
    ) -> None:
        """Issues steps of one pass, so that one consumer alone can keep the tensor cores busy.

        The caller releases the last step, once it has read `sums`.
        """

        @pl.loop(0, steps)
        def _(k: jax.Array) -> None:
            self._issue(first + k, sums, None)
            plgpu.wgmma_wait(self.schedule.config.block_k // self.schedule.depth)
            pl.when(k > 0)(lambda: self.ring.release(first + k - 1))
            for index, store in enumerate(deferred):
                pl.when(k == index)(store)

    def _issue(self, step: jax.Array, leading: Ref, cross: Ref) -> None:
        blocks, count = self.ring.wait(step), len(self.schedule.left_blocks)
        left, right = blocks[:count], blocks[count:]
        if self.converted:
            right = [*right[:-1], *self.converted.wait(step)]
        stages.multiply(self.schedule, leading, cross, left, right, self.row)

    @property
    def _accumulator(self) -> plgpu.ACC:
        return plgpu.ACC(self.schedule.register_block, jnp.float32)

    def _zeros(self, dtype: jax.typing.DTypeLike) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros(self.schedule.register_block, dtype), WGMMA)
