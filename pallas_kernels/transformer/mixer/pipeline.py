"""The pipeline that token mixing and its input's gradient share.

One producer brings each consumer its tile, and another streams all chunks of the weights past both
consumers, once for each pair of tiles. A consumer holds its tile transposed, in registers.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp

from pallas_kernels.gpu import launch, staging
from pallas_kernels.gpu.ring import Ref, block_spec
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.transformer.mixer.schedule import CONSUMERS, MixerSchedule, MixerScratch

_REGISTERS = 232, 24, 24  # For a thread of a consumer, and of each producer.


class Tile(NamedTuple):
    """One consumer's tile in a `wave`, with all that it needs to load and store it."""

    schedule: MixerSchedule
    scratch: MixerScratch
    wave: jax.Array
    consumer: jax.Array
    sequence: jax.Array
    block: jax.Array

    def wait(self) -> list[Ref]:
        """Returns this tile of each input, (length, 64). Beyond the sequence's end lie zeros."""
        return [block.at[0] for block in self.scratch.own.wait(self._step)]

    def release(self) -> None:
        plgpu.commit_smem()  # Orders the loads before TMA refills the stage.
        self.scratch.own.release(self._step)

    def add_chunks(
        self, initial: jax.Array, operands: Callable[[Ref], tuple[jax.Array, Ref]]
    ) -> jax.Array:
        """Returns `initial` plus the product of `operands(chunk)` for every chunk, in float32."""
        ring, chunks = self.scratch.streamed, self.schedule.chunks

        def accumulate(total: Ref) -> None:
            @pl.loop(0, chunks)
            def _(chunk: jax.Array) -> None:
                step = self.wave * chunks + chunk
                plgpu.wgmma(total, *operands(ring.wait(step)[0].at[0]))
                plgpu.wgmma_wait(0)
                ring.release(step)

        return pl.run_state(accumulate)(plgpu.ACC.init(initial.astype(jnp.float32)))

    def per_feature(self, array: Ref) -> Ref:
        """Returns this tile's part of an array of (batch, hidden)."""
        return array.at[self.sequence, self._features]

    def store(self, out: Ref, rows: jax.Array) -> None:
        """Stores the transpose of `rows`, (64, length), once earlier copies have read SMEM."""
        buffer = self.scratch.staging.at[self.consumer, 0]
        staging.stage([buffer.transpose((1, 0))], [rows], optimized=False)
        self.copy(out, buffer)

    def copy(self, out: Ref, block: Ref) -> None:
        """Starts to copy `block`, (length, 64), to `out`. TMA drops what is beyond its end."""
        # jax 0.12 refuses a slice that passes the end, if its start is a Python number.
        positions = pl.ds(jnp.int32(0), self.schedule.length)
        plgpu.copy_smem_to_gmem(block, out.at[self.sequence, positions, self._features])

    @property
    def _step(self) -> jax.Array:
        return self.wave * CONSUMERS + self.consumer

    @property
    def _features(self) -> pl.Slice:
        return pl.ds(self.block * WGMMA_ROWS, WGMMA_ROWS)


def count_work_items(batch: int, hidden: int) -> int:
    """A work item is a tile for each consumer."""
    return batch * hidden // (CONSUMERS * WGMMA_ROWS)


def run(
    schedule: MixerSchedule,
    sources: Sequence[Ref],
    weights: Ref,
    scratch: MixerScratch,
    consume_tile: Callable[[Tile], None],
) -> None:
    """Has `consume_tile` work on every tile of `sources`, each (batch, positions, hidden)."""
    batch, _, hidden = sources[0].shape
    items = count_work_items(batch, hidden)
    waves = launch.count_waves(items)

    def tile(wave: jax.Array, consumer: jax.Array) -> Tile:
        number = launch.tile_index(items, wave, backwards=True) * CONSUMERS + consumer
        return Tile(schedule, scratch, wave, consumer, *launch.divide(number, hidden // WGMMA_ROWS))

    def consume(consumer: jax.Array) -> None:
        pl.loop(0, waves)(lambda wave: consume_tile(tile(wave, consumer)))
        plgpu.wait_smem_to_gmem(0)

    def produce_tiles() -> None:
        spec = block_spec(schedule.tile_block, lambda t: (t.sequence, jnp.int32(0), t.block))

        @pl.loop(0, waves * CONSUMERS)
        def _(step: jax.Array) -> None:
            specs = [spec] * len(sources)
            scratch.own.fetch(step, sources, specs, tile(*launch.divide(step, CONSUMERS)))

        scratch.own.drain(waves * CONSUMERS)

    def produce_chunks() -> None:
        spec = block_spec(schedule.chunk_block, lambda chunk: (chunk, 0, 0))

        @pl.loop(0, waves * schedule.chunks)
        def _(step: jax.Array) -> None:
            scratch.streamed.fetch(step, [weights], [spec], launch.divide(step, schedule.chunks)[1])

        scratch.streamed.drain(waves * schedule.chunks)

    launch.specialise(CONSUMERS, consume, [produce_tiles, produce_chunks], _REGISTERS)
