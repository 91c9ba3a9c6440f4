"""Token mixing and its gradients. SwiGLU's operands and its result never leave the registers.

With a row of x for each feature, and the weights G, U and D as (positions, intermediate):

    gated = silu(x G) ⊙ x U     z = x + gated Dᵀ     y = scale · z
    dz = scale · (dy − y · mean(dy ⊙ y))             dgated = dz D
    dx = dz + dgate Gᵀ + dup Uᵀ
    dGᵀ = dgateᵀ x              dUᵀ = dupᵀ x         dDᵀ = gatedᵀ dz

dx is a sum over chunks, and the weights' gradients are sums over tiles, so each has its kernel.
Both compute gate and up again, which takes less time than a trip through HBM.
"""

from collections.abc import Sequence

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu import launch
from pallas_kernels.gpu.ring import Ref, block_spec, store_unoptimized
from pallas_kernels.hopper.layouts import WGMMA
from pallas_kernels.transformer.linear.epilogues import narrow
from pallas_kernels.transformer.mixer import pipeline
from pallas_kernels.transformer.mixer.pipeline import Tile
from pallas_kernels.transformer.mixer.schedule import CONSUMERS, MixerSchedule, MixerScratch


def forward(
    eps: float,
    schedule: MixerSchedule,
    inputs: Sequence[Ref],
    outs: Sequence[Ref],
    scratch: MixerScratch,
) -> None:
    """From the stream and the chunks of the weights, makes the result and each feature's scale."""
    (h, weights), (out, scales), width = inputs, outs, schedule.chunk

    def mix(tile: Tile) -> None:
        x = _load_transposed(*tile.wait())
        tile.release()

        def down_product(chunk: Ref) -> tuple[jax.Array, Ref]:
            (wide,) = _dots((_pad(x, schedule.depth), chunk.at[:, : 2 * width]))
            half, up = 0.5 * wide[:, :width], wide[:, width:]
            silu = half * jnp.tanh(half) + half
            return narrow(silu * up), _transposed(chunk.at[: schedule.length, 2 * width :])

        z = tile.add_chunks(x, down_product)
        scale = lax.rsqrt((z * z).sum(axis=1) * (1 / schedule.positions) + eps)
        tile.store(out, z * _spread(scale, z))
        store_unoptimized(tile.per_feature(scales), scale)

    pipeline.run(schedule, [h], weights, scratch, mix)


def backward(
    schedule: MixerSchedule, inputs: Sequence[Ref], outs: Sequence[Ref], scratch: MixerScratch
) -> None:
    """From the stream, the result, its two cotangents, the scales and the chunks, makes dx.

    It also stores x and dz with their positions padded, for TMA to cut into `wgmma`'s tiles.
    """
    *sources, scales, weights = inputs
    (by_h, padded_h, padded_by_z), width = outs, schedule.chunk

    def pull_back(tile: Tile) -> None:
        scale = plgpu.load(tile.per_feature(scales), layout=WGMMA.reduce(1), optimized=False)
        h, *normed = tile.wait()
        tile.copy(padded_h, h)
        by_z = _norm_gradient(schedule.positions, scale, *map(_load_transposed, normed))
        tile.store(padded_by_z, by_z)
        x = _load_transposed(h)
        tile.release()

        def gate_up_gradient(chunk: Ref) -> tuple[jax.Array, Ref]:
            gate_up, down = chunk.at[:, : 2 * width], chunk.at[:, 2 * width :]
            wide, by_gated = _dots(
                (_pad(x, schedule.depth), gate_up), (_pad(by_z, schedule.depth), down)
            )
            slopes = _slopes(wide[:, :width], wide[:, width:])
            by_wide = jnp.concatenate([narrow(by_gated * slope) for slope in slopes], axis=1)
            return by_wide, _transposed(gate_up.at[: schedule.length])

        tile.store(by_h, tile.add_chunks(by_z, gate_up_gradient))

    pipeline.run(schedule, sources, weights, scratch, pull_back)


def weight_gradient(
    schedule: MixerSchedule, inputs: Sequence[Ref], outs: Sequence[Ref], scratch: MixerScratch
) -> None:
    """From the padded x and dz, and the chunks, makes (splits, 3, intermediate, length).

    A consumer keeps one chunk, and sums dGᵀ, dUᵀ and dDᵀ over one split of the features.
    Everything is transposed here. The sums leave no registers for a producer, so the first
    consumer fetches for both.
    """
    *sources, weights = inputs
    (out,), (own, streamed, _), width = outs, scratch, schedule.chunk
    (batch, _, hidden), splits = sources[0].shape, out.shape[0]
    split, pair = launch.divide(lax.axis_index("program"), schedule.chunks // CONSUMERS)
    consumer, spans = lax.axis_index("warpgroup"), hidden // schedule.span
    steps = launch.divide(batch * spans - split + (splits - 1), splits)[0]
    number, ahead = pair * CONSUMERS + consumer, schedule.streamed_stages // 2

    def prefetch(step: jax.Array) -> None:
        sequence, span = launch.divide(step * splits + split, spans)
        index = sequence, jnp.int32(0), span
        specs = [block_spec(block, lambda: index) for block in schedule.streamed_blocks]
        pl.when((consumer == 0) & (step < steps))(lambda: streamed.fetch(step, sources, specs))

    def accumulate(by_gate: Ref, by_up: Ref, by_down: Ref) -> list[jax.Array]:
        @pl.loop(0, steps)
        def _(step: jax.Array) -> None:
            # Were the stage plainly constant, its descriptors would be hoisted, and then spilt.
            chunk = own.buffers[0].at[jnp.minimum(consumer, step + 1), 0]
            g, u, d = (_transposed(chunk.at[:, pl.ds(i * width, width)]) for i in range(3))
            x, by_z = (block.at[0] for block in streamed.wait(step))
            gate, up = _dots((g, x), (u, x))
            gate_slope, silu = _slopes(gate, up)
            gated, *slopes = map(narrow, (silu * up, gate_slope, silu))
            plgpu.wgmma(by_down, gated, _transposed(by_z.at[: schedule.length]))
            plgpu.wgmma_wait(0)
            prefetch(
                step + ahead
            )  # Its branch keeps the next product's registers from overlapping.
            by_gated = _dots((d, by_z))[0].astype(jnp.bfloat16)
            for total, slope in zip((by_gate, by_up), slopes, strict=True):
                plgpu.wgmma(total, by_gated * slope, _transposed(x.at[: schedule.length]))
            plgpu.wgmma_wait(0)
            streamed.release(step)

        return [by_gate[...], by_up[...], by_down[...]]

    own.fetch(consumer, [weights], [block_spec(schedule.chunk_block, lambda: (number, 0, 0))])
    pl.loop(0, ahead)(prefetch)
    own.wait(consumer)
    totals = pl.run_scoped(accumulate, *[plgpu.ACC((width, schedule.length), jnp.float32)] * 3)
    for i, total in enumerate(totals):
        store_unoptimized(out.at[split, i, pl.ds(number * width, width)], total)
    pl.when(consumer == 0)(lambda: streamed.drain(steps))


def _norm_gradient(
    positions: int, scale: jax.Array, y: jax.Array, by_branch: jax.Array, by_skip: jax.Array
) -> jax.Array:
    y, g = y.astype(jnp.float32), (by_branch + by_skip).astype(jnp.float32)
    along = (g * y).sum(axis=1) * (1 / positions)
    return narrow((g - y * _spread(along, y)) * _spread(scale, y))


def _slopes(gate: jax.Array, up: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the derivatives of silu(gate) · up, by the gate and by up."""
    sigmoid = 0.5 * jnp.tanh(0.5 * gate) + 0.5
    silu = gate * sigmoid
    return up * (sigmoid + silu * (1 - sigmoid)), silu


def _dots(*pairs: tuple[jax.Array | Ref, Ref]) -> list[jax.Array]:
    """Returns the product of each pair in float32. All start before any is waited for."""

    def multiply(*sums: Ref) -> list[jax.Array]:
        for total, (a, b) in zip(sums, pairs, strict=True):
            plgpu.wgmma(total, a, b)
        return [total[...] for total in sums]

    types = [plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32) for a, b in pairs]
    return pl.run_scoped(multiply, *types)


def _load_transposed(block: Ref) -> jax.Array:
    return plgpu.load(_transposed(block), layout=WGMMA)


def _transposed(block: Ref) -> Ref:
    return block.transpose((1, 0))


def _pad(x: jax.Array, columns: int) -> jax.Array:
    if columns == x.shape[1]:
        return x
    zeros = plgpu.layout_cast(jnp.zeros((len(x), columns - x.shape[1]), x.dtype), WGMMA)
    return jnp.concatenate([x, zeros], axis=1)


def _spread(vector: jax.Array, like: jax.Array) -> jax.Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, like.shape, [0]), WGMMA)
