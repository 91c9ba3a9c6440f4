"""The pipeline of attention and its gradient for long heads. It has the roles of the GEMM.

The producer copies heads straight out of packed arrays. The converter prepares the first of the two
streamed arrays in place. Each consumer holds 64 of the own rows in registers, and a `Sweep` says
what it makes of them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
from jax import lax

from pallas_kernels.gpu import launch, staging
from pallas_kernels.gpu.ring import Index, Ref
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.transformer.attention import copies, tiles
from pallas_kernels.transformer.attention.copies import Head, Heads
from pallas_kernels.transformer.attention.schedule import SPAN, LongSchedule, LongScratch
from pallas_kernels.transformer.attention.tiles import Preparation


class Pass(NamedTuple):
    """Pass `number` of a work item, in the program's sweep number `sweep`."""

    schedule: LongSchedule
    head: Head
    block: jax.Array
    sweep: jax.Array
    number: Index

    @property
    def ordinal(self) -> jax.Array:
        """Counts the program's passes."""
        return self.sweep * self.schedule.passes + self.number

    def first_step(self, step: Index) -> jax.Array:
        return self.sweep * self.schedule.steps + step

    def second_step(self, step: Index) -> jax.Array:
        return self.ordinal * self.schedule.steps + step


class Tile(NamedTuple):
    """One consumer's 64 rows in a pass, with all that it needs to load and store them."""

    scratch: LongScratch
    consumer: jax.Array
    pass_: Pass

    @property
    def position(self) -> jax.Array:
        return self.pass_.block * self.pass_.schedule.own_rows + self.consumer * WGMMA_ROWS

    def own(self) -> list[jax.Array]:
        """Returns these rows of each own array, (64, head size)."""
        blocks = self.scratch.own.wait(self.pass_.ordinal)
        rows = [tiles.load_tile(block.at[0], self.consumer * WGMMA_ROWS) for block in blocks]
        plgpu.commit_smem()  # Orders the loads before TMA refills the stage.
        self.scratch.own.release(self.pass_.ordinal)
        return rows

    def wait_first(self, step: Index) -> Ref:
        """Returns a step's prepared rows of the first streamed array, (span, head size)."""
        ring, stage = self.scratch.prepared_ring, self._first_stage(step)

        @pl.when(self.pass_.number == 0)
        def _() -> None:
            ring.wait(stage)

        return ring.buffers[0].at[stage, 0]

    def release_first(self, step: Index) -> None:
        is_last = self.pass_.number == self.pass_.schedule.passes - 1
        pl.when(is_last)(lambda: self.scratch.first.release(self._first_stage(step)))

    def _first_stage(self, step: Index) -> Index:
        if self.pass_.schedule.keeps:
            return step
        return launch.divide(self.pass_.first_step(step), self.scratch.first.stages)[1]

    def wait_second(self, step: Index) -> list[Ref]:
        """Returns a step's rows of the second streamed array, and the numbers for each row."""
        return [block.at[0] for block in self.scratch.second.wait(self.pass_.second_step(step))]

    def release_second(self, step: Index) -> None:
        self.scratch.second.release(self.pass_.second_step(step))

    def streamed(self, step: Index) -> tuple[Ref, Ref]:
        """Returns a step's rows of both streamed arrays, which the caller has waited for."""
        first, second = self.scratch.first, self.scratch.second
        stage = launch.divide(self.pass_.second_step(step), second.stages)[1]
        return first.buffers[0].at[self._first_stage(step), 0], second.buffers[0].at[stage, 0]

    def release(self, step: Index) -> None:
        self.release_first(step)
        self.release_second(step)

    def spill(self, rows: jax.Array) -> Ref:
        """Keeps `rows` in the staging buffer, to free their registers, until the next `store`."""
        buffer = self.scratch.staging.at[self.consumer, 0]
        staging.stage([buffer], [rows])
        return buffer

    def skip(self) -> None:
        """Meets all barriers of a pass, and computes nothing."""
        self.scratch.own.wait(self.pass_.ordinal)
        self.scratch.own.release(self.pass_.ordinal)

        @pl.loop(0, self.pass_.schedule.steps)
        def _(step: jax.Array) -> None:
            self.wait_first(step)
            self.wait_second(step)
            self.release(step)

    def per_row(self, array: Ref) -> Ref:
        return self.pass_.head.per_row(array, self.position)

    def store(self, out: Heads, tile: jax.Array) -> None:
        self.pass_.head.store(out, self.position, tile, self.scratch.staging, self.consumer)


class Sweep(NamedTuple):
    """What the producer loads for a pass, what the converter does, and what a consumer does."""

    own: Sequence[Heads]
    first: Heads
    second: Sequence[Heads | Ref]
    preparation: Preparation
    consume: Callable[[Tile], None]


def run(schedule: LongSchedule, sweeps: Sequence[Sweep], scratch: LongScratch) -> None:
    """Makes each of `sweeps` over each block of each head."""
    qkv = sweeps[0].first.array
    heads = copies.count_heads(qkv)
    items = schedule.count_work_items(qkv.shape[0] * heads)
    waves = launch.count_waves(items)

    def for_each_pass(body: Callable[[Sweep, Pass], None], passes: int = schedule.passes) -> None:
        @pl.loop(0, waves)
        def _(wave: jax.Array) -> None:
            item = launch.tile_index(items, wave, backwards=True)
            rest, start = launch.divide(item * schedule.passes, schedule.blocks)
            head = Head(*launch.divide(rest, heads))

            def make(which: int, index: Index) -> None:
                number = wave * len(sweeps) + which
                body(sweeps[which], Pass(schedule, head, start + index, number, index))

            for which in range(len(sweeps)):
                one = functools.partial(make, which)
                one(0) if passes == 1 else pl.loop(0, passes)(one)

    def consume(consumer: jax.Array) -> None:
        def work(sweep: Sweep, pass_: Pass) -> None:
            tile = Tile(scratch, consumer, pass_)
            if schedule.padded_length - schedule.positions < WGMMA_ROWS:
                sweep.consume(tile)
            else:  # Some tiles are all padding.
                lax.cond(tile.position < schedule.positions, lambda: sweep.consume(tile), tile.skip)

        for_each_pass(work)
        plgpu.wait_smem_to_gmem(0)

    def produce() -> None:
        for_each_pass(functools.partial(_produce, scratch))
        made = waves * len(sweeps)
        scratch.own.drain(made * schedule.passes)
        scratch.first.drain(made * schedule.steps)
        scratch.second.drain(made * schedule.passes * schedule.steps)

    convert = functools.partial(for_each_pass, functools.partial(_convert, scratch), passes=1)
    launch.specialise(schedule.consumers, consume, [produce, convert], schedule.registers)


def _streamed_block(schedule: LongSchedule, step: Index) -> Index:
    """The ragged block comes first, so that all later steps are alike."""
    return schedule.steps - 1 - step


def _produce(scratch: LongScratch, sweep: Sweep, pass_: Pass) -> None:
    schedule, fetch = pass_.schedule, pass_.head.fetch
    fetch(scratch.own, pass_.ordinal, sweep.own, schedule.own_blocks, pass_.block)

    @pl.loop(0, schedule.steps)
    def _(step: jax.Array) -> None:
        i = _streamed_block(schedule, step)

        @pl.when(pass_.number == 0)
        def _() -> None:
            fetch(
                scratch.first, pass_.first_step(step), [sweep.first], [schedule.prepared_block], i
            )

        fetch(scratch.second, pass_.second_step(step), sweep.second, schedule.streamed_blocks, i)


def _convert(scratch: LongScratch, sweep: Sweep, pass_: Pass) -> None:
    schedule, preparation = pass_.schedule, sweep.preparation

    @pl.loop(0, schedule.steps)
    def _(step: jax.Array) -> None:
        angles = preparation.load_angles(_streamed_block(schedule, step) * SPAN)
        (block,) = scratch.first.wait(pass_.first_step(step))
        if preparation.changes_rows:
            block[0] = preparation.apply(tiles.load_tile(block.at[0], 0), angles)[0]
        scratch.prepared_ring.commit(pass_.first_step(step))
