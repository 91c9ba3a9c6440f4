"""The pipeline of one sweep. It has the roles of the GEMM.

The producer copies the streamed rows as they are stored, the converter splits them into terms, and
the consumers multiply. Each consumer splits its own rows itself, once.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self, TypeVar

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention import passes
from pallas_kernels.attention.passes import Terms
from pallas_kernels.attention.schedule import CONSUMERS, REGISTERS, Schedule, Scratch, count_terms
from pallas_kernels.gpu import launch
from pallas_kernels.gpu.converter import convert
from pallas_kernels.gpu.ring import Index, Ref, store_unoptimized
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.hopper.layouts import WGMMA
from pallas_kernels.tiers import cdiv

T = TypeVar("T")
Stored = Sequence[Ref]  # An array's planes in HBM, each (batch, positions, heads × size).

_OWN_ROWS = CONSUMERS * WGMMA_ROWS


class Step(NamedTuple):
    """The streamed rows from `position` on.

    Attributes:
      head: The query head that they belong to, or are multiplied with.
      position: Their first.
      repeated: How many of them, at their start, the step before has had too.
    """

    head: jax.Array
    position: jax.Array
    repeated: jax.Array


class Sweep(NamedTuple):
    """A program's work: a `block` of own rows of one `head`, and the streamed rows that they see.

    Those are so many `spans`, from number `first` on. Keys see them in each query head of their
    group.
    """

    schedule: Schedule
    sequence: jax.Array
    head: jax.Array
    block: jax.Array
    first: Index
    spans: Index

    @classmethod
    def of_program(cls, schedule: Schedule) -> Self:
        rest, block = launch.divide(lax.axis_index("program"), schedule.blocks)
        sequence, head = launch.divide(rest, schedule.own_heads)
        spans = cdiv(schedule.streamed_length, schedule.span)
        if not schedule.is_causal:
            return cls(schedule, sequence, head, block, 0, spans)
        if schedule.by_keys:
            start = jnp.minimum(block * _OWN_ROWS, schedule.keys - WGMMA_ROWS)
            first = jnp.minimum(launch.divide(start, schedule.span)[0], spans - 1)
            return cls(schedule, sequence, head, block, first, spans - first)
        block = schedule.blocks - 1 - block  # The longest sweeps start first.
        count = jnp.minimum((block + 1) * (_OWN_ROWS // schedule.span), spans)
        return cls(schedule, sequence, head, block, 0, count)

    @property
    def steps(self) -> Index:
        return self.spans * (self.schedule.group if self.schedule.by_keys else 1)

    def step(self, number: jax.Array) -> Step:
        schedule, head = self.schedule, self.head
        if schedule.by_keys and schedule.group > 1:
            member, number = launch.divide(number, self.spans)
            head = head * schedule.group + member
        start = (self.first + number) * schedule.span
        position = jnp.minimum(start, schedule.streamed_length - schedule.span)
        return Step(head, position, start - position)


class Tile(NamedTuple):
    """One consumer's own rows, from `position` on, with the terms of each own array."""

    sweep: Sweep
    scratch: Scratch
    position: jax.Array
    own: Sequence[Terms]

    def fold(self, body: Callable[[Step, Terms, Terms, T], T], initial: T) -> T:
        """Folds `body` over the steps. It gets the terms of both streamed arrays."""
        ring, first = self.scratch.converted, count_terms(self.sweep.schedule.streamed_dtypes[0])

        def take(number: jax.Array, state: T) -> T:
            terms = [block.at[0] for block in ring.wait(number)]
            state = body(self.sweep.step(number), terms[:first], terms[first:], state)
            ring.release(number)
            return state

        return lax.fori_loop(0, self.sweep.steps, take, initial)

    def store(self, out: Ref, values: jax.Array) -> None:
        """Stores its rows. Where two tiles overlap, both store the same values."""
        store_unoptimized(_rows(self.sweep, out, self.position), values)


def run(
    schedule: Schedule,
    scratch: Scratch,
    own: Sequence[Stored],
    streamed: Sequence[Stored],
    work: Callable[[Tile], None],
) -> None:
    """The body of one program. Each consumer calls `work` with its tile."""
    sweep = Sweep.of_program(schedule)

    def consume(consumer: jax.Array) -> None:
        start = sweep.block * _OWN_ROWS + consumer * WGMMA_ROWS
        position = jnp.minimum(start, schedule.own_length - WGMMA_ROWS)
        buffers = [[term.at[consumer, 0] for term in terms] for terms in scratch.own]
        for planes, terms in zip(own, buffers, strict=True):
            rows = [_rows(sweep, plane, position) for plane in planes]
            values = [plgpu.load(x, layout=WGMMA, optimized=False) for x in rows]
            for buffer, term in zip(terms, passes.split(values), strict=True):
                buffer[...] = term
        plgpu.commit_smem()
        work(Tile(sweep, scratch, position, buffers))

    producers = (
        functools.partial(_produce, sweep, scratch, streamed),
        functools.partial(_convert, sweep, scratch),
    )
    launch.specialise(CONSUMERS, consume, producers, REGISTERS)


def _rows(sweep: Sweep, array: Ref, position: jax.Array) -> Ref:
    size = sweep.schedule.size
    return array.at[sweep.sequence, pl.ds(position, WGMMA_ROWS), pl.ds(sweep.head * size, size)]


def _produce(sweep: Sweep, scratch: Scratch, streamed: Sequence[Stored]) -> None:
    schedule, ring = sweep.schedule, scratch.ring

    @pl.loop(0, sweep.steps)
    def _(number: jax.Array) -> None:
        head, position, _ = sweep.step(number)
        head = head if schedule.by_keys else launch.divide(head, schedule.group)[0]
        rows, columns = pl.ds(position, schedule.span), pl.ds(head * schedule.size, schedule.size)
        ring.fill(number, [x.at[sweep.sequence, rows, columns] for x in itertools.chain(*streamed)])

    ring.drain(jnp.int32(sweep.steps))


def _convert(sweep: Sweep, scratch: Scratch) -> None:
    schedule = sweep.schedule

    @pl.loop(0, sweep.steps)
    def _(number: jax.Array) -> None:
        planes, terms = iter(scratch.ring.wait(number)), iter(scratch.converted.acquire(number))
        for dtypes in schedule.streamed_dtypes:
            made = list(itertools.islice(terms, count_terms(dtypes)))
            convert([next(planes) for _ in dtypes], made, passes.split, schedule.strip)
        scratch.converted.commit(number)  # That also orders the loads before TMA's next copy.
        scratch.ring.release(number)

    scratch.converted.drain(jnp.int32(sweep.steps))
