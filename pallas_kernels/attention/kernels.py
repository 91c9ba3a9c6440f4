"""The three sweeps of attention and its gradient. With scores S, shares P and result O:

    S = scale · Q Kᵀ + bias            offset = log Σ exp S, for each query
    P = exp(S − offset)                centre = Σ dO ⊙ O, for each query
    dS = P ⊙ (dO Vᵀ − centre)
    dQ = scale · dS K        dK = scale · dSᵀ Q        dV = Pᵀ dO

No sum is shared between programs, so the results repeat bit for bit.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention import passes, pipeline
from pallas_kernels.attention.passes import Terms
from pallas_kernels.attention.pipeline import Step, Stored, Tile
from pallas_kernels.attention.schedule import Schedule, Scratch
from pallas_kernels.attention.softmax import Running, divisor, exp
from pallas_kernels.gpu.ring import Ref, store_unoptimized
from pallas_kernels.hopper import WGMMA_ROWS, tiles
from pallas_kernels.hopper.layouts import WGMMA, WGMMA_SCALARS
from pallas_kernels.hopper.tiles import COLUMNS, ROWS


class Refs(NamedTuple):
    """A kernel's inputs in HBM. Only the gradient has the last three.

    Attributes:
      query: The queries.
      key: The keys.
      value: The values.
      bias: (batch, heads, queries, keys), where any but the last may be 1.
      mask: The same, of bytes.
      cotangent: That of the result.
      offsets: Parts that add up to each query's offset, each (batch, heads, queries).
      centres: Each query's centre, in the same shape.
    """

    query: Stored
    key: Stored
    value: Stored
    bias: Ref | None
    mask: Ref | None
    cotangent: Stored = ()
    offsets: Sequence[Ref] = ()
    centres: Ref | None = None


def forward(
    schedule: Schedule, scale: float, refs: Refs, outs: Sequence[Ref], scratch: Scratch
) -> None:
    """Makes the result, and each query's largest score and the logarithm of its total share."""

    def work(tile: Tile) -> None:
        def take(step: Step, k: Terms, v: Terms, before: Running) -> Running:
            pairs = _Pairs(tile, step)
            scores = pairs.scores(refs, scale, k)
            largest, fade = before.rise(scores.max(axis=1))
            shares = pairs.once(exp(scores - tiles.spread(largest, schedule.span)))
            mixed = passes.add_mix(before.mixed * tiles.spread(fade, schedule.size), shares, v)
            return Running(largest, before.total * fade + shares.sum(axis=1), mixed)

        largest, total, mixed = tile.fold(take, Running.empty((WGMMA_ROWS, schedule.size), WGMMA))
        total = divisor(total)
        tile.store(outs[0], mixed * tiles.spread(1 / total, schedule.size))
        for out, numbers in zip(outs[1:], (largest, jnp.log(total)), strict=True):
            store_unoptimized(_per_query(tile, out), numbers)

    pipeline.run(schedule, scratch, [refs.query], [refs.key, refs.value], work)


def by_queries(
    schedule: Schedule, scale: float, refs: Refs, outs: Sequence[Ref], scratch: Scratch
) -> None:
    """Makes the queries' gradient and, if there is a second output, the scores'."""

    def work(tile: Tile) -> None:
        numbers = (*refs.offsets, refs.centres)
        *offsets, centre = (tiles.load_vector(_per_query(tile, x), ROWS) for x in numbers)

        def take(step: Step, k: Terms, v: Terms, sums: jax.Array) -> jax.Array:
            pairs = _Pairs(tile, step)
            shares = _shares(
                pairs.scores(refs, scale, k), [tiles.spread(x, schedule.span) for x in offsets]
            )
            by_scores = shares * (
                passes.scores(tile.own[1], v) - tiles.spread(centre, schedule.span)
            )
            for out in outs[1:]:
                store_unoptimized(pairs.view(out), plgpu.layout_cast(by_scores, WGMMA_SCALARS))
            return passes.add_mix(sums, pairs.once(by_scores), k)

        tile.store(outs[0], tile.fold(take, tiles.zeros(schedule.size)) * scale)

    pipeline.run(schedule, scratch, [refs.query, refs.cotangent], [refs.key, refs.value], work)


def by_keys(
    schedule: Schedule, scale: float, refs: Refs, outs: Sequence[Ref], scratch: Scratch
) -> None:
    """Makes the gradients of the keys and values. Here the scores have a row for each key."""

    def work(tile: Tile) -> None:
        def take(step: Step, q: Terms, g: Terms, sums: Sequence[jax.Array]) -> list[jax.Array]:
            pairs, (by_k, by_v) = _Pairs(tile, step), sums

            def spread(numbers: Ref) -> jax.Array:
                span = pl.ds(step.position, schedule.span)
                return pairs.spread(numbers.at[tile.sweep.sequence, step.head, span], COLUMNS)

            offsets = list(map(spread, refs.offsets))  # The product hides their latency.
            shares = pairs.once(_shares(pairs.scores(refs, scale, q), offsets))
            centres = spread(refs.centres)
            by_scores = shares * (passes.scores(tile.own[1], g) - centres)
            by_v = passes.add_mix(by_v, shares, g)
            return [passes.add_mix(by_k, by_scores, q), by_v]

        by_k, by_v = tile.fold(take, [tiles.zeros(schedule.size)] * 2)
        tile.store(outs[0], by_k * scale)
        tile.store(outs[1], by_v)

    pipeline.run(schedule, scratch, [refs.key, refs.value], [refs.query, refs.cotangent], work)


class _Pairs(NamedTuple):
    """The pairs of a query and a key that a tile meets in a step, as (own rows, streamed rows)."""

    tile: Tile
    step: Step

    @property
    def schedule(self) -> Schedule:
        return self.tile.sweep.schedule

    def scores(self, refs: Refs, scale: float, streamed: Terms) -> jax.Array:
        """Returns their scores, and −∞ for those that are masked."""
        bias, mask = (None if x is None else self.load(x) for x in (refs.bias, refs.mask))
        scores = passes.scores(self.tile.own[0], streamed) * scale
        if bias is not None:
            scores += bias
        if mask is not None:
            scores = jnp.where(mask != 0, scores, -jnp.inf)
        if self.schedule.is_causal:
            own, other = (tiles.indices(self.schedule.span, axis) for axis in (ROWS, COLUMNS))
            own += self.tile.position - self.step.position
            scores = jnp.where(
                own <= other if self.schedule.by_keys else other <= own, scores, -jnp.inf
            )
        return scores

    def once(self, weights: jax.Array) -> jax.Array:
        """Returns `weights`, with zeros for the pairs that the step before has had."""
        if self.schedule.streamed_length % self.schedule.span == 0:
            return weights
        return jnp.where(
            tiles.indices(self.schedule.span, COLUMNS) < self.step.repeated, 0, weights
        )

    def view(self, array: Ref) -> Ref:
        """Returns their part of a bias or a mask, as (queries, keys) or (keys,)."""
        spans = pl.ds(self.tile.position, WGMMA_ROWS), pl.ds(self.step.position, self.schedule.span)
        queries, keys = spans[::-1] if self.schedule.by_keys else spans
        indices = self.tile.sweep.sequence, self.step.head, queries
        broadcast = (0 if size == 1 else i for size, i in zip(array.shape, indices, strict=False))
        return array.at[*broadcast, keys]

    def load(self, array: Ref) -> jax.Array:
        view, by_keys = self.view(array), self.schedule.by_keys
        if view.ndim == 1:
            return self.spread(view, ROWS if by_keys else COLUMNS)
        view = view.transpose((1, 0)) if by_keys else view
        return plgpu.layout_cast(plgpu.load(view, layout=WGMMA_SCALARS, optimized=False), WGMMA)

    def spread(self, vector: Ref, axis: int) -> jax.Array:
        """Returns a tile that repeats a number for each row or column. They need not be aligned."""
        numbers = plgpu.load(vector, layout=WGMMA_SCALARS.reduce(1 - axis), optimized=False)
        repeated = lax.broadcast_in_dim(numbers, (WGMMA_ROWS, self.schedule.span), [axis])
        return plgpu.layout_cast(plgpu.layout_cast(repeated, WGMMA_SCALARS), WGMMA)


def _per_query(tile: Tile, numbers: Ref) -> Ref:
    return numbers.at[tile.sweep.sequence, tile.sweep.head, pl.ds(tile.position, WGMMA_ROWS)]


def _shares(scores: jax.Array, offsets: Sequence[jax.Array]) -> jax.Array:
    return exp(functools.reduce(jnp.subtract, offsets, scores))
