"""The two Hopper kernels of an operation on rows.

The L-tier kernel has TMA bring whole rows into SMEM, reads them once, and has TMA send the results.
The H-tier kernel loads from HBM chunk by chunk, and loads again for each pass that it must make.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu import launch
from pallas_kernels.gpu.ring import Index, Ref, store_unoptimized
from pallas_kernels.rowwise.rows import Elementwise, RowOp, Stream
from pallas_kernels.rowwise.tiling import (
    REDUCTION_SCRATCH,
    WARPGROUP,
    Tiling,
    block,
    padded_width,
    shares_rows,
)
from pallas_kernels.tiers import Tier, cdiv

_LONGEST_CHUNK = 4096  # Columns that the H tier loads at once.


def run(op: RowOp, tiling: Tiling, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Applies `op` to matrices whose parts are padded to `padded_width`."""
    rows, width = len(arrays[0]), padded_width(op.width)
    group = 1 if shares_rows(op, tiling) else 4
    if tiling.tier is Tier.L:
        body, programs = _l_tier, cdiv(rows, tiling.rows * tiling.stages)
    else:
        body, programs = _h_tier, cdiv(rows, group)
        arrays = [jnp.pad(x, ((0, -rows % group), (0, 0))) for x in arrays]  # TMA would clip.

    def out_type(stream: Stream) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((len(arrays[0]), stream.parts * width), stream.dtype)

    name = f"flyte_{op.name}_{tiling.tier.name.lower()}"
    kernel = functools.partial(body, op, tiling, group)
    outputs = launch_rows(name, kernel, programs, arrays, list(map(out_type, op.outputs)))
    return [y[:rows] for y in outputs]


def launch_rows(
    name: str,
    kernel: Callable[..., None],
    programs: int,
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
) -> Sequence[jax.Array]:
    """Launches `kernel(*inputs, *outputs)` in so many programs, of one warpgroup each."""
    return launch.kernel(
        kernel,
        out_type=outputs,
        grid=(programs,),
        grid_names=("program",),
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=True,  # No thread reads what another stores.
            reduction_scratch_bytes=REDUCTION_SCRATCH.nbytes,
        ),
    )(*inputs)


def _l_tier(op: RowOp, tiling: Tiling, group: int, *refs: Ref) -> None:
    first = lax.axis_index("program") * tiling.stages

    def spec(stream: Stream) -> plgpu.BlockSpec:
        return plgpu.BlockSpec(
            block(op, stream, tiling).shape,
            lambda i: (first + i, 0),
            memory_space=plgpu.SMEM,
            oob_fill_mode=plgpu.OOBFillMode.UNDEFINED,  # Allows a bulk copy, of any width.
        )

    def step(_: Any, *blocks: Ref) -> None:
        @pl.loop(0, tiling.rows, step=group)
        def each_group(row: jax.Array) -> None:
            _RegisterReducer(op, blocks, row, (group, padded_width(op.width))).apply()

    plgpu.emit_pipeline(
        step,
        grid=(tiling.stages,),
        in_specs=list(map(spec, op.inputs)),
        out_specs=list(map(spec, op.outputs)),
        max_concurrent_steps=tiling.stages,
    )(*refs)


def _h_tier(op: RowOp, tiling: Tiling, group: int, *refs: Ref) -> None:
    width = padded_width(op.width)
    chunk = max(n for n in range(WARPGROUP, _LONGEST_CHUNK + 1, WARPGROUP) if width % n == 0)
    _RegisterReducer(op, refs, lax.axis_index("program") * group, (group, chunk)).apply()


class _RegisterReducer:
    """The `Reducer` of a group of rows in SMEM or HBM, which it loads in chunks of `shape`."""

    def __init__(self, op: RowOp, refs: Sequence[Ref], row: Index, shape: tuple[int, int]) -> None:
        self._op, self._row, self._shape = op, row, shape
        self._chunks = padded_width(op.width) // shape[1]
        self._layout = row_layout(shape, max(ref.dtype.itemsize for ref in refs))
        streams = zip(refs, op.inputs + op.outputs, strict=True)
        parts = [
            _Part(ref, i * padded_width(op.width)) for ref, s in streams for i in range(s.parts)
        ]
        count = sum(stream.parts for stream in op.inputs)
        self._inputs, self._outputs = parts[:count], parts[count:]
        self._held = self._load(0) if self._chunks == 1 else None

    def sum(self, term: Elementwise) -> jax.Array:
        return self._reduce(term, jnp.add, jnp.sum)

    def max(self, term: Elementwise) -> jax.Array:
        return self._reduce(term, jnp.maximum, jnp.max)

    def apply(self) -> None:
        finish = self._op.solve(self)

        @pl.loop(0, self._chunks, unroll=self._chunks == 1)
        def _(chunk: Index) -> None:
            for part, value in zip(self._outputs, finish(self._read(chunk)), strict=True):
                store_unoptimized(self._view(part, chunk), value)

    def _reduce(self, term: Elementwise, combine: Callable, reduce: Callable) -> jax.Array:
        def add_chunk(chunk: jax.Array, partial: jax.Array) -> jax.Array:
            return combine(partial, term(*self._read(chunk)))

        partial = term(*self._read(0))
        if self._chunks > 1:
            partial = lax.fori_loop(1, self._chunks, add_chunk, partial)
        spread = lax.broadcast_in_dim(reduce(partial, axis=1), self._shape, (0,))
        return plgpu.layout_cast(spread, self._layout)

    def _read(self, chunk: Index) -> list[jax.Array]:
        return self._held or self._load(chunk)

    def _load(self, chunk: Index) -> list[jax.Array]:
        views = (self._view(part, chunk) for part in self._inputs)
        return self._op.read([plgpu.load(v, layout=self._layout, optimized=False) for v in views])

    def _view(self, part: "_Part", chunk: Index) -> Ref:
        rows, columns = self._shape
        return part.ref.at[pl.ds(self._row, rows), pl.ds(part.column + chunk * columns, columns)]


class _Part(NamedTuple):
    ref: Ref
    column: int


def row_layout(shape: tuple[int, int], itemsize: int) -> Any:
    """Returns the layout of four rows, a warp each, or of one. A thread loads up to 16 bytes."""
    rows, columns = shape
    vector = math.gcd(rows * columns // WARPGROUP, 16 // itemsize)
    tiles = ((4, 32 * vector),) if rows == 4 else ((1, WARPGROUP * vector), (32 * vector,))
    tiling = plgpu.Tiling((*tiles, (vector,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
