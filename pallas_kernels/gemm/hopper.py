"""The Hopper GEMM: one warp-specialised pipeline, which a `Schedule` makes into each strategy.

A producer warpgroup keeps a ring of SMEM slots full. One or two consumers multiply from it, each
for a band of the output tile.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import bits
from pallas_kernels.gemm import stages
from pallas_kernels.gemm.pack import pack
from pallas_kernels.gemm.problem import Matrix
from pallas_kernels.gemm.schedule import OUTBOX_SLOTS, STAGING_SLOTS, Schedule, Side
from pallas_kernels.ring import Index, Ref, Ring, block_spec, buffer
from pallas_kernels.tiers import Block, cdiv, round_up

# Tensor cores truncate as they accumulate, so the error of an accumulator grows with K. After this
# much of K the leading product is added, with proper rounding, to a total in ordinary registers.
_FLUSH_K = 1024
_SNAKE_WIDTH = 8  # Tiles that run together form a patch this wide, and share their blocks in L2.


class _Tile(NamedTuple):
    split: jax.Array
    matrix: jax.Array
    i: jax.Array
    j: jax.Array


class _Scratch(NamedTuple):
    ring: Ring
    staging: Sequence[Ref]
    converted: Ref
    outbox: Ref


def gemm(a: Matrix, b: Matrix, schedule: Schedule, cores: int) -> jax.Array:
    """Returns `a @ b`. The operands have the same rank, and their batch axes broadcast."""
    problem, config = schedule.problem, schedule.config
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = (b.mT, a) if config.swap else (a, b.mT)
    planes = (
        *_prepare(left, schedule.left, schedule.left_blocks),
        *_prepare(right, schedule.right, schedule.right_blocks),
    )
    specs = (
        *_specs(schedule.left, schedule.left_blocks, left.shape[:-2], batch, lambda t: t.i),
        *_specs(schedule.right, schedule.right_blocks, right.shape[:-2], batch, lambda t: t.j),
    )
    # As few programs as finish in the same number of waves: idle cores leave their power to the rest.
    waves = cdiv(schedule.tiles, cores) if config.persistent else 1
    columns = round_up(problem.n, 16 // schedule.out_dtype.itemsize)
    out_shape = (schedule.splits * problem.batch, problem.m, columns)

    with jax.enable_x64(False):
        out = plgpu.kernel(
            functools.partial(_kernel, schedule, specs),
            out_type=jax.ShapeDtypeStruct(out_shape, schedule.out_dtype),
            scratch_types=_scratch_types(schedule)._asdict(),
            grid=(cdiv(schedule.tiles, waves),),
            grid_names=("program",),
            num_threads=schedule.consumers + 1,
            thread_name="warpgroup",
            kernel_name=f"flyte_gemm_{config.strategy}",
            compiler_params=plgpu.CompilerParams(
                lowering_semantics=plgpu.LoweringSemantics.Lane,
                unsafe_no_auto_barriers=True,  # Every hand-over below has its own barrier.
                reduction_scratch_bytes=0,
            ),
        )(*planes)

    partial_sums = out[..., : problem.n].reshape(-1, *batch, problem.m, problem.n)
    total = partial_sums[0] if schedule.splits == 1 else partial_sums.sum(axis=0)
    return total.astype(problem.out_dtype)


def _prepare(x: Matrix, side: Side, blocks: Sequence[Block]) -> tuple[jax.Array, ...]:
    """Returns the planes that the kernel loads: one batch axis, aligned for TMA, and packed."""
    x = x.stored(transposed=not side.operand.k_major)
    *_, rows, columns = x.planes[0].shape
    if side.packs:
        aligned = round_up(rows, 8), round_up(columns, 64)
    elif tiled := [block for block in blocks if block.tiled]:
        aligned = round_up(rows, 8) if rows > 8 else rows, round_up(columns, tiled[0].strip)
    else:
        aligned = rows, round_up(columns, 16 // min(block.dtype.itemsize for block in blocks))
    padding = (0, 0), (0, aligned[0] - rows), (0, aligned[1] - columns)
    x = x.map(lambda plane: jnp.pad(plane.reshape(-1, rows, columns), padding))
    return pack(x.planes) if side.packs else x.planes


def _specs(
    side: Side,
    blocks: Sequence[Block],
    own_batch: Sequence[int],
    batch: Sequence[int],
    outer: Callable[[_Tile], jax.Array],
) -> list[plgpu.BlockSpec]:
    def index_map(tile: _Tile, k: Index) -> tuple[Index, ...]:
        matrix: Index = 0
        for axis, size in enumerate(own_batch):
            if size > 1:  # Otherwise it is broadcast.
                position = lax.div(tile.matrix, jnp.int32(math.prod(batch[axis + 1 :])))
                matrix = matrix * size + lax.rem(position, jnp.int32(size))
        return matrix, *side.as_stored(outer(tile), k)

    return [block_spec(block, index_map) for block in blocks]


def _scratch_types(schedule: Schedule) -> _Scratch:
    blocks = schedule.left_blocks + schedule.right_blocks
    return _Scratch(
        Ring.types(blocks, schedule.config.stages, readers=schedule.consumers),
        [buffer(block, STAGING_SLOTS) for block in schedule.staging_blocks],
        plgpu.Barrier(num_barriers=STAGING_SLOTS),
        buffer(schedule.outbox_block, schedule.consumers, OUTBOX_SLOTS),
    )


def _kernel(schedule: Schedule, specs: Sequence[plgpu.BlockSpec], *refs: Ref, **refs_: Ref) -> None:
    (*planes, out), scratch = refs, _Scratch(**refs_)
    warpgroup = lax.axis_index("warpgroup")
    # Three warpgroups start with 168 registers a thread. Large sums need the producer's share.
    trades_registers = schedule.consumers == 2 and schedule.accumulator_registers > 96
    producer_registers = 40 if schedule.right.converts else 24

    def producer() -> None:
        if trades_registers:
            plgpu.set_max_registers(producer_registers, action="decrease")
        _produce(schedule, planes, specs, scratch)

    def consumer() -> None:
        if trades_registers:
            plgpu.set_max_registers((3 * 168 - producer_registers) // 2, action="increase")
        _consume(schedule, warpgroup, scratch, out)

    lax.cond(warpgroup == schedule.consumers, producer, consumer)


def _for_each_tile(schedule: Schedule, body: Callable[[_Tile, jax.Array], None]) -> jax.Array:
    """Calls `body` with each tile of this program and its first step. Returns the steps taken."""
    program, programs = lax.axis_index("program"), lax.axis_size("program")
    count = lax.div(schedule.tiles - program + (programs - 1), jnp.int32(programs))

    @pl.loop(0, count)
    def _(wave: jax.Array) -> None:
        stack, place = _divmod(wave * programs + program, math.prod(schedule.grid))
        i, j = plgpu.planar_snake(place, schedule.grid, 1, _SNAKE_WIDTH)
        body(_Tile(*_divmod(stack, schedule.problem.batch), i, j), wave * schedule.steps)

    return count * schedule.steps


def _produce(
    schedule: Schedule, planes: Sequence[Ref], specs: Sequence[plgpu.BlockSpec], scratch: _Scratch
) -> None:
    # Converting trails loading by this much, so that the wait for a free slot in the ring also
    # shows that the consumers have finished with the staging slot.
    lag = schedule.config.stages - STAGING_SLOTS

    def convert(step: jax.Array) -> None:
        slot = lax.rem(step, jnp.int32(STAGING_SLOTS))
        right = scratch.ring.wait(step)[len(schedule.left_blocks) :]
        stages.convert_through_smem(schedule, right, [staged.at[slot] for staged in scratch.staging])
        plgpu.barrier_arrive(scratch.converted.at[slot])

    def load_tile(tile: _Tile, first_step: jax.Array) -> None:
        @pl.loop(0, schedule.steps)
        def _(k: jax.Array) -> None:
            step = first_step + k
            scratch.ring.claim(step)
            scratch.ring.fill(step, planes, specs, tile, tile.split * schedule.steps + k)
            if schedule.right.converts:
                pl.when(step >= lag)(lambda: convert(step - lag))

    steps = _for_each_tile(schedule, load_tile)

    @pl.loop(steps, steps + schedule.config.stages)
    def _drain(step: jax.Array) -> None:
        scratch.ring.claim(step)
        if schedule.right.converts:
            pl.when((step >= lag) & (step - lag < steps))(lambda: convert(step - lag))


def _consume(schedule: Schedule, warpgroup: jax.Array, scratch: _Scratch, out: Ref) -> None:
    shape = schedule.register_block
    row = warpgroup * shape[0]
    accumulator = plgpu.ACC(shape, jnp.float32)

    def accumulate(start: Index, stop: Index, cross: Ref, main: Ref) -> jax.Array:
        @pl.loop(start, stop)
        def _(step: jax.Array) -> None:
            blocks = scratch.ring.wait(step)
            left, right = blocks[: len(schedule.left_blocks)], blocks[len(schedule.left_blocks) :]
            if schedule.right.converts:
                slot = lax.rem(step, jnp.int32(STAGING_SLOTS))
                plgpu.barrier_wait(scratch.converted.at[slot])
                right = [*right[:-1], *(staged.at[slot] for staged in scratch.staging)]
            stages.multiply(schedule, main, cross, left, right, row)
            scratch.ring.release(step)

        return main[...]

    def sum_in_chunks(start: jax.Array, cross: Ref) -> jax.Array:
        length = _FLUSH_K // schedule.config.block_k

        def add_chunk(chunk: jax.Array, total: jax.Array) -> jax.Array:
            bounds = start + chunk * length, start + jnp.minimum((chunk + 1) * length, schedule.steps)
            return total + pl.run_scoped(functools.partial(accumulate, *bounds, cross), accumulator)

        zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), stages.WGMMA)
        total = lax.fori_loop(0, cdiv(schedule.steps, length), add_chunk, zeros)
        return bits.add_cross_terms(total, cross[...])

    def compute_tile(tile: _Tile, start: jax.Array) -> None:
        if schedule.problem.passes == 1:
            summing = functools.partial(accumulate, start, start + schedule.steps, None)
        else:
            summing = functools.partial(sum_in_chunks, start)
        band = pl.run_scoped(summing, accumulator)
        matrix = out.at[tile.split * schedule.problem.batch + tile.matrix]
        corner = tile.i * schedule.left.block + row, tile.j * schedule.right.block
        stages.store(schedule, band, scratch.outbox.at[warpgroup], matrix, *corner)

    _for_each_tile(schedule, compute_tile)
    plgpu.wait_smem_to_gmem(0)


def _divmod(index: jax.Array, size: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))
