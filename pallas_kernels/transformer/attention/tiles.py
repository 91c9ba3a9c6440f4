"""The arithmetic of attention on a tile of 64 rows, which the short and the long kernels share.

Exponentials and logarithms are to base 2, as the hardware has them. The queries are multiplied by
log₂e / √size as they are prepared, so a score is its own exponent. With shares P and output O:

    S = Q Kᵀ                          offset = −log Σ exp S, for each row
    P = exp(S + offset)               centre = −Σ dO ⊙ O, for each row
    dS = ln 2 · P ⊙ (dO Vᵀ + centre)
    dQ = dS K        dK = dSᵀ Q        dV = Pᵀ dO
"""

import math
from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu.ring import Index, Ref
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.hopper.layouts import WGMMA
from pallas_kernels.hopper.tiles import COLUMNS, indices, spread, with_sums, zeros
from pallas_kernels.tiers import round_up
from pallas_kernels.transformer.attention import rope
from pallas_kernels.transformer.attention.schedule import HEAD_SIZE

QUERY_SCALE = HEAD_SIZE**-0.5 * math.log2(math.e)

_LEAST_EPS = 1e-30  # The zeros beyond a sequence's end must stay zeros.


class Preparation(NamedTuple):
    """What queries or keys go through before they are multiplied: the norm, RoPE and a scale."""

    eps: float | None
    table: Ref | None
    scale: float = 1.0

    @property
    def changes_rows(self) -> bool:
        return self.eps is not None or self.table is not None or self.scale != 1

    def load_angles(self, position: Index) -> rope.Angles | None:
        """Call this before waiting for the tile, so that the two waits overlap."""
        return rope.load_angles(self.table, position)

    def apply(self, x: jax.Array, angles: rope.Angles | None) -> tuple[jax.Array, jax.Array | None]:
        """Returns the prepared tile and, if it was normed, each row's inverse root mean square."""
        if not self.changes_rows:
            return x, None
        wide, inverse = x.astype(jnp.float32), None
        if self.eps is not None:
            inverse = lax.rsqrt(_mean(wide * wide) + max(self.eps, _LEAST_EPS))
        return _times(rope.rotate(wide, angles), self.scale, inverse).astype(x.dtype), inverse

    def pull_back(
        self, sums: jax.Array, prepared: jax.Array, inverse: jax.Array | None, position: Index
    ) -> jax.Array:
        """Returns the gradient of a tile before `apply`. `sums` is that after it, over ln 2."""
        angles = self.load_angles(position)
        if inverse is not None:  # A rotation keeps dot products, so it can be undone afterwards.
            wide = prepared.astype(jnp.float32)
            sums -= wide * spread(_mean(sums * wide) * self.scale**-2)
        return _times(rope.rotate(sums, angles, back=True), self.scale * math.log(2), inverse)


def load_tile(block: Ref, row: Index) -> jax.Array:
    return plgpu.load(block.at[pl.ds(row, WGMMA_ROWS)], layout=WGMMA)


def count_columns(rows: int) -> int:
    """Returns the columns of the scores against so many rows. `wgmma` makes them by eights."""
    return round_up(rows, 8)


def start_scores(sums: Ref, own: jax.Array | Ref, block: Ref) -> None:
    """Starts `sums += own @ block.T`, for as many rows of `block` as `sums` has columns."""
    plgpu.wgmma(sums, own, block.at[pl.ds(0, sums.shape[1])].transpose((1, 0)))


def scores(own: jax.Array | Ref, block: Ref, initial: jax.Array) -> jax.Array:
    """Returns `initial + own @ block.T`."""

    def multiply(sums: Ref) -> jax.Array:
        start_scores(sums, own, block)
        return sums[...]

    return with_sums(multiply, initial)


def as_weights(x: jax.Array) -> jax.Array:
    """Returns `x` in bfloat16, with zeros up to a whole strip, over which `wgmma` contracts."""
    x, missing = x.astype(jnp.bfloat16), -x.shape[1] % HEAD_SIZE
    return jnp.concatenate([x, zeros(missing, x.dtype)], axis=1) if missing else x


def start_mix(sums: Ref, weights: jax.Array, block: Ref) -> None:
    """Starts `sums += weights @ block`, for as many rows of `block` as there are weights."""
    weights = as_weights(weights)
    plgpu.wgmma(sums, weights, block.at[pl.ds(0, weights.shape[1])])


def mix(weights: jax.Array, block: Ref, initial: jax.Array | None = None) -> jax.Array:
    """Returns `initial + weights @ block`."""

    def multiply(sums: Ref) -> jax.Array:
        start_mix(sums, weights, block)
        return sums[...]

    return with_sums(multiply, zeros() if initial is None else initial)


def mask(scores: jax.Array, keys: int) -> jax.Array:
    """Hides the columns from `keys` on. Only the last eight need a comparison."""
    if keys == scores.shape[1]:
        return scores
    whole = keys // 8 * 8
    tail = scores[:, whole:]
    tail = jnp.where(indices(tail.shape[1], COLUMNS) < keys - whole, tail, -jnp.inf)
    return jnp.concatenate([scores[:, :whole], tail], axis=1) if whole else tail


def _mean(x: jax.Array) -> jax.Array:
    return x.sum(axis=1) * (1 / HEAD_SIZE)


def _times(x: jax.Array, scale: float, per_row: jax.Array | None) -> jax.Array:
    return x * (scale if per_row is None else spread(per_row * scale))
