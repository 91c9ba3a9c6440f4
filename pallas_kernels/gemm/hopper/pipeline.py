"""The Hopper GEMM: one warp-specialised pipeline, which a `Schedule` makes into each strategy.

Each warpgroup has one role. The producer keeps a ring of stages in SMEM full. One or two consumers
multiply from it, each for its own rows of the tile, and an epilogue says what they store. If the
right operand is converted in the kernel, a converter stands between them, and passes its terms on
through a second, shorter ring. The producer copies with TMA, and with `cp.async` where the left
operand's rows are not aligned.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gemm.hopper import stages
from pallas_kernels.gemm.hopper.accumulation import Store
from pallas_kernels.gemm.hopper.epilogue import Epilogue, Subtile, WarpgroupTile, WorkTile
from pallas_kernels.gemm.hopper.mainloop import Steps
from pallas_kernels.gemm.hopper.region import Region
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.hopper.storage import Scratch
from pallas_kernels.gpu import launch, unaligned
from pallas_kernels.gpu.ring import CLUSTER, Index, Ref, block_spec
from pallas_kernels.hopper.exchange import ClusterExchange


class Inputs(NamedTuple):
    """A kernel's inputs in HBM.

    Attributes:
      planes: Those of the left and then of the right operand.
      roots: The roots of the left and the right operand's scales, if the scheme scales.
      side_inputs: What the epilogue reads.
      by_row: The epilogue's numbers for each row.
      window: The numbers of a `panels.Window`, if only a part of the product is made.
    """

    planes: Sequence[Ref]
    roots: Sequence[Ref]
    side_inputs: Sequence[Ref]
    by_row: Sequence[Ref]
    window: Ref | None


def kernel(
    schedule: Schedule,
    epilogue: Epilogue,
    specs: Sequence[plgpu.BlockSpec],
    inputs: Inputs,
    outs: Sequence[Ref],
    scratch: Scratch,
) -> None:
    """The body of one program. `specs` says where the blocks of each of `inputs.planes` lie."""
    shared = schedule, Region.of(schedule.tiling, inputs.window), scratch
    consume = functools.partial(_consume, *shared, epilogue, specs, inputs, outs)
    producers = [functools.partial(_produce, *shared, specs, inputs)]
    producers += [functools.partial(_convert, *shared)] * schedule.right.converts
    launch.specialise(schedule.tiling.consumers, consume, producers, schedule.launch.registers)


def _schedule_tile(schedule: Schedule, region: Region, wave: Index) -> WorkTile:
    """Returns the tile that this program makes in a wave."""
    stack, i, j = region.locate(launch.tile_index(region.tiles, wave, schedule.needs.backwards))
    split, matrix = launch.divide(stack, schedule.problem.batch)
    if schedule.tiling.cluster_size > 1:
        down, across = launch.divide(lax.axis_index(CLUSTER), schedule.cluster[1])
        i, j = i * schedule.cluster[0] + down, j * schedule.cluster[1] + across
    return WorkTile(_count_steps(schedule, wave), split, matrix, i, j)


def _count_steps(schedule: Schedule, waves: Index) -> jax.Array:
    return jnp.int32(
        waves * (schedule.tiling.steps + schedule.needs.side_inputs * schedule.tiling.side_steps)
    )


def _left_windows(
    schedule: Schedule, specs: Sequence[plgpu.BlockSpec], inputs: Inputs, tile: WorkTile, k: Index
) -> list[unaligned.Window]:
    """Returns a step's block of each plane of the left operand, if that is unaligned."""
    if not schedule.left.unaligned:
        return []
    assert specs[0].index_map is not None
    matrix, i, j = specs[0].index_map(tile, k, None)
    shape = schedule.left.loaded.as_stored(schedule.left.block, schedule.config.block_k)
    planes = inputs.planes[: len(schedule.storage.left_blocks)]
    return [unaligned.Window(p, (matrix, i * shape[0], j * shape[1]), shape) for p in planes]


def _produce(
    schedule: Schedule,
    region: Region,
    scratch: Scratch,
    specs: Sequence[plgpu.BlockSpec],
    inputs: Inputs,
) -> None:
    steps, ring, waves = schedule.tiling.steps, scratch.ring, launch.count_waves(region.tiles)
    first = len(schedule.storage.left_blocks) * schedule.left.unaligned  # Of TMA's planes.
    by_tma = ring._replace(buffers=ring.buffers[first:]).split_last_block(schedule.needs.parts)

    def commit_oldest(step: jax.Array) -> None:
        """Pallas cannot have `cp.async` signal a barrier, so each step waits for the oldest."""
        unaligned.wait(pending=ring.stages - 2)

        @pl.when(step >= ring.stages - 1)
        def _() -> None:
            for _ in schedule.storage.left_blocks:
                ring.arrive(step - (ring.stages - 1))

    def load_operands(tile: WorkTile) -> None:
        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            number, k_blocks = tile.start + step, schedule.tiling.k_blocks
            k, term = schedule.scheme.accumulation.order(step, k_blocks, schedule.config.block_k)
            k = tile.split * k_blocks + k
            if schedule.left.unaligned:
                commit_oldest(number)
            by_tma.fetch(number, inputs.planes[first:], specs[first:], tile, k, term)
            for i, window in enumerate(_left_windows(schedule, specs, inputs, tile, k)):
                window.fetch(ring.blocks(number)[i])

    def load_side_input(tile: WorkTile, array: Ref) -> None:
        """Loads a tile of `array` through the ring, two left-sized blocks to a stage."""
        block, count = schedule.storage.left_blocks[0], schedule.tiling.side_steps
        tops = ring._replace(buffers=[b.at[:, :, : block.shape[0]] for b in ring.buffers])
        pair = [block_spec(block, lambda j, n=n: (tile.matrix, tile.i, 2 * j + n)) for n in (0, 1)]
        for step in range(schedule.needs.side_inputs * count):
            j = tile.j + step // count * (schedule.right.size // schedule.right.block)
            tops.fetch(tile.start + steps + step, [array] * 2, pair, j * count + step % count)

    @pl.loop(0, waves)
    def _(wave: jax.Array) -> None:
        tile = _schedule_tile(schedule, region, wave)
        load_operands(tile)
        for array in inputs.side_inputs:
            load_side_input(tile, array)

    end = _count_steps(schedule, waves)
    if schedule.left.unaligned:
        pl.loop(end, end + ring.stages - 1)(commit_oldest)
    ring.drain(end)


def _convert(schedule: Schedule, region: Region, scratch: Scratch) -> None:
    ring, converted = scratch.ring, scratch.converted
    steps = _count_steps(schedule, launch.count_waves(region.tiles))
    assert converted is not None

    @pl.loop(0, steps)
    def _(step: jax.Array) -> None:
        planes = ring.wait(step)[len(schedule.storage.left_blocks) :]
        stages.convert_through_smem(schedule, planes, converted.acquire(step))
        converted.commit(step)

    converted.drain(steps)


def _consume(
    schedule: Schedule,
    region: Region,
    scratch: Scratch,
    epilogue: Epilogue,
    specs: Sequence[plgpu.BlockSpec],
    inputs: Inputs,
    outs: Sequence[Ref],
    consumer: jax.Array,
) -> None:
    def own_tile(wave: Index) -> WarpgroupTile:
        exchange = scratch.exchange and ClusterExchange(*scratch.exchange)
        buffers = scratch.ring, scratch.staging, exchange
        tile = _schedule_tile(schedule, region, wave)
        return WarpgroupTile(schedule, *buffers, outs, consumer, tile)

    def multiply(wave: Index, deferred: Sequence[Store] = ()) -> list[Subtile]:
        own, buffers = own_tile(wave), list(scratch.ring.buffers)
        for i, window in enumerate(_left_windows(schedule, specs, inputs, own.tile, 0)):
            buffers[i] = window.view(buffers[i])  # Every step of a tile starts alike in a chunk.
        ring = scratch.ring._replace(buffers=buffers)
        mainloop = Steps(schedule, ring, scratch.converted, own.tile.start, own.row)
        numbers = list(map(own.load_by_row, inputs.by_row))  # The product hides their latency.
        sums = schedule.scheme.accumulation.run(mainloop, deferred)
        sums = own.undo_scaling(sums, *inputs.roots) if inputs.roots else sums
        return epilogue.finish(own, sums, *numbers)

    def stores(wave: Index, subtiles: Sequence[Subtile]) -> list[Store]:
        store = functools.partial(own_tile(wave).store, shift=region.shift, adds=epilogue.adds)
        return [functools.partial(store, *each) for each in enumerate(subtiles)]

    def store_now(wave: Index, subtiles: Sequence[Subtile]) -> None:
        for store in stores(wave, subtiles):
            store()

    waves = launch.count_waves(region.tiles)
    if schedule.needs.overlaps:
        # Each tile's subtiles wait in registers, and are stored during the next tile's product.
        last = lax.fori_loop(1, waves, lambda w, old: multiply(w, stores(w - 1, old)), multiply(0))
        store_now(waves - 1, last)
    else:
        pl.loop(0, waves)(lambda wave: store_now(wave, multiply(wave)))
    plgpu.wait_smem_to_gmem(0)
