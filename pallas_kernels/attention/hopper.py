"""The Hopper back end of attention: which problems it takes, and its launches."""

import functools
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.attention.problem import Inputs, Options
from pallas_kernels.attention.schedule import CONSUMERS, HEAD_SIZES, Kind, Schedule
from pallas_kernels.gemm.problem import FLOAT32
from pallas_kernels.hopper import WGMMA_ROWS

Saved = Sequence[jax.Array]  # The result, and each query's largest score and log of its total.

_LARGEST_GROUP = 4  # Of query heads to a key head, for which one query needs no tensor core.


def obstacle(inputs: Inputs, options: Options) -> str | None:
    """Says why the kernels cannot run this attention, if they cannot."""
    if options.precision == "highest":
        return "the kernels take three bfloat16 passes, and precision='highest' asks for float32"
    if inputs.query.dtype != FLOAT32:
        return "the kernels have no float64 arithmetic"
    if (size := inputs.query.shape[3]) not in HEAD_SIZES:
        return f"a head has {size} features, and the kernels take {HEAD_SIZES}"
    return None


def forward(options: Options, inputs: Inputs) -> Saved:
    if inputs.query.shape[1] == 1 and inputs.query.shape[2] <= _LARGEST_GROUP * inputs.key.shape[2]:
        from pallas_kernels.attention import one_query  # Here, because Pallas is slow to import.

        return one_query.forward(options, inputs)
    queries, padded = inputs.query.shape[1], _at_least_a_tile(inputs)
    batch, rows, heads, _ = padded.query.shape
    numbers = (batch, heads, rows)
    out, *rest = _sweep("forward", options, padded, [padded.query.shape, numbers, numbers])
    return out[:, :queries], *(x[..., :queries] for x in rest)


def gradients(
    options: Options, names: Collection[str], inputs: Inputs, saved: Saved, g: jax.Array
) -> dict[str, jax.Array]:
    """Returns the float32 gradients of at least the named inputs, given the result's, `g`."""
    if "bias" in names and inputs.bias is not None and len(inputs.bias) < len(g):
        return _sequence_by_sequence(options, names, inputs, saved, g)
    (out, largest, log_total), padded = saved, _at_least_a_tile(inputs)
    # A bias can be so large that the total would vanish in the sum.
    offsets = [largest + log_total] if inputs.bias is None else [largest, log_total]
    offsets = [_lengthened(x, 2, jnp.inf) for x in offsets]  # An added query then has no shares.
    rest = [_merged(_lengthened(g, 1))], offsets, _lengthened(jnp.sum(g * out, 3).mT, 2)

    (batch, rows, heads, _), keys = padded.query.shape, padded.key.shape
    shapes = [padded.query.shape, *[(batch, heads, rows, keys[1])] * ("bias" in names)]
    by_query, *by_scores = _sweep("by_queries", options, padded, shapes, *rest)
    by_key, by_value = _sweep("by_keys", options, padded, [keys, keys], *rest)

    queries, length = g.shape[1], inputs.key.shape[1]
    results = {
        "query": by_query[:, :queries],
        "key": by_key[:, :length],
        "value": by_value[:, :length],
    }
    if by_scores and inputs.bias is not None:
        whole = by_scores[0][..., :queries, :length]
        whole = jnp.tril(whole) if options.is_causal else whole  # The sweep skips most of the rest.
        axes = [axis for axis, size in enumerate(inputs.bias.shape) if size == 1]
        results["bias"] = whole.sum(axes, keepdims=True)
    return results


def _sequence_by_sequence(
    options: Options, names: Collection[str], inputs: Inputs, saved: Saved, g: jax.Array
) -> dict[str, jax.Array]:
    """The same for a bias that the batch shares. Only one sequence's scores are then stored."""

    def add(total: jax.Array, i: jax.Array) -> tuple[jax.Array, dict[str, jax.Array]]:
        own = jax.tree.map(lambda x: x if len(x) == 1 else x[i][None], (inputs, saved, g))
        results = gradients(options, names, *own)
        return total + results.pop("bias"), results

    assert inputs.bias is not None
    total, stacks = lax.scan(add, jnp.zeros_like(inputs.bias), jnp.arange(len(g), dtype=jnp.int32))
    return {name: stack[:, 0] for name, stack in stacks.items()} | {"bias": total}


def _sweep(
    kind: Kind, options: Options, inputs: Inputs, shapes: Sequence[tuple[int, ...]], *rest: Any
) -> list[jax.Array]:
    """Launches a kernel whose outputs have these shapes. `rest` are the last of its `Refs`."""
    # Imported here, because Pallas takes a second to import.
    from pallas_kernels.attention import kernels
    from pallas_kernels.gpu import launch

    query, key, value, bias, mask = inputs
    (batch, queries, heads, size), (_, keys, key_heads, _) = query.shape, key.shape
    key_dtypes, value_dtypes = (tuple(plane.dtype for plane in x.planes) for x in (key, value))
    sizes = batch, queries, keys, heads, key_heads, size
    schedule = Schedule(kind, *sizes, key_dtypes, value_dtypes, options.is_causal)
    q, k, v = (list(map(_merged, x)) for x in ([query], key.planes, value.planes))
    # The own rows' outputs are stored as their inputs are, with the heads side by side.
    own = 1 + schedule.by_keys
    stored = [(*x[:2], x[2] * x[3]) if i < own else x for i, x in enumerate(shapes)]
    results = launch.run(
        f"flyte_attention_{kind}",
        functools.partial(getattr(kernels, kind), schedule, options.scale),
        inputs=kernels.Refs(q, k, v, bias, None if mask is None else mask.astype(jnp.int8), *rest),
        outputs=[jax.ShapeDtypeStruct(shape, FLOAT32) for shape in stored],
        scratch=schedule.scratch,
        programs=batch * schedule.own_heads * schedule.blocks,
        warpgroups=CONSUMERS + 2,
    )
    return list(map(jnp.reshape, results, shapes))


def _at_least_a_tile(inputs: Inputs) -> Inputs:
    """Pads a sequence that is shorter than a tile. The added keys are masked."""
    query, key, value, bias, mask = inputs
    if mask is None and key.shape[1] < WGMMA_ROWS:
        mask = jnp.ones((1, 1, 1, key.shape[1]), bool)

    def pairs(x: jax.Array) -> jax.Array:
        return _lengthened(x if x.shape[2] == 1 else _lengthened(x, 2), 3)

    rows = jax.tree.map(lambda x: _lengthened(x, 1), (query, key.untapped, value.untapped))
    return Inputs(*rows, *jax.tree.map(pairs, (bias, mask)))


def _lengthened(x: jax.Array, axis: int, fill: float = 0) -> jax.Array:
    missing = max(WGMMA_ROWS - x.shape[axis], 0)
    return jnp.pad(
        x, [(0, missing * (i == axis)) for i in range(x.ndim)], constant_values=x.dtype.type(fill)
    )


def _merged(x: jax.Array) -> jax.Array:
    return x.reshape(*x.shape[:2], -1)
