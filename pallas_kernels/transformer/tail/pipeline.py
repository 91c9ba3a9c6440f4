"""The pipeline of a block's tail: two consumers keep their rows on chip, and all else streams past.

Every operand is cut into squares of 64 × 64, and a stage of the ring holds two: both of a weight,
which the consumers share, or one for each consumer from its own rows. A kernel lists its stages
for the producer, and its consumers take them in that order.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu import launch, staging
from pallas_kernels.gpu.ring import CLUSTER, Index, Ref, Ring, block_spec, store_unoptimized
from pallas_kernels.hopper.layouts import WGMMA
from pallas_kernels.transformer.tail.schedule import (
    CONSUMERS,
    PEERS,
    SIDE,
    TailSchedule,
    TailScratch,
    squares,
)

T = TypeVar("T")

_REGISTERS = 240, 24  # For a thread of a consumer, and of the producer.
_DISAGREEMENT = "The producer and the consumers disagree on the stages."


class Stage(NamedTuple):
    """The squares of `source` in a `column`: a weight's in two `rows`, or else the consumers'."""

    source: Ref
    column: Index
    rows: tuple[Index, Index] | None = None


class Loads(NamedTuple):
    """A program's stages: those `before`, those of `each` of its `chunks`, and those `after`."""

    before: Sequence[Stage]
    chunks: int
    each: Callable[[Index], Sequence[Stage]]
    after: Sequence[Stage]

    @property
    def steps(self) -> int:
        return len(self.before) + self.chunks * len(self.each(0)) + len(self.after)


class Product(NamedTuple):
    """Adds `left` times a stage, of 128 × 64 unless it is `transposed`, to `sums`."""

    sums: Ref
    left: Ref | jax.Array
    transposed: bool = False


@dataclasses.dataclass
class Consumer:
    """A consumer's rows. It has `taken` so many stages since step `start`."""

    schedule: TailSchedule
    loads: Loads
    scratch: TailScratch
    index: jax.Array
    rows: Any
    start: Index = 0
    taken: int = 0

    @property
    def resident(self) -> Ref:
        """Its rows in SMEM, (64, width), as `keep` has left them."""
        return self.scratch.resident.at[_opaque(self.index), 0]

    def for_each_chunk(self, body: Callable[["Consumer", jax.Array, T], T], carry: T) -> T:
        """Returns the last of `carry = body(consumer, chunk, carry)`."""
        stages = len(self.loads.each(0))

        def trip(chunk: jax.Array, carry: T) -> T:
            inner = dataclasses.replace(self, start=self.taken + chunk * stages, taken=0)
            carry = body(inner, chunk, carry)
            assert inner.taken == stages, _DISAGREEMENT
            return carry

        carry = lax.fori_loop(0, self.schedule.chunks, trip, carry)
        self.taken += self.schedule.chunks * stages
        return carry

    def load(self, stages: int) -> jax.Array:
        """Returns its squares of the next `stages`, side by side."""
        own = pl.ds(self.index * SIDE, SIDE)
        parts = []
        for _ in range(stages):
            parts.append(plgpu.load(self._take().at[own], layout=WGMMA))
            plgpu.commit_smem()  # Orders the loads before TMA refills the stage.
            self._release(1)
        return jnp.concatenate(parts, axis=1)

    def multiply(self, products: Sequence[Product]) -> None:
        """Multiplies by the next stages, one for each of `products`, and waits for the sums."""
        for i, (sums, left, transposed) in enumerate(products):
            stage = self._take()
            plgpu.wgmma(sums, left, stage.transpose((1, 0)) if transposed else stage)
            if i:
                plgpu.wgmma_wait(1)
                self._release(2)
        plgpu.wgmma_wait(0)
        self._release(1)

    def keep(self, values: jax.Array, out: Ref | None) -> None:
        """Makes `values`, (64, width), resident, and starts to store them in `out`, if given."""
        staging.stage([self.resident], [values])
        if out is not None:
            plgpu.copy_smem_to_gmem(self.resident, out.at[0, self.rows])

    def store(self, *parts: tuple[Ref, Index, jax.Array]) -> None:
        """Starts to store squares, each given as an output in strips, a strip, and values."""
        outs, columns, values = zip(*parts, strict=True)
        buffers = [self.scratch.staging.at[_opaque(self.index), i, 0] for i in range(len(parts))]
        staging.stage(buffers, values)
        for staged, out, column in zip(buffers, outs, columns, strict=True):
            plgpu.copy_smem_to_gmem(staged, out.at[column, self.rows])

    def load_by_row(self, numbers: Ref) -> jax.Array:
        return plgpu.load(numbers.at[self.rows], layout=WGMMA.reduce(1), optimized=False)

    def store_by_row(self, numbers: jax.Array, out: Ref | None) -> None:
        if out is not None:
            store_unoptimized(out.at[self.rows], numbers)

    def _take(self) -> Ref:
        self.taken += 1
        return self.scratch.ring.wait(_opaque(self.start + (self.taken - 1)))[0].at[0]

    def _release(self, age: int) -> None:
        self.scratch.ring.release(_opaque(self.start + (self.taken - age)))


def run(
    schedule: TailSchedule, loads: Loads, work: Callable[[Consumer], None], scratch: TailScratch
) -> None:
    """The body of one program. Every consumer that has rows does `work`, once.

    In a loop over work tiles, the compiler would hoist addresses until the registers spill.
    """
    consume = functools.partial(_consume, schedule, loads, work, scratch)
    produce = functools.partial(_produce, schedule, loads, scratch.ring)
    launch.specialise(CONSUMERS, consume, [produce], _REGISTERS)


def square_spec(source: Ref, row: Index, column: Index, shared: bool = False) -> plgpu.BlockSpec:
    """Describes the copy of a square of `source`: a stack of one matrix, or of its strips."""
    index = (column, row, 0) if source.shape[-1] == SIDE else (0, row, column)
    return block_spec(squares(1, 1), lambda *_: index, shared)


def _opaque(index: Index) -> jax.Array:
    """Keeps the compiler from sharing addresses between their uses, for which it would spill."""
    return lax.optimization_barrier(jnp.int32(index))


def _row_of_squares(schedule: TailSchedule, consumer: Index) -> jax.Array:
    wave, place = launch.divide(lax.axis_index("program"), schedule.wave)
    tile = (wave * CONSUMERS + consumer) * schedule.wave + place
    return tile * PEERS + lax.axis_index(CLUSTER)


def _produce(schedule: TailSchedule, loads: Loads, ring: Ring) -> None:
    own = [_row_of_squares(schedule, consumer) for consumer in range(CONSUMERS)]

    def fetch(first: Index, stages: Sequence[Stage]) -> None:
        for i, (source, column, rows) in enumerate(stages):
            specs = [square_spec(source, row, column, shared=bool(rows)) for row in rows or own]
            ring.split_last_block(2).fetch(_opaque(first + i), [source] * 2, specs)

    fetch(0, loads.before)

    @pl.loop(0, loads.chunks)
    def _(chunk: jax.Array) -> None:
        stages = loads.each(chunk)
        fetch(len(loads.before) + chunk * len(stages), stages)

    fetch(loads.steps - len(loads.after), loads.after)
    ring.drain(jnp.int32(loads.steps))


def _consume(
    schedule: TailSchedule,
    loads: Loads,
    work: Callable[[Consumer], None],
    scratch: TailScratch,
    index: jax.Array,
) -> None:
    first = _row_of_squares(schedule, index) * SIDE

    def take_part() -> None:
        work(consumer := Consumer(schedule, loads, scratch, index, pl.ds(first, SIDE)))
        assert consumer.taken == loads.steps, _DISAGREEMENT
        plgpu.wait_smem_to_gmem(0)

    def pass_on(step: jax.Array) -> None:
        scratch.ring.wait(step)
        plgpu.commit_smem()  # One thread releases for the whole warpgroup, so all must be here.
        scratch.ring.release(step)

    lax.cond(first < schedule.rows, take_part, lambda: pl.loop(0, loads.steps)(pass_on))
