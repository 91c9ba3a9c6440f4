"""The GEMM on a TPU. It has been interpreted and lowered, not timed.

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

from pallas_kernels import bits
from pallas_kernels.fused import tpu as row_kernels
from pallas_kernels.fused.rows import Elementwise, Row, RowOp, Stream
from pallas_kernels.fused.tiling import Tiling
from pallas_kernels.gemm.config import Strategy, packs
from pallas_kernels.gemm.problem import BFLOAT16, Matrix, Problem, broadcast_index
from pallas_kernels.tiers import Tier, round_up

Ref = Any


def gemm(a: Matrix, b: Matrix, strategy: Strategy) -> jax.Array:
    """Returns `a @ b` in float32. The operands have the same rank; batch axes broadcast."""
    problem, batch = Problem.of(a, b), np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    m, k, n = (min(512, round_up(size, 128)) for size in (problem.m, problem.k, problem.n))
    packed = [packs(strategy)[i] and x.terms > 1 for i, x in enumerate((problem.a, problem.b))]
    a_planes, b_planes = _prepare(a, (m, k), packed[0]), _prepare(b, (k, n), packed[1])
    (_, rows, depth), columns = a_planes[0].shape, b_planes[0].shape[2]

    def a_block(matrix: jax.Array, i: jax.Array, _: jax.Array, p: jax.Array) -> Sequence[Any]:
        return broadcast_index(matrix, batch, a.shape[:-2]), i, p

    def b_block(matrix: jax.Array, _: jax.Array, j: jax.Array, p: jax.Array) -> Sequence[Any]:
        return broadcast_index(matrix, batch, b.shape[:-2]), p, j

    in_vmem = functools.partial(pl.BlockSpec, memory_space=pltpu.VMEM)
    with jax.enable_x64(False):
        out = pl.pallas_call(
            functools.partial(_step, packed),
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


def _step(packed: Sequence[bool], a: Sequence[Ref], b: Sequence[Ref], out: Ref) -> None:
    def terms(refs: Sequence[Ref], is_packed: bool) -> Sequence[jax.Array]:
        planes = [ref[...] for ref in refs]
        return planes if is_packed else bits.split(planes)

    @pl.when(pl.program_id(3) == 0)
    def _() -> None:
        out[...] = jnp.zeros_like(out)

    dot = functools.partial(jnp.dot, precision="default", preferred_element_type=jnp.float32)
    out[...] += bits.multiply_terms(dot, *map(terms, (a, b), packed))


def _prepare(x: Matrix, block: tuple[int, int], packs: bool) -> list[jax.Array]:
    """Returns the planes as row-major stacks of whole blocks, packed if that is asked."""
    rows, columns = x.shape[-2:]
    padding = (0, 0), (0, -rows % block[0]), (0, -columns % block[1])
    planes = [jnp.pad(p.reshape(-1, rows, columns), padding) for p in x.stored(False).planes]
    if not packs:
        return planes
    shape = planes[0].shape
    inputs = tuple(Stream(plane.dtype) for plane in planes)
    op = RowOp("pack", _split, shape[2], inputs, (Stream(BFLOAT16),) * 2, in_float32=False)
    terms = row_kernels.run(op, Tiling(Tier.H), [plane.reshape(-1, shape[2]) for plane in planes])
    return [term.reshape(shape) for term in terms]


def _split(_: Row) -> Elementwise:
    return lambda *planes: bits.split(planes)
