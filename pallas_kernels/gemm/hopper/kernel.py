"""The two steps of a product on Hopper: `pack` its operands, then `gemm` them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.bits import Planes
from pallas_kernels.gemm.hopper import pipeline
from pallas_kernels.gemm.hopper.epilogue import Epilogue, WarpgroupTile, WorkTile
from pallas_kernels.gemm.hopper.packing.base import Job, Packed
from pallas_kernels.gemm.hopper.route import Route
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.problem import Matrix, broadcast_index
from pallas_kernels.gpu import launch
from pallas_kernels.gpu.ring import Index, block_spec
from pallas_kernels.tiers import Block


def pack(
    a: Matrix | Packed, b: Matrix | Packed, schedule: Schedule, cores: int
) -> tuple[Packed, Packed]:
    """Returns A and B as the GEMM loads them. One that is `Packed` already is passed on.

    An operand that the GEMM converts itself keeps its planes, and is only padded if it must be.
    """
    operands, jobs, once = [a, b], [], schedule.packs_once
    routes = schedule.left, schedule.right
    for route, shape in zip(routes, schedule.storage.padded_shapes, strict=True):
        if isinstance(x := operands[route.index], Packed) or (once and route.index):
            continue
        stack = _aligned_stack(x.mT if route.index else x, route, shape)
        operands[route.index] = Packed(stack, x.shape[:-2])
        if route.packs:
            split = functools.partial(schedule.scheme.split, route.index)
            jobs.append(Job(route, stack, x.shape[:-2], split))
    if jobs:
        results = schedule.scheme.packer.pack(jobs, schedule.problem.k, cores)
        for job, packed in zip(jobs, results, strict=True):
            operands[job.route.index] = packed
    a, b = operands[0], operands[0 if once else 1]
    assert isinstance(a, Packed)
    assert isinstance(b, Packed)
    return a, b


def gemm(a: Matrix | Packed, b: Matrix | Packed, schedule: Schedule, cores: int) -> jax.Array:
    """Returns `a @ b`. The operands have the same rank, and their batch axes broadcast.

    A Gram product is undefined above its diagonal.
    """
    a, b = pack(a, b, schedule, cores)
    problem, storage, splits = schedule.problem, schedule.storage, schedule.tiling.splits
    shape = splits * problem.batch, problem.m, storage.out_columns
    outputs = [jax.ShapeDtypeStruct(shape, storage.out_dtype)]
    as_it_is = Epilogue(f"flyte_gemm_{schedule.config.strategy}", outputs, WarpgroupTile.cut)
    (out,) = run(a, b, schedule, cores, as_it_is)
    batch = np.broadcast_shapes(a.batch, b.batch)
    partial_sums = out[..., : problem.n].reshape(-1, *batch, problem.m, problem.n)
    total = partial_sums[0] if splits == 1 else partial_sums.sum(axis=0)
    return total.astype(problem.out_dtype)


def run(
    a: Packed,
    b: Packed,
    schedule: Schedule,
    cores: int,
    epilogue: Epilogue,
    *side_inputs: jax.Array,
    window: jax.Array | None = None,
) -> list[jax.Array]:
    """Returns what `epilogue` makes of `a @ b`, or of a `window` of it, as stacks of matrices."""
    tiling, storage, (down, across) = schedule.tiling, schedule.storage, schedule.cluster
    batch = np.broadcast_shapes(a.batch, b.batch)
    left, right = (b, a) if schedule.config.swap else (a, b)
    loads = _loads(left, schedule.left, storage.left_blocks, batch, lambda t: t.i, across > 1)
    for part in range(schedule.needs.parts):
        column = functools.partial(_column_in_part, part * tiling.grid[1] * across)
        loads += _loads(right, schedule.right, storage.right_blocks, batch, column, down > 1)
    planes, specs = zip(*loads, strict=True)
    roots = [
        _for_each_product(x.roots, x.batch, batch) for x in (left, right) if x.roots is not None
    ]
    fewest = launch.fewest_programs(tiling.tiles, cores // tiling.cluster_size)
    return launch.run(
        epilogue.name,
        functools.partial(pipeline.kernel, schedule, epilogue, specs),
        inputs=pipeline.Inputs(planes, roots, side_inputs, epilogue.by_row, window),
        outputs=epilogue.outputs,
        scratch=storage.scratch,
        programs=fewest if schedule.config.persistent else tiling.tiles,
        warpgroups=schedule.launch.warpgroups,
        cluster_size=tiling.cluster_size,
    )


def _aligned_stack(x: Matrix, route: Route, padded: tuple[int, int]) -> Planes:
    """Returns the planes in the order that `route` wants, with one batch axis, padded for TMA."""
    x = x.stored(transposed=not route.loaded.k_major)
    *_, rows, columns = x.planes[0].shape
    stack = tuple(plane.reshape(-1, rows, columns) for plane in x.planes)
    if padded == (rows, columns):
        return stack
    padding = (0, 0), (0, padded[0] - rows), (0, padded[1] - columns)
    return tuple(jnp.pad(plane, padding) for plane in stack)


def _loads(
    x: Packed,
    route: Route,
    blocks: Sequence[Block],
    batch: Sequence[int],
    outer: Callable[[WorkTile], jax.Array],
    shared: bool,
) -> list[tuple[jax.Array, Any]]:
    """Returns the stack and the block spec from which a step fills each of the `blocks` of `x`."""

    def index_map(own_term: int, tile: WorkTile, k: Index, term: Index | None) -> tuple[Index, ...]:
        matrix = broadcast_index(tile.matrix, batch, x.batch)
        if term is not None or own_term:
            matrix += (own_term if term is None else term) * math.prod(x.batch)
        return matrix, *route.loaded.as_stored(outer(tile), k)

    def load(i: int, block: Block) -> tuple[jax.Array, Any]:
        stack, own_term = (x.planes[0], i) if len(x.planes) == 1 else (x.planes[i], 0)
        return stack, block_spec(block, functools.partial(index_map, own_term), shared)

    return [load(i, block) for i, block in enumerate(blocks)]


def _column_in_part(first: int, tile: WorkTile) -> jax.Array:
    return first + tile.j


def _for_each_product(roots: jax.Array, own: Sequence[int], batch: Sequence[int]) -> jax.Array:
    """Repeats the `roots` of an operand, whose batch shape is `own`, for each matrix of `batch`."""
    roots = jnp.broadcast_to(roots.reshape(*own, -1), (*batch, roots.shape[1]))
    return roots.reshape(math.prod(batch), -1)
