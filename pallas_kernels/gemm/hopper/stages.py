"""The stages of one pipeline step: convert and multiply.

A *term* is a 16-bit block that `wgmma` can take. The scheme says how values become terms.
"""

import functools
from collections.abc import Sequence

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp

from pallas_kernels import bits
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gpu.converter import convert
from pallas_kernels.gpu.ring import Index, Ref, window
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.hopper.layouts import WGMMA, WGMMA_SCALARS


def left_views(schedule: Schedule, block: Ref, row: Index, rows: int, k: int) -> list[Ref]:
    """Returns the `rows` × depth part of a left block, as one view for each panel it touches."""
    left = schedule.left.loaded
    parts = window(block, *left.as_stored(row, k), left.as_stored(rows, schedule.tiling.depth))
    return parts if left.k_major else [part.transpose((1, 0)) for part in parts]


def right_view(schedule: Schedule, block: Ref, k: int) -> Ref:
    """Returns the depth × columns part of a right block."""
    right, columns = schedule.right.loaded, schedule.right.block
    (part,) = window(block, *right.as_stored(0, k), right.as_stored(columns, schedule.tiling.depth))
    return part.transpose((1, 0)) if right.k_major else part


def convert_in_registers(
    schedule: Schedule, planes: Sequence[Ref], row: Index, k: int
) -> bits.Planes:
    """Kern, for the left operand: loads a consumer's rows of the planes and splits them."""

    def load(view: Ref) -> jax.Array:
        left = schedule.left
        if (left.loaded.k_major or view.dtype == jnp.bfloat16) and not left.unaligned:
            return plgpu.load(view, layout=WGMMA)
        return plgpu.layout_cast(plgpu.load(view, layout=WGMMA_SCALARS, optimized=False), WGMMA)

    def rows(plane: Ref) -> jax.Array:
        starts = range(0, schedule.tiling.register_block[0], WGMMA_ROWS)
        strips = (left_views(schedule, plane, row + i, WGMMA_ROWS, k) for i in starts)
        return jnp.concatenate([jnp.concatenate(list(map(load, s)), axis=1) for s in strips])

    return schedule.scheme.split(schedule.left.index, [rows(plane) for plane in planes])


def convert_through_smem(schedule: Schedule, planes: Sequence[Ref], made: Sequence[Ref]) -> None:
    """Kern, for the right operand: writes the terms that are not among its planes to `made`."""
    split = functools.partial(schedule.scheme.split, schedule.right.index)
    convert(planes, made, split, schedule.tiling.depth)


def left_terms(schedule: Schedule, planes: Sequence[Ref], row: Index, k: int) -> list[Ref]:
    """Returns a consumer's terms: in place where `wgmma` can read them, and else in registers."""
    rows = schedule.tiling.register_block[0]
    made = convert_in_registers(schedule, planes, row, k) if schedule.left.converts else ()
    in_place = [
        p for p, block in zip(planes, schedule.storage.left_blocks, strict=True) if block.tiled
    ]
    return [*(left_views(schedule, p, row, rows, k)[0] for p in in_place), *made[len(in_place) :]]


def multiply(
    schedule: Schedule,
    leading: Ref,
    cross: Ref,
    left: Sequence[Ref],
    right: Sequence[Ref],
    row: Index,
) -> None:
    """Starts to add one step's passes to a consumer's accumulators."""
    for k in range(0, schedule.config.block_k, schedule.tiling.depth):
        rights = [right_view(schedule, term, k) for term in right]
        lefts = left_terms(schedule, left, row, k)
        for i, j in schedule.passes:
            plgpu.wgmma(leading if i == j == 0 else cross, lefts[i], rights[j])
    if schedule.left.converts:
        plgpu.commit_smem()  # Orders the loads into registers before TMA refills the stage.
