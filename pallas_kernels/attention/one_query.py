"""The forward pass of a single query, which HBM bounds. It needs no tensor core.

The keys of each head are split between programs, and within a program between the rows of a small
tile. Each of those rows keeps an online softmax of its own, so no thread waits for another. XLA
then adds up their parts.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels import bits
from pallas_kernels.attention import softmax
from pallas_kernels.attention.problem import Inputs, Options
from pallas_kernels.gpu import launch
from pallas_kernels.gpu.layouts import contiguous_layout
from pallas_kernels.gpu.ring import Ref, store_unoptimized
from pallas_kernels.tiers import cdiv

_TILE_VALUES = 512  # Four for each thread, which is the longest run that Mosaic reduces.
_TILES = 8  # In a step.
_MOST_STEPS = 16
_STAGES = 2  # Several programs share an SM, and together keep enough copies in flight.


class _Split(NamedTuple):
    """How the keys of one head, of `size` features, are divided."""

    keys: int
    size: int

    @property
    def rows(self) -> int:
        return _TILE_VALUES // self.size

    @property
    def span(self) -> int:
        """The keys in a step."""
        return _TILES * self.rows

    @property
    def programs(self) -> int:
        return cdiv(self.keys, _MOST_STEPS * self.span)

    @property
    def steps(self) -> int:
        return cdiv(self.keys, self.programs * self.span)


def forward(options: Options, inputs: Inputs) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the result, and the query's largest score and the logarithm of its total share."""
    query, key, value, *_ = inputs
    (batch, _, heads, size), (_, keys, key_heads, _) = query.shape, key.shape
    split = _Split(keys, size)
    parts = batch, heads, split.programs, split.rows
    planes = [x.reshape(batch, keys, -1) for x in (*key.planes, *value.planes)]
    results = launch.kernel(
        functools.partial(_kernel, split, len(key.planes), heads // key_heads),
        out_type=[jax.ShapeDtypeStruct(x, jnp.float32) for x in (parts, parts, (*parts, size))],
        grid=(batch * split.programs * key_heads,),
        grid_names=("program",),
        kernel_name="flyte_attention_one_query",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, approx_math=True
        ),
    )(query[:, 0] * options.scale, _offsets(options, inputs, split), *planes)

    largest, total, mixed = results
    overall = largest.max((2, 3), keepdims=True)
    fade = jnp.exp(largest - overall)
    total = softmax.divisor((total * fade).sum((2, 3)))[..., None]
    return ((mixed * fade[..., None]).sum((2, 3)) / total)[:, None], overall[..., 0], jnp.log(total)


def _offsets(options: Options, inputs: Inputs, split: _Split) -> jax.Array:
    """Returns the bias, with −∞ for each key that is masked or past the last."""
    offsets = jnp.zeros((1, 1, 1, split.keys), jnp.float32) if inputs.bias is None else inputs.bias
    if inputs.mask is not None:
        offsets = jnp.where(inputs.mask, offsets, -jnp.inf)
    offsets = offsets[:, :, 0, : 1 if options.is_causal else None]
    missing = split.programs * split.steps * split.span - offsets.shape[2]
    return jnp.pad(offsets, [(0, 0), (0, 0), (0, missing)], constant_values=-jnp.inf)


def _kernel(
    split: _Split, key_planes: int, group: int, query: Ref, offsets: Ref, *refs: Ref
) -> None:
    planes, outs = refs[:-3], refs[-3:]
    # Programs that run together read the same positions, of neighbouring heads.
    rest, key_head = launch.divide(lax.axis_index("program"), query.shape[1] // group)
    sequence, part = launch.divide(rest, split.programs)
    heads = [key_head * group + member for member in range(group)]
    shape, layout = (split.rows, split.size), contiguous_layout(split.rows, split.size)

    def load(ref: Ref, layout: Any = layout) -> jax.Array:
        return plgpu.load(ref, layout=layout, optimized=False)

    def spread(vector: jax.Array, axis: int = 0) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), layout)

    queries = [spread(load(query.at[sequence, head], layout.reduce(0)), 1) for head in heads]

    def take(indices: Sequence[jax.Array], *args: Any) -> list[softmax.Running]:
        *blocks, states = args
        first, states = (part * split.steps + indices[0]) * split.span, list(states)
        for row, (i, head) in itertools.product(range(0, split.span, split.rows), enumerate(heads)):
            tiles = [load(block.at[pl.ds(row, split.rows)]) for block in blocks]
            k, v = bits.join(tiles[:key_planes]), bits.join(tiles[key_planes:])
            own = (
                0 if n == 1 else x for n, x in zip(offsets.shape, (sequence, head), strict=False)
            )
            offset = load(offsets.at[*own, pl.ds(first + row, split.rows)], layout.reduce(1))
            scores = jnp.where(offset == -jnp.inf, offset, (queries[i] * k).sum(1) + offset)
            largest, fade = states[i].rise(scores)
            shares = softmax.exp(scores - largest)
            mixed = states[i].mixed * spread(fade) + spread(shares) * v
            states[i] = softmax.Running(largest, states[i].total * fade + shares, mixed)
        return states

    def index_map(step: jax.Array) -> tuple[jax.Array, ...]:
        last = cdiv(split.keys, split.span) - 1
        return sequence, jnp.minimum(part * split.steps + step, last), key_head

    spec = plgpu.BlockSpec((None, split.span, split.size), index_map, memory_space=plgpu.SMEM)
    states = plgpu.emit_pipeline(
        take,
        grid=(split.steps,),
        in_specs=[spec] * len(planes),
        max_concurrent_steps=_STAGES,
        init_carry=[softmax.Running.empty(shape, layout)] * group,
    )(*planes)
    for head, state in zip(heads, states, strict=True):
        for out, values in zip(outs, state, strict=True):
            store_unoptimized(out.at[sequence, head, part], values)
