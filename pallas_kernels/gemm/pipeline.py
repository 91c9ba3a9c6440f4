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
from pallas_kernels.gemm.schedule import OUTBOX_SLOTS, STAGING_SLOTS, Schedule
from pallas_kernels.mailbox import Mailbox
from pallas_kernels.ring import Index, Ref, Ring, block_spec, buffer
from pallas_kernels.tiers import cdiv

# Tensor cores truncate as they accumulate, so the error of an accumulator grows with K. After this
# much of K the leading product is added, with proper rounding, to a total in ordinary registers.
_FLUSH_K = 1024
_SNAKE_WIDTH = 8  # Tiles that run together form a patch this wide, and share their blocks in L2.


class Tile(NamedTuple):
    """A tile of the product, and the number of its first step in its program's ring."""

    start: jax.Array
    split: jax.Array
    matrix: jax.Array
    i: jax.Array
    j: jax.Array


class Scratch(NamedTuple):
    ring: Ring
    staging: Ring | None
    outbox: Ref
    mailbox: Mailbox | None

    @classmethod
    def types(cls, schedule: Schedule) -> Self:
        loaded, staged = schedule.left_blocks + schedule.right_blocks, schedule.staging_blocks
        readers = schedule.consumers
        return cls(
            Ring.types(loaded, schedule.config.stages, readers, by_tma=True, peers=schedule.peers),
            Ring.types(staged, STAGING_SLOTS, readers, by_tma=False) if staged else None,
            buffer(schedule.outbox_block, readers, OUTBOX_SLOTS),
            Mailbox.types(schedule.mailbox_block) if schedule.peers > 1 else None,
        )


class Bands(NamedTuple):
    """One consumer's rows of a tile in each part. An epilogue must ask for the parts in order."""

    schedule: Schedule
    scratch: Scratch
    outs: Sequence[Ref]
    consumer: jax.Array
    tiles: Sequence[Tile]

    @property
    def row(self) -> jax.Array:
        return self.consumer * self.schedule.register_block[0]

    def product(self, part: int) -> jax.Array:
        return _multiply(self.schedule, self.scratch, self.tiles[part].start, self.row)

    def addend(self, part: int) -> jax.Array:
        schedule, ring, pieces = self.schedule, self.scratch.ring, []
        rows = pl.ds(self.row, schedule.register_block[0])
        for k in range(schedule.addend_steps):
            step = self.tiles[part].start + schedule.steps + k
            pieces += [plgpu.load(b.at[0, rows], layout=stages.WGMMA) for b in ring.wait(step)]
            plgpu.commit_smem()  # Orders the loads before TMA refills the slot.
            ring.release(step)
        return jnp.concatenate(pieces, axis=1)

    def sum_rows(self, band: jax.Array) -> jax.Array:
        """Returns the sum of each row, over this band and that of a peer."""
        sums, mailbox = jnp.sum(band, axis=1), self.scratch.mailbox
        return sums + mailbox.exchange(self.consumer, sums) if mailbox else sums

    def store(self, band: jax.Array, part: int = 0, output: int = 0) -> None:
        schedule, tile = self.schedule, self.tiles[part]
        matrix = self.outs[output].at[tile.split * schedule.problem.batch + tile.matrix]
        corner = tile.i * schedule.left.block + self.row, tile.j * schedule.right.block
        stages.store(schedule, band, self.scratch.outbox.at[self.consumer], matrix, *corner)


class Epilogue(NamedTuple):
    """What becomes of a product: `finish` stores it in outputs that have these `widths`."""

    name: str
    finish: Callable[[Bands], None]
    widths: tuple[int, ...]


def kernel(
    schedule: Schedule,
    epilogue: Epilogue,
    specs: Sequence[plgpu.BlockSpec],
    inputs: tuple[Sequence[Ref], Sequence[Ref]],
    outs: Sequence[Ref],
    scratch: Scratch,
) -> None:
    def consume(consumer: jax.Array) -> None:
        bands = functools.partial(Bands, schedule, scratch, outs, consumer)
        _for_each_tile(schedule, lambda tiles: epilogue.finish(bands(tiles)))
        plgpu.wait_smem_to_gmem(0)

    others = [functools.partial(_load, schedule, scratch, specs, *inputs)]
    others += [functools.partial(_convert, schedule, scratch)] * schedule.right.converts
    registers = schedule.registers if schedule.trades_registers else None
    program.take_role(schedule.consumers, consume, others, registers)


def _for_each_tile(schedule: Schedule, body: Callable[[Sequence[Tile]], None]) -> None:
    """Calls `body` with each tile of this program in the first part, and its like in the others."""

    def locate(turn: jax.Array, task: jax.Array) -> None:
        stack, place = program.divide(task, math.prod(schedule.grid))
        split, matrix = program.divide(stack, schedule.problem.batch)
        i, j = plgpu.planar_snake(place, schedule.grid, 1, _SNAKE_WIDTH)
        if schedule.peers > 1:
            j = j * schedule.peers + lax.axis_index(program.PEERS)
        start, steps = _count_steps(schedule, turn), schedule.steps + schedule.addend_steps
        parts, columns = range(schedule.parts), schedule.grid[1] * schedule.peers
        body([Tile(start + p * steps, split, matrix, i, j + p * columns) for p in parts])

    program.for_each_turn(schedule.tiles, locate, schedule.backwards)


def _count_steps(schedule: Schedule, turns: jax.Array) -> jax.Array:
    return turns * (schedule.parts * (schedule.steps + schedule.addend_steps))


def _load(
    schedule: Schedule,
    scratch: Scratch,
    specs: Sequence[plgpu.BlockSpec],
    planes: Sequence[Ref],
    addends: Sequence[Ref],
) -> None:
    steps, ring = schedule.steps, scratch.ring

    def load_operands(tile: Tile) -> None:
        @pl.loop(0, steps)
        def _(k: jax.Array) -> None:
            ring.fetch(tile.start + k, planes, specs, tile, tile.split * steps + k)

    def load_addend(tile: Tile, addend: Ref) -> None:
        piece, count = schedule.left_blocks[0], schedule.addend_steps
        tops = ring._replace(buffers=[b.at[:, :, : piece.shape[0]] for b in ring.buffers])
        pair = [block_spec(piece, lambda j, n=n: (tile.matrix, tile.i, 2 * j + n)) for n in (0, 1)]
        for k in range(count):
            tops.fetch(tile.start + steps + k, [addend] * 2, pair, tile.j * count + k)

    def load_tiles(tiles: Sequence[Tile]) -> None:
        for tile in tiles:
            load_operands(tile)
            for addend in addends:
                load_addend(tile, addend)

    _for_each_tile(schedule, load_tiles)
    ring.drain(_count_steps(schedule, program.count_turns(schedule.tiles)))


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


def _multiply(schedule: Schedule, scratch: Scratch, start: jax.Array, row: jax.Array) -> jax.Array:
    """Returns the band from `row` on of the tile whose first step is `start`."""
    shape, end = schedule.register_block, start + schedule.steps
    accumulator = plgpu.ACC(shape, jnp.float32)

    def begin(step: jax.Array, cross: Ref, main: Ref) -> None:
        blocks = scratch.ring.wait(step)
        left, right = blocks[: len(schedule.left_blocks)], blocks[len(schedule.left_blocks) :]
        if scratch.staging:
            right = [*right[:-1], *scratch.staging.wait(step)]
        stages.multiply(schedule, main, cross, left, right, row)

    def accumulate_one_pass(main: Ref) -> jax.Array:
        """Keeps a step in flight, so that one consumer alone can keep the tensor cores busy."""

        @pl.loop(start, end)
        def _(step: jax.Array) -> None:
            begin(step, None, main)
            plgpu.wgmma_wait(schedule.config.block_k // schedule.depth)
            pl.when(step > start)(lambda: scratch.ring.release(step - 1))

        band = main[...]
        scratch.ring.release(end - 1)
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
        length = _FLUSH_K // schedule.config.block_k

        def add_chunk(chunk: jax.Array, total: jax.Array) -> jax.Array:
            bounds = start + chunk * length, jnp.minimum(start + (chunk + 1) * length, end)
            return total + pl.run_scoped(functools.partial(accumulate, *bounds, cross), accumulator)

        zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), stages.WGMMA)
        total = lax.fori_loop(0, cdiv(schedule.steps, length), add_chunk, zeros)
        return bits.add_cross_terms(total, cross[...])

    summing = accumulate_one_pass if schedule.problem.passes == 1 else sum_in_chunks
    return pl.run_scoped(summing, accumulator)
