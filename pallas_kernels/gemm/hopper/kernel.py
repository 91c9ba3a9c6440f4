"""The launch of the Hopper GEMM: operands that it can copy, and where their blocks lie."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.bits import Planes
from pallas_kernels.gemm.hopper import pipeline, scaled_pack
from pallas_kernels.gemm.hopper.epilogue import Epilogue, WarpgroupTile, WorkTile
from pallas_kernels.gemm.hopper.pack import pack
from pallas_kernels.gemm.hopper.schedule import Schedule, Side
from pallas_kernels.gemm.hopper.strips import Strips
from pallas_kernels.gemm.problem import Matrix, Operand, broadcast_index
from pallas_kernels.gpu import launch
from pallas_kernels.gpu.ring import Index, block_spec


def gemm(a: Matrix, b: Matrix, schedule: Schedule, cores: int) -> jax.Array:
    """Returns `a @ b`. The operands have the same rank, and their batch axes broadcast."""
    problem, batch = schedule.problem, np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    name = f"flyte_gemm_{schedule.config.strategy}"
    shape = schedule.splits * problem.batch, problem.m, schedule.out_columns
    as_it_is = Epilogue(name, [jax.ShapeDtypeStruct(shape, schedule.out_dtype)], WarpgroupTile.cut)
    (out,) = run(a, b, schedule, cores, as_it_is)
    partial_sums = out[..., : problem.n].reshape(-1, *batch, problem.m, problem.n)
    total = partial_sums[0] if schedule.splits == 1 else partial_sums.sum(axis=0)
    return total.astype(problem.out_dtype)


def run(
    a: Matrix,
    b: Matrix,
    schedule: Schedule,
    cores: int,
    epilogue: Epilogue,
    *side_inputs: jax.Array,
) -> list[jax.Array]:
    """Returns what `epilogue` makes of `a @ b`, as stacks of matrices."""
    config = schedule.config
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = (b.mT, a) if config.swap else (a, b.mT)
    (lefts, rights), roots = _prepare(schedule, (left, right), batch, cores)
    down, across = schedule.cluster
    to_left = _index_map(schedule.left, left.shape[:-2], batch, lambda tile: tile.i)
    specs = [block_spec(block, to_left, shared=across > 1) for block in schedule.left_blocks]
    for part in range(schedule.parts):
        column = functools.partial(_column_in_part, part * schedule.grid[1] * across)
        to_right = _index_map(schedule.right, right.shape[:-2], batch, column)
        specs += [block_spec(block, to_right, shared=down > 1) for block in schedule.right_blocks]
    fewest = launch.fewest_programs(schedule.tiles, cores // schedule.cluster_size)
    return launch.run(
        epilogue.name,
        functools.partial(pipeline.kernel, schedule, epilogue, specs),
        inputs=pipeline.Inputs(
            lefts + rights * schedule.parts, roots, side_inputs, epilogue.by_row
        ),
        outputs=epilogue.outputs,
        scratch=pipeline.Scratch.types(schedule),
        programs=fewest if config.persistent else schedule.tiles,
        warpgroups=schedule.warpgroups,
        cluster_size=schedule.cluster_size,
    )


def _prepare(
    schedule: Schedule, operands: Sequence[Matrix], batch: Sequence[int], cores: int
) -> tuple[list[Planes], list[jax.Array]]:
    """Returns the planes that the kernel loads for the left and the right operand.

    If the scheme scales, it also returns the roots of their scales, for each matrix of `batch`.
    """
    sides = schedule.left, schedule.right
    stacks = list(map(_aligned_stack, operands, sides, schedule.padded_shapes))
    splits = [functools.partial(schedule.scheme.split, side.index) for side in sides]
    if not schedule.scheme.is_scaled:
        each = zip(stacks, sides, splits, schedule.pads, strict=True)
        return list(itertools.starmap(_unscaled, each)), []

    def strips(stack: Planes, side: Side) -> Strips:
        operand = Operand(tuple(plane.dtype for plane in stack), side.operand.k_major)
        return Strips.of(len(stack[0]), side.size, schedule.problem.k, operand, cores)

    def for_each_product(roots: jax.Array, x: Matrix) -> jax.Array:
        roots = jnp.broadcast_to(roots.reshape(*x.shape[:-2], -1), (*batch, roots.shape[1]))
        return roots.reshape(math.prod(batch), -1)

    jobs = list(map(scaled_pack.Job, map(strips, stacks, sides), splits))
    terms, roots = zip(*scaled_pack.pack(jobs, stacks), strict=True)
    return [(stack,) for stack in terms], list(map(for_each_product, roots, operands))


def _unscaled(stack: Planes, side: Side, split: scaled_pack.Split, is_padded: bool) -> Planes:
    """Returns the terms of an operand that is packed, and the planes of any other."""
    if not side.packs:
        return stack
    # XLA pads and splits in one pass, where the pack kernel would have to read a padded copy.
    return split(stack) if is_padded else pack(stack, split)


def _aligned_stack(x: Matrix, side: Side, padded: tuple[int, int]) -> Planes:
    """Returns the planes in the order that `side` wants, with one batch axis, padded for TMA."""
    x = x.stored(transposed=not side.operand.k_major)
    *_, rows, columns = x.planes[0].shape
    stack = tuple(plane.reshape(-1, rows, columns) for plane in x.planes)
    if padded == (rows, columns):
        return stack
    padding = (0, 0), (0, padded[0] - rows), (0, padded[1] - columns)
    return tuple(jnp.pad(plane, padding) for plane in stack)


def _column_in_part(first: int, tile: WorkTile) -> jax.Array:
    return first + tile.j


def _index_map(
    side: Side,
    own_batch: Sequence[int],
    batch: Sequence[int],
    outer: Callable[[WorkTile], jax.Array],
) -> Callable[..., tuple[Index, ...]]:
    def index_map(tile: WorkTile, k: Index, term: jax.Array | None) -> tuple[Index, ...]:
        matrix = broadcast_index(tile.matrix, batch, own_batch)
        if term is not None:  # The terms are one stack.
            matrix += term * math.prod(own_batch)
        return matrix, *side.operand.as_stored(outer(tile), k)

    return index_map
