"""The `mma` kernel and its launch. A program is one warpgroup, and makes one tile's sums."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.bits import Planes
from pallas_kernels.gemm.mma import stages
from pallas_kernels.gemm.mma.pipeline import Pipeline, Source
from pallas_kernels.gemm.mma.schedule import MMA_ROWS, Schedule
from pallas_kernels.gemm.mma.stages import Sums
from pallas_kernels.gemm.problem import FLOAT32, Matrix, broadcast_index
from pallas_kernels.gpu import launch, ptx
from pallas_kernels.gpu.ring import Ref
from pallas_kernels.gpu.unaligned import Window
from pallas_kernels.tiers import CHUNK_BYTES, round_up


class Tile(NamedTuple):
    """A program's work: a matrix of the batch, a split of K, and its first row and column."""

    matrix: jax.Array
    split: jax.Array
    row: jax.Array
    column: jax.Array


def gemm(a: Matrix, b: Matrix, schedule: Schedule) -> jax.Array:
    """Returns `a @ b`. The operands have the same rank, and their batch axes broadcast."""
    problem, batches = schedule.problem, (a.shape[:-2], b.shape[:-2])
    a_planes = a.stored(transposed=False).planes
    if schedule.packs_a:
        a_planes = schedule.scheme.split(0, a_planes)
    shape = schedule.splits, problem.batch, problem.m, problem.n
    dtype = problem.out_dtype if schedule.splits == 1 else FLOAT32
    (sums,) = launch.run(
        "flyte_gemm_mma",
        functools.partial(_program, schedule, batches),
        inputs=(_aligned(_stack(a_planes)), _stack(b.planes)),
        outputs=[jax.ShapeDtypeStruct(shape, dtype)],
        scratch=Pipeline(*schedule.scratch),
        programs=schedule.programs,
        warpgroups=1,
    )
    total = sums[0] if schedule.splits == 1 else sums.sum(axis=0)
    return total.astype(problem.out_dtype).reshape(*np.broadcast_shapes(*batches), *shape[2:])


def _stack(planes: Planes) -> Planes:
    """Returns the planes with one batch axis."""
    return tuple(plane.reshape(-1, *plane.shape[-2:]) for plane in planes)


def _aligned(stacks: Planes) -> Planes:
    """Pads rows to whole chunks. A is small, and every warp loads it, so it is worth a copy."""

    def aligned(stack: jax.Array) -> jax.Array:
        columns = stack.shape[-1]
        padding = round_up(columns, CHUNK_BYTES // stack.dtype.itemsize) - columns
        return jnp.pad(stack, ((0, 0), (0, 0), (0, padding)))

    return tuple(map(aligned, stacks))


def _program(
    schedule: Schedule,
    batches: Sequence[Sequence[int]],
    inputs: Sequence[Sequence[Ref]],
    outputs: Sequence[Ref],
    pipeline: Pipeline,
) -> None:
    (a, b), (out,), tile = inputs, outputs, _own_tile(schedule)
    batch = np.broadcast_shapes(*batches)
    a_matrix, b_matrix = (broadcast_index(tile.matrix, batch, own) for own in batches)
    rows = range(0, schedule.block_m, MMA_ROWS)

    def sources(step: jax.Array) -> list[Source | Window]:
        k = (tile.split * schedule.steps + step) * schedule.block_k
        corner = b_matrix, *schedule.problem.b.as_stored(tile.column, k)
        shape = schedule.problem.b.as_stored(schedule.block_n, schedule.block_k)
        of_a = [Source(plane, a_matrix, tile.row, k) for plane in a]
        if schedule.b_is_aligned:
            return [*of_a, *(Source(plane, *corner) for plane in b)]
        return [*of_a, *(Window(plane, corner, shape) for plane in b)]

    def accumulate(blocks: list[Ref], sums: list[Sums]) -> list[Sums]:
        right = stages.b_terms(schedule, blocks[len(a) :])
        return [
            stages.multiply(schedule, part, stages.a_terms(schedule, blocks[: len(a)], row), right)
            for row, part in zip(rows, sums, strict=True)
        ]

    sums = pipeline.run(schedule.steps, sources, accumulate, [Sums.zeros(schedule) for _ in rows])
    for row, part in zip(rows, sums, strict=True):
        matrix, total = out.at[tile.split, tile.matrix], part.total().astype(out.dtype)
        ptx.store_inside(matrix, tile.row + row, tile.column, total, stages.ACC)


def _own_tile(schedule: Schedule) -> Tile:
    _, splits, columns, rows = schedule.grid
    rest, i = launch.divide(lax.axis_index("program"), rows)
    rest, j = launch.divide(rest, columns)
    return Tile(*launch.divide(rest, splits), i * schedule.block_m, j * schedule.block_n)
