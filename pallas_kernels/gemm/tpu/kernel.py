"""The GEMM on a TPU.

The product keeps its blocks in VMEM, and converts a Kern operand there. Pack is an H-tier kernel,
which takes its operand from HBM by explicit DMA.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.tpu as pltpu
import jax.numpy as jnp
import numpy as np

from pallas_kernels.gemm.blocks import finite_part
from pallas_kernels.gemm.config import Strategy, is_packed
from pallas_kernels.gemm.problem import BFLOAT16, Matrix, Problem, broadcast_index
from pallas_kernels.gemm.schemes.bfloat16 import Bfloat16Passes
from pallas_kernels.rowwise import tpu as row_kernels
from pallas_kernels.rowwise.rows import Elementwise, Reducer, RowOp, Stream
from pallas_kernels.rowwise.tiling import Tiling
from pallas_kernels.tiers import Tier, round_up

Ref = Any


def gemm(a: Matrix, b: Matrix, scheme: Bfloat16Passes, strategy: Strategy) -> jax.Array:
    """Returns `a @ b` in float32. The operands have the same rank; batch axes broadcast."""
    problem, batch = Problem.of(a, b), np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    m, k, n = (min(512, round_up(size, 128)) for size in (problem.m, problem.k, problem.n))
    packed = [is_packed(strategy)[side] and scheme.terms(side) > 1 for side in (0, 1)]
    a_planes, b_planes = (
        _pack(planes, scheme, side) if packed[side] else planes
        for side, planes in enumerate([_pad(a, (m, k)), _pad(b, (k, n))])
    )
    (_, rows, depth), columns = a_planes[0].shape, b_planes[0].shape[2]

    def a_block(matrix: jax.Array, i: jax.Array, _: jax.Array, p: jax.Array) -> Sequence[Any]:
        return broadcast_index(matrix, batch, a.shape[:-2]), i, p

    def b_block(matrix: jax.Array, _: jax.Array, j: jax.Array, p: jax.Array) -> Sequence[Any]:
        return broadcast_index(matrix, batch, b.shape[:-2]), p, j

    in_vmem = functools.partial(pl.BlockSpec, memory_space=pltpu.VMEM)
    with jax.enable_x64(False):
        out = pl.pallas_call(
            functools.partial(_step, scheme, packed),
            out_shape=jax.ShapeDtypeStruct((problem.batch, rows, columns), jnp.float32),
            grid=(problem.batch, rows // m, columns // n, depth // k),
            in_specs=[
                [in_vmem((None, m, k), a_block)] * len(a_planes),
                [in_vmem((None, k, n), b_block)] * len(b_planes),
            ],
            out_specs=in_vmem((None, m, n), lambda matrix, i, j, _: (matrix, i, j)),
            name=f"flyte_gemm_{strategy}",
        )(a_planes, b_planes)
    return out[:, : problem.m, : problem.n].reshape(*batch, problem.m, problem.n)


def _step(
    scheme: Bfloat16Passes, packed: Sequence[bool], a: Sequence[Ref], b: Sequence[Ref], out: Ref
) -> None:
    def terms(side: int, refs: Sequence[Ref]) -> Sequence[jax.Array]:
        planes = [ref[...] for ref in refs]
        return planes if packed[side] else scheme.split(side, planes)

    @pl.when(pl.program_id(3) == 0)
    def _() -> None:
        out[...] = jnp.zeros_like(out)

    dot = functools.partial(jnp.dot, precision="default", preferred_element_type=jnp.float32)
    x, y = terms(0, a), terms(1, b)
    leading, *cross = (dot(x[i], y[j]) for i, j in scheme.passes)
    out[...] += leading + finite_part(sum(cross[1:], cross[0])) if cross else leading


def _pad(x: Matrix, block: tuple[int, int]) -> list[jax.Array]:
    """Returns the planes as row-major stacks of whole blocks."""
    rows, columns = x.shape[-2:]
    padding = (0, 0), (0, -rows % block[0]), (0, -columns % block[1])
    return [jnp.pad(p.reshape(-1, rows, columns), padding) for p in x.stored(False).planes]


def _pack(planes: Sequence[jax.Array], scheme: Bfloat16Passes, side: int) -> list[jax.Array]:
    shape = planes[0].shape
    inputs = tuple(Stream(plane.dtype) for plane in planes)
    op = RowOp(
        "pack", _split, shape[2], inputs, (Stream(BFLOAT16),) * 2, (scheme, side), in_float32=False
    )
    terms = row_kernels.run(op, Tiling(Tier.H), [plane.reshape(-1, shape[2]) for plane in planes])
    return [term.reshape(shape) for term in terms]


def _split(_: Reducer, scheme: Bfloat16Passes, side: int) -> Elementwise:
    return lambda *planes: scheme.split(side, planes)
