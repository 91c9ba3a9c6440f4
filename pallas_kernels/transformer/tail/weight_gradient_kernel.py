"""The gradients of several narrow weights, in one launch.

Each is `wide.T @ narrow`, a small result of a long sum over rows. Alone, it would fill the cores
only by splitting that sum many times, and would write as many partial sums. Together they need few
splits. A cluster makes 256 rows of one result, over one split.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels import smem
from pallas_kernels.gpu import launch, staging
from pallas_kernels.gpu.ring import CLUSTER, Ref, Ring, block_spec
from pallas_kernels.tiers import cdiv
from pallas_kernels.transformer.tail.pipeline import square_spec
from pallas_kernels.transformer.tail.schedule import CONSUMERS, PEERS, SIDE, squares

_STAGES = 4
_TILE_ROWS = PEERS * CONSUMERS * SIDE


class _Work(NamedTuple):
    """The first work tile of each product and then their number, and the steps of a split."""

    starts: Sequence[int]
    steps: int

    def split_and_tile(self) -> tuple[jax.Array, jax.Array]:
        return launch.divide(lax.axis_index("program"), self.starts[-1])


def run(products: Sequence[tuple[jax.Array, jax.Array]], cores: int) -> list[jax.Array]:
    """Returns `wide.T @ narrow` for each pair. All are bfloat16, and the rows a multiple of 8.

    `narrow` is (1, rows, 128 or 256). `wide` is (1, rows, columns), or (columns / 64, rows, 64).
    """
    _, rows, width = products[0][1].shape
    sizes = [len(wide) * wide.shape[-1] for wide, _ in products]
    starts = [0, *itertools.accumulate(cdiv(size, _TILE_ROWS) for size in sizes)]
    steps = cdiv(cdiv(rows, SIDE), max(cores // PEERS // starts[-1], 1))
    splits, blocks = cdiv(rows, steps * SIDE), [squares(1, width // SIDE), squares(CONSUMERS, 1)]
    ring = smem.Stages.of(blocks, _STAGES, CONSUMERS, cluster_size=PEERS, parts=CONSUMERS)
    (partial_sums,) = launch.run(
        "flyte_weight_gradients",
        functools.partial(_kernel, _Work(starts, steps)),
        inputs=products,
        outputs=[jax.ShapeDtypeStruct((splits, starts[-1] * _TILE_ROWS, width), jnp.bfloat16)],
        scratch=(ring, smem.Buffer(squares(1, 2), (CONSUMERS,))),
        programs=splits * starts[-1],
        warpgroups=CONSUMERS + 1,
        cluster_size=PEERS,
    )
    return [
        partial_sums[:, start * _TILE_ROWS : start * _TILE_ROWS + size].sum(axis=0)
        for start, size in zip(starts[:-1], sizes, strict=True)
    ]


def _kernel(
    work: _Work, products: Sequence[tuple[Ref, Ref]], outs: Sequence[Ref], scratch: tuple[Ring, Ref]
) -> None:
    consume = functools.partial(_consume, work, *scratch, outs[0])
    produce = functools.partial(_produce, work, scratch[0], products)
    launch.specialise(CONSUMERS, consume, [produce], registers=(240, 24))


def _produce(work: _Work, ring: Ring, products: Sequence[tuple[Ref, Ref]]) -> None:
    split, tile = work.split_and_tile()

    def load(start: int, wide: Ref, narrow: Ref) -> None:
        first = ((tile - start) * PEERS + lax.axis_index(CLUSTER)) * CONSUMERS
        last = wide.shape[0] * wide.shape[-1] // SIDE - 1  # What a tile has beyond it is dropped.
        columns = [jnp.minimum(first + consumer, last) for consumer in range(CONSUMERS)]
        shared = block_spec(squares(1, narrow.shape[-1] // SIDE), lambda k: (0, k, 0), shared=True)

        @pl.loop(0, work.steps)
        def _(step: jax.Array) -> None:
            k = split * work.steps + step
            specs = [shared, *(square_spec(wide, k, column) for column in columns)]
            ring.split_last_block(CONSUMERS).fetch(step, [narrow] + [wide] * CONSUMERS, specs, k)

    for (start, end), product in zip(itertools.pairwise(work.starts), products, strict=True):
        pl.when((start <= tile) & (tile < end))(functools.partial(load, start, *product))
    ring.drain(jnp.int32(work.steps))


def _consume(work: _Work, ring: Ring, buffers: Ref, out: Ref, consumer: jax.Array) -> None:
    def multiply(sums: Ref) -> jax.Array:
        @pl.loop(0, work.steps)
        def _(step: jax.Array) -> None:
            narrow, wide = ring.wait(step)
            own = wide.at[0, pl.ds(consumer * SIDE, SIDE)]
            plgpu.wgmma(sums, own.transpose((1, 0)), narrow.at[0])
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: ring.release(step - 1))

        result = sums[...]
        ring.release(work.steps - 1)
        return result

    sums = pl.run_scoped(multiply, plgpu.ACC((SIDE, out.shape[-1]), jnp.float32))
    split, tile = work.split_and_tile()
    row = ((tile * PEERS + lax.axis_index(CLUSTER)) * CONSUMERS + consumer) * SIDE
    buffer, width = buffers.at[consumer, 0], buffers.shape[-1]
    for column in range(0, out.shape[-1], width):
        part = out.at[split, pl.ds(row, SIDE), pl.ds(column, width)]
        staging.store(sums[:, column : column + width], buffer, part)
    plgpu.wait_smem_to_gmem(0)
