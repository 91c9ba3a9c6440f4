"""Attention and its gradient for long heads, as sweeps of the pipeline."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.hopper import intrinsics
from pallas_kernels.hopper.ring import Index, Ref, store_unoptimized
from pallas_kernels.transformer import attention_heads, attention_pipeline
from pallas_kernels.transformer import attention_tiles as tiles
from pallas_kernels.transformer.attention_heads import Heads
from pallas_kernels.transformer.attention_pipeline import Scratch, Sweep, Tile
from pallas_kernels.transformer.attention_schedule import SPAN, LongSchedule
from pallas_kernels.transformer.attention_tiles import COLUMNS, QUERY_SCALE, ROWS, Preparation

_LARGEST_TOTAL = 2.0**32  # It leaves float32 room for values up to 2⁹⁶.


class _Softmax(NamedTuple):
    """Of the keys so far: each row's offset, and its sums of shares and of values.

    The last step's `shares` are in `total`, and not yet in `mixed`.
    """

    offset: jax.Array
    total: jax.Array
    mixed: jax.Array
    shares: jax.Array

    def add(self, exponents: jax.Array) -> "_Softmax":
        """Takes in a step's scores, to which `offset` has been added.

        The offset need not follow the largest score: any will do under which nothing overflows.
        So only a warp whose total has grown large looks for a maximum, and rescales.
        """
        shares = jnp.exp2(exponents)
        total = self.total + shares.sum(axis=1)
        added = self._replace(total=total, shares=tiles.as_weights(shares))

        def rescale() -> _Softmax:
            rise = jnp.maximum(exponents.max(axis=1), 0)
            shares, fade = jnp.exp2(exponents - tiles.spread(rise, exponents)), jnp.exp2(-rise)
            total = self.total * fade + shares.sum(axis=1)
            mixed = self.mixed * tiles.spread(fade, self.mixed)
            return _Softmax(self.offset - rise, total, mixed, tiles.as_weights(shares))

        return lax.cond(intrinsics.any_in_warp(total > _LARGEST_TOTAL), rescale, lambda: added)


def forward(
    schedule: LongSchedule,
    eps: float | None,
    inputs: Sequence[Ref],
    outs: Sequence[Ref],
    scratch: Scratch,
) -> None:
    """From the packed QKV and the RoPE table, makes the output and each row's offset."""
    qkv, table = inputs
    q, k, v = attention_heads.split(qkv)
    mix = functools.partial(_mix, Preparation(eps, table, QUERY_SCALE), Heads(outs[0]), outs[1])
    attention_pipeline.run(schedule, [Sweep([q], k, [v], Preparation(eps, table), mix)], scratch)


def backward(
    schedule: LongSchedule,
    eps: float | None,
    inputs: Sequence[Ref],
    outs: Sequence[Ref],
    scratch: Scratch,
) -> None:
    """Makes the packed gradient. Rows come as queries and then as keys, so no sum is shared."""
    qkv, table, g, *numbers = inputs
    (q, k, v), (dq, dk, dv) = attention_heads.split(qkv), attention_heads.split(outs[0])
    queries, keys = Preparation(eps, table, QUERY_SCALE), Preparation(eps, table)
    by_queries = functools.partial(_by_queries, queries, numbers, dq)
    by_keys = functools.partial(_by_keys, keys, dk, dv)
    sweeps = [
        Sweep([q, Heads(g)], k, [v, *numbers], keys, by_queries),
        Sweep([k, v], q, [Heads(g), *numbers], queries, by_keys),
    ]
    attention_pipeline.run(schedule, sweeps, scratch)


def _mix(queries: Preparation, out: Heads, offsets: Ref, tile: Tile) -> None:
    schedule, angles = tile.pass_.schedule, queries.load_angles(tile.position)
    q, _ = queries.apply(tile.own()[0], angles)

    def start() -> _Softmax:
        keys = schedule.ragged_rows
        scores = tiles.mask(tiles.scores(q, tile.wait_first(0), keys), keys)
        tile.release_first(0)
        offset = -scores.max(axis=1)
        shares = jnp.exp2(scores + tiles.spread(offset, scores))
        return _Softmax(offset, shares.sum(axis=1), tiles.zeros(), tiles.as_weights(shares))

    def add_keys(step: jax.Array, softmax: _Softmax) -> _Softmax:
        """One wait serves this step's scores and the last step's values."""

        def multiply(scores: Ref, mixed: Ref) -> _Softmax:
            k, (v,) = tile.wait_first(step), tile.wait_second(step - 1)
            mixed[...] = softmax.mixed
            tiles.start_scores(scores, q, k, softmax.offset)
            tiles.start_mix(mixed, softmax.shares, v)
            exponents, sums = scores[...], plgpu.wgmma_accumulator_load(mixed, wait_n=None)
            tile.release_first(step)
            tile.release_second(step - 1)
            return softmax._replace(mixed=sums).add(exponents)

        return pl.run_scoped(multiply, tiles.accumulator(SPAN), tiles.accumulator())

    offset, total, mixed, shares = lax.fori_loop(1, schedule.steps, add_keys, start())
    mixed = tiles.mix(shares, tile.wait_second(schedule.steps - 1)[0], mixed)
    tile.release_second(schedule.steps - 1)
    tile.store(out, mixed * tiles.spread(1 / total, mixed))
    store_unoptimized(tile.per_row(offsets), offset - jnp.log2(total))


def _for_each_step(tile: Tile, multiply: Callable[[Index, int, Ref, Ref], None]) -> None:
    """Calls `multiply` with each step, its rows, and two accumulators with a column for each."""

    def take(step: Index, rows: int = SPAN) -> None:
        sums = tiles.accumulator(tiles.count_columns(rows))
        pl.run_scoped(functools.partial(multiply, step, rows), sums, sums)
        plgpu.wgmma_wait(0)
        tile.release_first(step)
        tile.release_second(step)

    take(0, tile.pass_.schedule.ragged_rows)
    pl.loop(1, tile.pass_.schedule.steps)(take)


def _by_queries(queries: Preparation, numbers: Sequence[Ref], dq: Heads, tile: Tile) -> None:
    angles = queries.load_angles(tile.position)
    offset, centre = (tiles.load_vector(tile.per_row(each), ROWS) for each in numbers)
    q, g = tile.own()
    q, inverse = queries.apply(q, angles)

    def accumulate(by_q: Ref) -> jax.Array:
        def add_keys(step: Index, rows: int, scores: Ref, by_shares: Ref) -> None:
            k = tile.wait_first(step)
            tiles.start_scores(scores, q, k, offset)
            tiles.start_scores(by_shares, g, tile.wait_second(step)[0], centre)
            shares = jnp.exp2(tiles.mask(plgpu.wgmma_accumulator_load(scores, wait_n=1), rows))
            tiles.start_mix(by_q, shares * by_shares[...], k)

        _for_each_step(tile, add_keys)
        return by_q[...]

    by_q = pl.run_scoped(accumulate, tiles.accumulator())
    tile.store(dq, queries.pull_back(by_q, q, inverse, tile.position))


def _by_keys(keys: Preparation, dk: Heads, dv: Heads, tile: Tile) -> None:
    """Everything is transposed here: the scores have a row for each key."""
    angles = keys.load_angles(tile.position)
    k, v = tile.own()
    k, inverse = keys.apply(k, angles)

    def accumulate(by_k: Ref, by_v: Ref) -> tuple[jax.Array, jax.Array]:
        def add_queries(step: Index, _: int, scores: Ref, by_shares: Ref) -> None:
            q, (g, *numbers) = tile.wait_first(step), tile.wait_second(step)
            columns = pl.ds(0, scores.shape[1])
            offset, centre = (tiles.load_vector(x.at[0, columns], COLUMNS) for x in numbers)
            tiles.start_scores(scores, k, q, offset, COLUMNS)
            tiles.start_scores(by_shares, v, g, centre, COLUMNS)
            plgpu.commit_smem()  # Orders the numbers' loads before TMA refills the stage.
            shares = jnp.exp2(plgpu.wgmma_accumulator_load(scores, wait_n=1))
            tiles.start_mix(by_v, shares, g)
            tiles.start_mix(by_k, shares * plgpu.wgmma_accumulator_load(by_shares, wait_n=1), q)

        _for_each_step(tile, add_queries)
        return by_k[...], by_v[...]

    by_k, by_v = pl.run_scoped(accumulate, tiles.accumulator(), tiles.accumulator())
    tile.store(dv, by_v)
    tile.store(dk, keys.pull_back(by_k, k, inverse, tile.position))
