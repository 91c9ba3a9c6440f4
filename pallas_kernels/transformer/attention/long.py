"""Attention and its gradient for long heads, as sweeps of the pipeline."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu.ring import Index, Ref, store_unoptimized
from pallas_kernels.hopper import intrinsics
from pallas_kernels.hopper.tiles import COLUMNS, ROWS, load_vector, spread, with_sums, zeros
from pallas_kernels.transformer.attention import copies, pipeline, tiles
from pallas_kernels.transformer.attention.copies import Heads
from pallas_kernels.transformer.attention.pipeline import Sweep, Tile
from pallas_kernels.transformer.attention.schedule import SPAN, LongSchedule, LongScratch
from pallas_kernels.transformer.attention.tiles import QUERY_SCALE, Preparation

_LARGEST_TOTAL = 2.0**32  # It leaves float32 room for values up to 2⁹⁶.


class _Softmax(NamedTuple):
    """Of the keys so far: each row's offset, and its sums of shares and of values.

    `total` has eight partial sums a row. It includes the last `shares`, and `mixed` does not yet.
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
        total = self.total + _fold(shares)
        added = self._replace(total=total, shares=tiles.as_weights(shares))

        def rescale() -> _Softmax:
            rise = jnp.maximum(exponents.max(axis=1), 0)
            shares, fade = jnp.exp2(exponents - spread(rise, SPAN)), jnp.exp2(-rise)
            total = self.total * spread(fade, 8) + _fold(shares)
            mixed = self.mixed * spread(fade)
            return _Softmax(self.offset - rise, total, mixed, tiles.as_weights(shares))

        return lax.cond(intrinsics.any_in_warp(total > _LARGEST_TOTAL), rescale, lambda: added)


def _fold(shares: jax.Array) -> jax.Array:
    """Sums the columns down to eight, which needs no other thread's."""
    return functools.reduce(jnp.add, (shares[:, i : i + 8] for i in range(0, shares.shape[1], 8)))


def forward(
    schedule: LongSchedule,
    eps: float | None,
    inputs: Sequence[Ref],
    outs: Sequence[Ref],
    scratch: LongScratch,
) -> None:
    """From the packed QKV and the RoPE table, makes the output and each row's offset."""
    qkv, table = inputs
    q, k, v = copies.split(qkv)
    mix = functools.partial(_mix, Preparation(eps, table, QUERY_SCALE), Heads(outs[0]), outs[1])
    pipeline.run(schedule, [Sweep([q], k, [v], Preparation(eps, table), mix)], scratch)


def backward(
    schedule: LongSchedule,
    eps: float | None,
    inputs: Sequence[Ref],
    outs: Sequence[Ref],
    scratch: LongScratch,
) -> None:
    """Makes the packed gradient. Rows come as queries and then as keys, so no sum is shared."""
    qkv, table, g, *numbers = inputs
    (q, k, v), (dq, dk, dv) = copies.split(qkv), copies.split(outs[0])
    queries, keys = Preparation(eps, table, QUERY_SCALE), Preparation(eps, table)
    by_queries = functools.partial(_by_queries, queries, numbers, dq)
    by_keys = functools.partial(_by_keys, keys, dk, dv)
    sweeps = [
        Sweep([q, Heads(g)], k, [v, *numbers], keys, by_queries),
        Sweep([k, v], q, [Heads(g), *numbers], queries, by_keys),
    ]
    pipeline.run(schedule, sweeps, scratch)


def _mix(queries: Preparation, out: Heads, offsets: Ref, tile: Tile) -> None:
    schedule, angles = tile.pass_.schedule, queries.load_angles(tile.position)
    q, _ = queries.apply(tile.own()[0], angles)

    def start() -> _Softmax:
        keys, columns = schedule.ragged_rows, tiles.count_columns(schedule.ragged_rows)
        scores = tiles.mask(tiles.scores(q, tile.wait_first(0), zeros(columns)), keys)
        tile.release_first(0)
        offset = -scores.max(axis=1)
        shares = jnp.exp2(scores + spread(offset, columns))
        return _Softmax(offset, _fold(shares), zeros(), tiles.as_weights(shares))

    def add_keys(step: jax.Array, softmax: _Softmax) -> _Softmax:
        """One wait serves this step's scores and the last step's values."""
        k, (v,) = tile.wait_first(step), tile.wait_second(step - 1)

        def multiply(scores: Ref, mixed: Ref) -> _Softmax:
            tiles.start_scores(scores, q, k)
            tiles.start_mix(mixed, softmax.shares, v)
            exponents, sums = scores[...], plgpu.wgmma_accumulator_load(mixed, wait_n=None)
            tile.release_first(step)
            tile.release_second(step - 1)
            return softmax._replace(mixed=sums).add(exponents)

        return with_sums(multiply, spread(softmax.offset, SPAN), softmax.mixed)

    offset, total, mixed, shares = lax.fori_loop(1, schedule.steps, add_keys, start())
    mixed = tiles.mix(shares, tile.wait_second(schedule.steps - 1)[0], mixed)
    tile.release_second(schedule.steps - 1)
    total = total.sum(axis=1)
    tile.store(out, mixed * spread(1 / total))
    store_unoptimized(tile.per_row(offsets), offset - jnp.log2(total))


def _accumulate(
    tile: Tile,
    own: Sequence[jax.Array | Ref],
    initial: Callable[[Sequence[Ref], int], Sequence[jax.Array]],
    is_by_keys: bool,
) -> list[jax.Array]:
    """Returns the sum of dS @ first and, by keys, that of P @ second, over all steps.

    `initial` gives a step's offsets and centres, as tiles of so many columns. One wait serves this
    step's scores and the last step's sums.
    """
    schedule = tile.pass_.schedule

    def sweep(*sums: Ref) -> list[jax.Array]:
        def start_mixes(step: Index, weights: Sequence[jax.Array]) -> None:
            for each in zip(sums, weights, tile.streamed(step), strict=False):
                tiles.start_mix(*each)

        def take(step: Index, earlier: Sequence[jax.Array], rows: int = SPAN) -> list[jax.Array]:
            first, (second, *numbers) = tile.wait_first(step), tile.wait_second(step)

            def multiply(scores: Ref, by_shares: Ref) -> list[jax.Array]:
                tiles.start_scores(scores, own[0], first)
                tiles.start_scores(by_shares, own[1], second)
                start_mixes(step - 1, earlier)
                if is_by_keys:
                    plgpu.commit_smem()  # Orders the numbers' loads before TMA refills the stage.
                shares = jnp.exp2(tiles.mask(scores[...], rows))
                by_scores = shares * by_shares[...]
                if earlier:
                    tile.release(step - 1)
                return [tiles.as_weights(x) for x in (by_scores, shares)[: len(sums)]]

            return with_sums(multiply, *initial(numbers, tiles.count_columns(rows)))

        last = lax.fori_loop(1, schedule.steps, take, take(0, [], schedule.ragged_rows))
        start_mixes(schedule.steps - 1, last)
        results = [each[...] for each in sums]
        tile.release(schedule.steps - 1)
        return results

    return with_sums(sweep, *[zeros()] * (1 + is_by_keys))


def _by_queries(queries: Preparation, numbers: Sequence[Ref], dq: Heads, tile: Tile) -> None:
    angles = queries.load_angles(tile.position)
    vectors = [load_vector(tile.per_row(each), ROWS) for each in numbers]
    q, g = tile.own()
    q, inverse = queries.apply(q, angles)

    def initial(_: Sequence[Ref], columns: int) -> list[jax.Array]:
        return [spread(vector, columns) for vector in vectors]

    spilled = tile.spill(q)
    (by_q,) = _accumulate(tile, [spilled, g], initial, is_by_keys=False)
    tile.store(dq, queries.pull_back(by_q, tiles.load_tile(spilled, 0), inverse, tile.position))


def _by_keys(keys: Preparation, dk: Heads, dv: Heads, tile: Tile) -> None:
    """Everything is transposed here: the scores have a row for each key."""
    angles = keys.load_angles(tile.position)
    k, v = tile.own()
    k, inverse = keys.apply(k, angles)

    def initial(numbers: Sequence[Ref], columns: int) -> list[jax.Array]:
        vectors = (load_vector(each.at[0, pl.ds(0, columns)], COLUMNS) for each in numbers)
        return [spread(vector, columns, COLUMNS) for vector in vectors]

    spilled = tile.spill(k)
    by_k, by_v = _accumulate(tile, [spilled, v], initial, is_by_keys=True)
    tile.store(dk, keys.pull_back(by_k, tiles.load_tile(spilled, 0), inverse, tile.position))
    tile.store(dv, by_v)
