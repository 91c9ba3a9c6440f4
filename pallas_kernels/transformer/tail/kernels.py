"""A block's tail and its gradient, on the pipeline. The MLP goes by chunks of 64 hidden features.

    x = rms_norm(mixed Wᵀ + skip)        gate, up = x gate_upᵀ        gated = silu(gate) ⊙ up
    branch = r · gated downᵀ             y = rms_norm(branch + x)

`linear.mlp` defines a normed MLP's r and decay, and `linear.normed` has the gradient of a norm.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu.ring import Index, Ref
from pallas_kernels.hopper.layouts import WGMMA
from pallas_kernels.transformer.linear.epilogues import gating_gradient, narrow, scale_rows
from pallas_kernels.transformer.tail import pipeline
from pallas_kernels.transformer.tail.operands import Cotangents, Operands, Saved
from pallas_kernels.transformer.tail.pipeline import Consumer, Loads, Product, Stage
from pallas_kernels.transformer.tail.schedule import SIDE, TailSchedule, TailScratch


def forward(schedule: TailSchedule, inputs: Operands, saved: Saved, scratch: TailScratch) -> None:
    """Makes `saved.y`, and whatever else of `saved` is not None."""
    rows = functools.partial(_row_stages, schedule)

    def of_chunk(chunk: Index) -> list[Stage]:
        gate_up = _gate_up_stages(schedule, inputs.gate_up, chunk)
        return gate_up + _column_stages(schedule, inputs.down, chunk)

    first = rows(inputs.mixed) + _square_stages(schedule, inputs.projection) + rows(inputs.skip)

    def work(own: Consumer) -> None:
        mixed = own.load(schedule.across)
        h = _times_transposed(own, mixed, schedule.width)
        x, scale = _norm(schedule, h + own.load(schedule.across).astype(jnp.float32))
        own.keep(x, saved.x)
        own.store_by_row(scale, saved.x_scale)

        branch, squares = _accumulate(schedule.width, 2 * SIDE, functools.partial(_mlp, own, saved))
        if schedule.normed:
            r = lax.rsqrt(squares * (1 / schedule.inner) + schedule.eps)
            branch = scale_rows(branch, r)
            own.store_by_row(r, saved.r)
        if saved.branch is not None:
            for j in range(0, schedule.across, 2):
                own.store(*((saved.branch, k, _cut(branch, SIDE)[k]) for k in (j, j + 1)))
        x = plgpu.load(own.resident, layout=WGMMA)
        y, scale = _norm(schedule, branch + x.astype(jnp.float32))
        own.keep(y, saved.y)
        own.store_by_row(scale, saved.y_scale)

    pipeline.run(schedule, Loads(first, schedule.chunks, of_chunk, []), work, scratch)


def _mlp(own: Consumer, saved: Saved, sums: Sequence[Ref]) -> jax.Array:
    """Adds the down product to `sums`, and returns each row's sum of squares of gate · up."""
    schedule = own.schedule

    def add_chunk(own: Consumer, chunk: jax.Array, squares: jax.Array) -> jax.Array:
        wide = _times_transposed(own, own.resident, 2 * SIDE)
        gate, up = wide[:, :SIDE], wide[:, SIDE:]
        both = gate * up
        gated = narrow(both * (0.5 * jnp.tanh(0.5 * gate) + 0.5))
        if schedule.normed:
            squares += jnp.sum(both * both, axis=1)
        if saved.wide is not None:
            own.store(
                (saved.wide, chunk, gate),
                (saved.wide, schedule.chunks + chunk, up),
                (saved.gated, chunk, gated),
            )
        own.multiply(_by_rows(sums, gated))
        return squares

    zeros = plgpu.layout_cast(jnp.zeros(SIDE, jnp.float32), WGMMA.reduce(1))
    return own.for_each_chunk(add_chunk, zeros)


def backward(
    schedule: TailSchedule,
    inputs: tuple[Operands, Saved, Sequence[Ref]],
    by: Cotangents,
    scratch: TailScratch,
) -> None:
    """Makes the cotangents from the weights, what was saved, and the two cotangents of `y`."""
    weights, saved, by_y = inputs
    rows = functools.partial(_row_stages, schedule)

    def of_chunk(chunk: Index) -> list[Stage]:
        wide = [Stage(saved.wide, chunk), Stage(saved.wide, schedule.chunks + chunk)]
        down = _column_stages(schedule, weights.down, chunk)
        return down + wide + _gate_up_stages(schedule, weights.gate_up, chunk)

    loads = Loads(
        rows(by_y[0]) + rows(by_y[1]) + rows(saved.y) + rows(saved.branch) * schedule.normed,
        schedule.chunks,
        of_chunk,
        rows(saved.x) + _square_stages(schedule, weights.projection),
    )

    def work(own: Consumer) -> None:
        x_scale, y_scale = own.load_by_row(saved.x_scale), own.load_by_row(saved.y_scale)
        r, decay = own.load_by_row(saved.r) if schedule.normed else None, None
        by_branch, by_skip = (own.load(schedule.across).astype(jnp.float32) for _ in by_y)
        g = lax.optimization_barrier(by_branch + by_skip)
        g = _norm_gradient(own.load(schedule.across), y_scale, g)
        if r is not None:
            along = jnp.sum(g * own.load(schedule.across).astype(jnp.float32), axis=1)
            g, decay = scale_rows(g, r), r * r * along * (1 / schedule.inner)
        own.keep(g, by.down_product)

        add_chunks = functools.partial(_mlp_gradient, own, by.wide, decay)
        by_x, _ = _accumulate(schedule.width, SIDE, add_chunks)
        g = plgpu.load(own.resident, layout=WGMMA).astype(jnp.float32)
        g = lax.optimization_barrier(by_x + (g if r is None else scale_rows(g, 1 / r)))
        own.keep(_norm_gradient(own.load(schedule.across), x_scale, g), by.skip)

        own.keep(_times_weight(own, own.resident, schedule.width), by.mixed)

    pipeline.run(schedule, loads, work, scratch)


def _mlp_gradient(
    own: Consumer, by_wide: Ref, decay: jax.Array | None, sums: Sequence[Ref]
) -> None:
    """Stores the cotangent of the gate/up product, and adds the one that it gives x to `sums`."""
    chunks = own.schedule.chunks

    def add_chunk(own: Consumer, chunk: jax.Array, _: None) -> None:
        g = _times_weight(own, own.resident, SIDE)
        by_gate, by_up = map(narrow, gating_gradient(g, own.load(1), own.load(1), decay))
        own.store((by_wide, chunk, by_gate), (by_wide, chunks + chunk, by_up))
        own.multiply(_by_columns(sums, jnp.concatenate([by_gate, by_up], axis=1)))

    own.for_each_chunk(add_chunk, None)


def _norm(schedule: TailSchedule, h: jax.Array) -> tuple[jax.Array, jax.Array]:
    scale = lax.rsqrt(jnp.sum(h * h, axis=1) * (1 / schedule.width) + schedule.eps)
    return scale_rows(h, scale), scale


def _norm_gradient(y: jax.Array, scale: jax.Array, g: jax.Array) -> jax.Array:
    along = jnp.sum(g * y.astype(jnp.float32), axis=1) * (1 / y.shape[1])
    # This term is small. In bfloat16 it keeps `y` from staying in float32, which would spill.
    parallel = scale_rows(y, along.astype(y.dtype))
    return lax.optimization_barrier(scale_rows(g - parallel.astype(jnp.float32), scale))


def _times_transposed(own: Consumer, left: Ref | jax.Array, width: int) -> jax.Array:
    """Returns `left @ weight.T`, (64, width), for the weight in the next stages."""
    return _accumulate(width, 2 * SIDE, lambda sums: own.multiply(_by_rows(sums, left)))[0]


def _times_weight(own: Consumer, left: Ref | jax.Array, width: int) -> jax.Array:
    """Returns `left @ weight`, (64, width), for the weight in the next stages."""
    return _accumulate(width, SIDE, lambda sums: own.multiply(_by_columns(sums, left)))[0]


def _accumulate(
    width: int, part: int, body: Callable[[Sequence[Ref]], Any]
) -> tuple[jax.Array, Any]:
    """Returns the sums, (64, width), that `body` makes in accumulators of `part` columns each."""

    def run(*sums: Ref) -> tuple[jax.Array, Any]:
        result = body(sums)
        return jnp.concatenate([each[...] for each in sums], axis=1), result

    return pl.run_scoped(run, *[plgpu.ACC((SIDE, part), jnp.float32)] * (width // part))


def _by_rows(sums: Sequence[Ref], left: Ref | jax.Array) -> list[Product]:
    """The products of `left @ weight.T`. Each of `sums` gets a pair of the weight's rows."""
    return [Product(each, part, transposed=True) for each in sums for part in _cut(left, SIDE)]


def _by_columns(sums: Sequence[Ref], left: Ref | jax.Array) -> list[Product]:
    """The products of `left @ weight`. Each of `sums` gets one of the weight's columns."""
    return [Product(each, part) for part in _cut(left, 2 * SIDE) for each in sums]


def _cut(x: Ref | jax.Array, width: int) -> list[Ref | jax.Array]:
    view = x if isinstance(x, jax.Array) else x.at
    return [view[:, first : first + width] for first in range(0, x.shape[1], width)]


def _row_stages(schedule: TailSchedule, array: Ref) -> list[Stage]:
    return [Stage(array, j) for j in range(schedule.across)]


def _gate_up_stages(schedule: TailSchedule, gate_up: Ref, chunk: Index) -> list[Stage]:
    return [Stage(gate_up, j, (chunk, schedule.chunks + chunk)) for j in range(schedule.across)]


def _column_stages(schedule: TailSchedule, weight: Ref, j: Index) -> list[Stage]:
    return [Stage(weight, j, (i, i + 1)) for i in range(0, schedule.across, 2)]


def _square_stages(schedule: TailSchedule, weight: Ref) -> list[Stage]:
    pairs = range(0, schedule.across, 2)
    return [Stage(weight, j, (i, i + 1)) for i in pairs for j in range(schedule.across)]
