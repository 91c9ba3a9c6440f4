"""The Hopper GEMM: one warp-specialised pipeline, which a `Schedule` makes into each strategy.

Each warpgroup has one role. The loader keeps a ring of SMEM slots full. One or two consumers
multiply from it, each for a band of the output tile. If the right operand is converted in the
kernel, a converter stands between them, and passes its terms on through a second, shorter ring.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import bits
from pallas_kernels.gemm import stages
from pallas_kernels.gemm.pack import pack
from pallas_kernels.gemm.problem import Matrix, broadcast_index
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
    staging: Ring | None
    outbox: Ref


def gemm(a: Matrix, b: Matrix, schedule: Schedule, cores: int) -> jax.Array:
    """Returns `a @ b`. The operands have the same rank, and their batch axes broadcast."""
    problem, config = schedule.problem, schedule.config
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = (b.mT, a) if config.swap else (a, b.mT)
    planes = (
        *_prepare(left, schedule.left, schedule.padded_shapes[0]),
        *_prepare(right, schedule.right, schedule.padded_shapes[1]),
    )
    specs = (
        *_specs(schedule.left, schedule.left_blocks, left.shape[:-2], batch, lambda t: t.i),
        *_specs(schedule.right, schedule.right_blocks, right.shape[:-2], batch, lambda t: t.j),
    )
    # The fewest programs that need no more waves. Idle cores leave their power to the others.
    waves = cdiv(schedule.tiles, cores) if config.persistent else 1
    columns = round_up(problem.n, 16 // schedule.out_dtype.itemsize)
    out_shape = (schedule.splits * problem.batch, problem.m, columns)

    with jax.enable_x64(False):
        out = plgpu.kernel(
            functools.partial(_kernel, schedule, specs),
            out_type=jax.ShapeDtypeStruct(out_shape, schedule.out_dtype),
            scratch_types=[_scratch_types(schedule)],
            grid=(cdiv(schedule.tiles, waves),),
            grid_names=("program",),
            num_threads=schedule.warpgroups,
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


def _prepare(x: Matrix, side: Side, padded: tuple[int, int]) -> tuple[jax.Array, ...]:
    """Returns the planes that the kernel loads: one batch axis, aligned for TMA, and packed."""
    x = x.stored(transposed=not side.operand.k_major)
    *_, rows, columns = x.planes[0].shape
    padding = (0, 0), (0, padded[0] - rows), (0, padded[1] - columns)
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
        return broadcast_index(tile.matrix, batch, own_batch), *side.as_stored(outer(tile), k)

    return [block_spec(block, index_map) for block in blocks]


def _scratch_types(schedule: Schedule) -> _Scratch:
    loaded, staged = schedule.left_blocks + schedule.right_blocks, schedule.staging_blocks
    return _Scratch(
        Ring.types(loaded, schedule.config.stages, schedule.consumers, by_tma=True),
        Ring.types(staged, STAGING_SLOTS, schedule.consumers, by_tma=False) if staged else None,
        buffer(schedule.outbox_block, schedule.consumers, OUTBOX_SLOTS),
    )


def _kernel(schedule: Schedule, specs: Sequence[plgpu.BlockSpec], *refs: Any) -> None:
    *planes, out, scratch = refs
    warpgroup = lax.axis_index("warpgroup")
    loader, converter, consumer = schedule.registers

    def role(registers: int, work: Callable[..., None], *args: Any) -> Callable[[], None]:
        def play() -> None:
            if schedule.trades_registers:
                plgpu.set_max_registers(
                    registers, action="increase" if work is _consume else "decrease"
                )
            work(schedule, scratch, *args)

        return play

    roles = [role(consumer, _consume, warpgroup, out), role(loader, _load, planes, specs)]
    roles += [role(converter, _convert)] if schedule.right.converts else []
    lax.switch(jnp.maximum(warpgroup - schedule.consumers + 1, 0), roles)


def _tile_count(schedule: Schedule) -> jax.Array:
    program, programs = lax.axis_index("program"), lax.axis_size("program")
    return lax.div(schedule.tiles - program + (programs - 1), jnp.int32(programs))


def _for_each_tile(schedule: Schedule, body: Callable[[_Tile, jax.Array], None]) -> None:
    """Calls `body` with each tile of this program, and the number of the tile's first step."""

    @pl.loop(0, _tile_count(schedule))
    def _(wave: jax.Array) -> None:
        index = wave * lax.axis_size("program") + lax.axis_index("program")
        stack, place = _divmod(index, math.prod(schedule.grid))
        i, j = plgpu.planar_snake(place, schedule.grid, 1, _SNAKE_WIDTH)
        body(_Tile(*_divmod(stack, schedule.problem.batch), i, j), wave * schedule.steps)


def _load(
    schedule: Schedule, scratch: _Scratch, planes: Sequence[Ref], specs: Sequence[plgpu.BlockSpec]
) -> None:
    def load_tile(tile: _Tile, start: jax.Array) -> None:
        @pl.loop(0, schedule.steps)
        def _(k: jax.Array) -> None:
            scratch.ring.fetch(start + k, planes, specs, tile, tile.split * schedule.steps + k)

    _for_each_tile(schedule, load_tile)
    scratch.ring.drain(_tile_count(schedule) * schedule.steps)


def _convert(schedule: Schedule, scratch: _Scratch) -> None:
    ring, staging, steps = scratch.ring, scratch.staging, _tile_count(schedule) * schedule.steps
    assert staging is not None

    @pl.loop(0, steps)
    def _(step: jax.Array) -> None:
        planes = ring.wait(step)[len(schedule.left_blocks) :]
        stages.convert_through_smem(schedule, planes, staging.claim(step))
        staging.publish(step)

    staging.drain(steps)


def _consume(schedule: Schedule, scratch: _Scratch, warpgroup: jax.Array, out: Ref) -> None:
    shape = schedule.register_block
    row = warpgroup * shape[0]
    accumulator = plgpu.ACC(shape, jnp.float32)

    def accumulate(start: Index, stop: Index, cross: Ref, main: Ref) -> jax.Array:
        @pl.loop(start, stop)
        def _(step: jax.Array) -> None:
            blocks = scratch.ring.wait(step)
            left, right = blocks[: len(schedule.left_blocks)], blocks[len(schedule.left_blocks) :]
            if scratch.staging:
                right = [*right[:-1], *scratch.staging.wait(step)]
            stages.multiply(schedule, main, cross, left, right, row)
            scratch.ring.release(step)
            if scratch.staging:
                scratch.staging.release(step)

        return main[...]

    def sum_in_chunks(start: jax.Array, cross: Ref) -> jax.Array:
        length = _FLUSH_K // schedule.config.block_k

        def add_chunk(chunk: jax.Array, total: jax.Array) -> jax.Array:
            bounds = (
                start + chunk * length,
                start + jnp.minimum((chunk + 1) * length, schedule.steps),
            )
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
