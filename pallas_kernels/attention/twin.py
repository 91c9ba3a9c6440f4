"""Attention in XLA, in float arithmetic. It takes the queries in blocks, and keeps no scores."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.problem import Options
from pallas_kernels.tiers import cdiv

_BLOCK = 256  # Queries.

_einsum = functools.partial(jnp.einsum, precision="highest")


def attend(
    options: Options,
    mask: jax.Array | None,
    query: jax.Array,
    key: jax.Array,
    value: jax.Array,
    bias: jax.Array | None = None,
) -> jax.Array:
    """Returns the attention of arrays that are shaped as in `Inputs`. JAX can differentiate it."""
    key, value = key.astype(query.dtype), value.astype(query.dtype)
    queries = query.shape[1]
    count = max(cdiv(queries, _BLOCK), 1)
    size = cdiv(queries, count)

    def of_block(start: int | jax.Array) -> jax.Array:
        def cut(x: jax.Array, axis: int = 2) -> jax.Array:
            return x if x.shape[axis] <= size else lax.dynamic_slice_in_dim(x, start, size, axis)

        scores = _scores(cut(query, 1), key) * options.scale
        if bias is not None:
            scores += cut(bias)
        if mask is not None:
            scores = jnp.where(cut(mask), scores, -jnp.inf)
        if options.is_causal:
            i, j = (lax.broadcasted_iota(jnp.int32, scores.shape, axis) for axis in (2, 3))
            scores = jnp.where(j <= start + i, scores, -jnp.inf)
        return _mix(_softmax(scores), value)

    if count == 1:
        return of_block(0)
    # The last block ends with the last query, and so repeats a few of the block before it.
    starts = jnp.minimum(size * jnp.arange(count, dtype=jnp.int32), queries - size)
    blocks = jnp.moveaxis(lax.map(jax.checkpoint(of_block), starts), 0, 1)
    whole = blocks[:, :-1].reshape(len(query), (count - 1) * size, *query.shape[2:])
    return jnp.concatenate([whole, blocks[:, -1, count * size - queries :]], axis=1)


def _softmax(scores: jax.Array) -> jax.Array:
    """A row that is wholly masked gets zeros."""
    largest = lax.stop_gradient(scores).max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min)
    shares = jnp.exp(scores - largest)
    total = shares.sum(-1, keepdims=True)
    return shares / jnp.where(total == 0, 1, total)


# For one query these are sums. XLA fuses those with the decoding of a flyte, but not its dots.


def _scores(query: jax.Array, key: jax.Array) -> jax.Array:
    """Returns (batch, heads, queries, keys)."""
    (batch, queries, heads, size), (_, keys, key_heads, _) = query.shape, key.shape
    query = query.reshape(batch, queries, key_heads, heads // key_heads, size)
    if queries == 1:
        scores = jnp.moveaxis(jnp.sum(query * key[:, :, :, None], -1), 1, -1)
    else:
        scores = _einsum("bqhgd,bkhd->bhgqk", query, key)
    return scores.reshape(batch, heads, queries, keys)


def _mix(shares: jax.Array, value: jax.Array) -> jax.Array:
    """Returns (batch, queries, heads, size)."""
    (batch, heads, queries, keys), (*_, key_heads, size) = shares.shape, value.shape
    shares = shares.reshape(batch, key_heads, heads // key_heads, queries, keys)
    if queries == 1:
        mixed = jnp.sum(shares.transpose(0, 4, 1, 2, 3) * value[:, :, :, None], 1)
    else:
        mixed = _einsum("bhgqk,bkhd->bqhgd", shares, value)
    return mixed.reshape(batch, queries, heads, size)
