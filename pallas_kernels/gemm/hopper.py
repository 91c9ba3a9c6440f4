"""The launch of the Hopper GEMM: operands that TMA can copy, and where their blocks lie."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import program
from pallas_kernels.gemm import pipeline
from pallas_kernels.gemm.pack import pack
from pallas_kernels.gemm.pipeline import Bands, Epilogue, Tile
from pallas_kernels.gemm.problem import Matrix, broadcast_index
from pallas_kernels.gemm.schedule import Schedule, Side
from pallas_kernels.ring import Index, block_spec


def gemm(a: Matrix, b: Matrix, schedule: Schedule, cores: int) -> jax.Array:
    """Returns `a @ b`. The operands have the same rank, and their batch axes broadcast."""
    problem, batch = schedule.problem, np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    name = f"flyte_gemm_{schedule.config.strategy}"
    (out,) = run(a, b, schedule, cores, Epilogue(name, _store_product, (schedule.out_columns,)))
    partial_sums = out[..., : problem.n].reshape(-1, *batch, problem.m, problem.n)
    total = partial_sums[0] if schedule.splits == 1 else partial_sums.sum(axis=0)
    return total.astype(problem.out_dtype)


def run(
    a: Matrix, b: Matrix, schedule: Schedule, cores: int, epilogue: Epilogue, *addends: jax.Array
) -> list[jax.Array]:
    """Returns what `epilogue` makes of `a @ b`, as stacks of matrices."""
    problem, config = schedule.problem, schedule.config
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = (b.mT, a) if config.swap else (a, b.mT)
    planes = (
        *_prepare(left, schedule.left, schedule.padded_shapes[0]),
        *_prepare(right, schedule.right, schedule.padded_shapes[1]),
    )
    to_left = _index_map(schedule.left, left.shape[:-2], batch, lambda tile: tile.i)
    to_right = _index_map(schedule.right, right.shape[:-2], batch, lambda tile: tile.j)
    specs = (
        *(block_spec(block, to_left, schedule.peers > 1) for block in schedule.left_blocks),
        *(block_spec(block, to_right) for block in schedule.right_blocks),
    )
    fewest = program.fewest(schedule.tiles, cores // schedule.peers)
    stack = schedule.splits * problem.batch, problem.m
    return program.run(
        epilogue.name,
        functools.partial(pipeline.kernel, schedule, epilogue, specs),
        inputs=(planes, addends),
        outputs=[jax.ShapeDtypeStruct((*stack, n), schedule.out_dtype) for n in epilogue.widths],
        scratch=pipeline.Scratch.types(schedule),
        programs=fewest if config.persistent else schedule.tiles,
        warpgroups=schedule.warpgroups,
        peers=schedule.peers,
    )


def _store_product(bands: Bands) -> None:
    bands.store(bands.product(0))


def _prepare(x: Matrix, side: Side, padded: tuple[int, int]) -> tuple[jax.Array, ...]:
    """Returns the planes that the kernel loads: one batch axis, aligned for TMA, and packed."""
    x = x.stored(transposed=not side.operand.k_major)
    *_, rows, columns = x.planes[0].shape
    padding = (0, 0), (0, padded[0] - rows), (0, padded[1] - columns)
    x = x.map(lambda plane: jnp.pad(plane.reshape(-1, rows, columns), padding))
    return pack(x.planes) if side.packs else x.planes


def _index_map(
    side: Side, own_batch: Sequence[int], batch: Sequence[int], outer: Callable[[Tile], jax.Array]
) -> Callable[[Tile, Index], tuple[Index, ...]]:
    def index_map(tile: Tile, k: Index) -> tuple[Index, ...]:
        return broadcast_index(tile.matrix, batch, own_batch), *side.as_stored(outer(tile), k)

    return index_map
