"""The Hopper GEMM: one warp-specialised pipeline, which a `Schedule` makes into each strategy.

Each warpgroup has one role. The loader keeps a ring of SMEM slots full. One or two consumers
multiply from it, each for a band of the output tile, and an epilogue says what they store. If the
right operand is converted in the kernel, a converter stands between them, and passes its terms on
through a second, shorter ring.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels import bits, program
from pallas_kernels.gemm import stages
from pallas_kernels.gemm.epilogue import Band, Epilogue, Piece, Tile
from pallas_kernels.gemm.schedule import OUTBOX_SLOTS, STAGING_SLOTS, Schedule
from pallas_kernels.mailbox import Mailbox
from pallas_kernels.ring import Index, Ref, Ring, block_spec, buffer
from pallas_kernels.tiers import cdiv

# Tensor cores truncate as they accumulate, so the error of an accumulator grows with K. After this
# much of K the leading product is added, with proper rounding, to a total in ordinary registers.
_FLUSH_K = 1024
_SNAKE_WIDTH = 8  # Tiles that run together form a patch this wide, and share their blocks in L2.

Chore = Callable[[], None]


class Scratch(NamedTuple):
    ring: Ring
    staging: Ring | None
    outbox: Ref
    mailbox: Mailbox | None

    @classmethod
    def types(cls, schedule: Schedule) -> Self:
        loaded, staged = schedule.left_blocks + schedule.right_blocks, schedule.staging_blocks
        slots, readers, peers = schedule.config.stages, schedule.consumers, schedule.peers
        return cls(
            Ring.types(loaded, slots, readers, by_tma=True, peers=peers, parts=schedule.parts),
            Ring.types(staged, STAGING_SLOTS, readers, by_tma=False) if staged else None,
            buffer(schedule.outbox_block, readers, OUTBOX_SLOTS),
            Mailbox.types(schedule.mailbox_block) if schedule.cluster[1] > 1 else None,
        )


def kernel(
    schedule: Schedule,
    epilogue: Epilogue,
    specs: Sequence[plgpu.BlockSpec],
    inputs: tuple[Sequence[Ref], Sequence[Ref]],
    outs: Sequence[Ref],
    scratch: Scratch,
) -> None:
    consume = functools.partial(_consume, schedule, scratch, epilogue, outs)
    others = [functools.partial(_load, schedule, scratch, specs, *inputs)]
    others += [functools.partial(_convert, schedule, scratch)] * schedule.right.converts
    registers = schedule.registers if schedule.trades_registers else None
    program.take_role(schedule.consumers, consume, others, registers)


def _locate(schedule: Schedule, turn: Index) -> Tile:
    """Returns the tile that this program makes in a turn."""
    task = program.find_task(schedule.tiles, turn, schedule.backwards)
    stack, place = program.divide(task, math.prod(schedule.grid))
    split, matrix = program.divide(stack, schedule.problem.batch)
    i, j = plgpu.planar_snake(place, schedule.grid, 1, _SNAKE_WIDTH * schedule.parts)
    if schedule.peers > 1:
        down, across = program.divide(lax.axis_index(program.PEERS), schedule.cluster[1])
        i, j = i * schedule.cluster[0] + down, j * schedule.cluster[1] + across
    return Tile(_count_steps(schedule, turn), split, matrix, i, j)


def _count_steps(schedule: Schedule, turns: Index) -> jax.Array:
    return jnp.int32(turns * (schedule.steps + schedule.side_inputs * schedule.side_steps))


def _load(
    schedule: Schedule,
    scratch: Scratch,
    specs: Sequence[plgpu.BlockSpec],
    planes: Sequence[Ref],
    side_inputs: Sequence[Ref],
) -> None:
    steps, ring, turns = schedule.steps, scratch.ring, program.count_turns(schedule.tiles)
    by_parts = ring.with_last_in(schedule.parts)

    def load_operands(tile: Tile) -> None:
        @pl.loop(0, steps)
        def _(k: jax.Array) -> None:
            by_parts.fetch(tile.start + k, planes, specs, tile, tile.split * steps + k)

    def load_side_inputs(tile: Tile, array: Ref) -> None:
        """Each step puts one piece in the left block's slot, and one atop the right block's."""
        piece, count = schedule.left_blocks[0], schedule.side_steps
        tops = ring._replace(buffers=[b.at[:, :, : piece.shape[0]] for b in ring.buffers])
        pair = [block_spec(piece, lambda j, n=n: (tile.matrix, tile.i, 2 * j + n)) for n in (0, 1)]
        for step in range(schedule.side_inputs * count):
            j = tile.j + step // count * (schedule.right.size // schedule.right.block)
            tops.fetch(tile.start + steps + step, [array] * 2, pair, j * count + step % count)

    @pl.loop(0, turns)
    def _(turn: jax.Array) -> None:
        tile = _locate(schedule, turn)
        load_operands(tile)
        for array in side_inputs:
            load_side_inputs(tile, array)

    ring.drain(_count_steps(schedule, turns))


def _convert(schedule: Schedule, scratch: Scratch) -> None:
    ring, staging = scratch.ring, scratch.staging
    steps = _count_steps(schedule, program.count_turns(schedule.tiles))
    assert staging is not None

    @pl.loop(0, steps)
    def _(step: jax.Array) -> None:
        planes = ring.wait(step)[len(schedule.left_blocks) :]
        stages.convert_through_smem(schedule, planes, staging.claim(step))
        staging.publish(step)

    staging.drain(steps)


def _consume(
    schedule: Schedule,
    scratch: Scratch,
    epilogue: Epilogue,
    outs: Sequence[Ref],
    consumer: jax.Array,
) -> None:
    def band_of(turn: Index) -> Band:
        buffers = scratch.ring, scratch.outbox, scratch.mailbox
        return Band(schedule, *buffers, outs, consumer, _locate(schedule, turn))

    def multiply(turn: Index, chores: Sequence[Chore] = ()) -> list[Piece]:
        band = band_of(turn)
        product = _multiply(schedule, scratch, band.tile.start, band.row, chores)
        return epilogue.finish(band, product)

    def sending(turn: Index, pieces: Sequence[Piece]) -> list[Chore]:
        band = band_of(turn)
        return [functools.partial(band.send, *each) for each in enumerate(pieces)]

    turns = program.count_turns(schedule.tiles)
    if schedule.overlaps:
        # Each tile's pieces wait in registers, and are sent during the next tile's product.
        last = lax.fori_loop(1, turns, lambda t, old: multiply(t, sending(t - 1, old)), multiply(0))
        _do(sending(turns - 1, last))
    else:
        pl.loop(0, turns)(lambda turn: _do(sending(turn, multiply(turn))))
    plgpu.wait_smem_to_gmem(0)


def _do(chores: Sequence[Chore]) -> None:
    for chore in chores:
        chore()


def _multiply(
    schedule: Schedule, scratch: Scratch, start: jax.Array, row: jax.Array, chores: Sequence[Chore]
) -> jax.Array:
    """Returns the band from `row` on of the tile whose first step is `start`.

    A product of one pass does one of `chores` in each step, while the tensor cores work.
    """
    shape, steps = schedule.register_block, schedule.steps
    accumulator = plgpu.ACC(shape, jnp.float32)

    def begin(step: jax.Array, cross: Ref, main: Ref) -> None:
        blocks = scratch.ring.wait(step)
        left, right = blocks[: len(schedule.left_blocks)], blocks[len(schedule.left_blocks) :]
        if scratch.staging:
            right = [*right[:-1], *scratch.staging.wait(step)]
        stages.multiply(schedule, main, cross, left, right, row)

    def accumulate_one_pass(main: Ref) -> jax.Array:
        """Keeps a step in flight, so that one consumer alone can keep the tensor cores busy."""

        @pl.loop(0, steps)
        def _(k: jax.Array) -> None:
            begin(start + k, None, main)
            plgpu.wgmma_wait(schedule.config.block_k // schedule.depth)
            pl.when(k > 0)(lambda: scratch.ring.release(start + k - 1))
            for index, chore in enumerate(chores[:steps]):
                pl.when(k == index)(chore)

        _do(chores[steps:])
        band = main[...]
        scratch.ring.release(start + steps - 1)
        return band

    def accumulate(first: Index, last: Index, cross: Ref, main: Ref) -> jax.Array:
        @pl.loop(first, last)
        def _(step: jax.Array) -> None:
            begin(step, cross, main)
            plgpu.wgmma_wait(0)
            scratch.ring.release(step)
            if scratch.staging:
                scratch.staging.release(step)

        return main[...]

    def sum_in_chunks(cross: Ref) -> jax.Array:
        assert not chores, "Its three sums leave no registers for the tile before."
        length = _FLUSH_K // schedule.config.block_k

        def add_chunk(chunk: jax.Array, total: jax.Array) -> jax.Array:
            # With `start` inside the minimum, the compiler would move the loop's addresses out of
            # its uniform registers, and large products would take 9% longer.
            bounds = start + chunk * length, start + jnp.minimum((chunk + 1) * length, steps)
            return total + pl.run_scoped(functools.partial(accumulate, *bounds, cross), accumulator)

        zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), stages.WGMMA)
        total = lax.fori_loop(0, cdiv(steps, length), add_chunk, zeros)
        return bits.add_cross_terms(total, cross[...])

    summing = accumulate_one_pass if schedule.problem.passes == 1 else sum_in_chunks
    return pl.run_scoped(summing, accumulator)
