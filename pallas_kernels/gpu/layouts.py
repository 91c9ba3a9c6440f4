"""Ways to spread a block over a warpgroup's registers, for work that needs no tensor core."""

from typing import Any

import jax.experimental.pallas.mosaic_gpu as plgpu


def contiguous_layout(height: int, width: int) -> Any:
    """Returns a layout whose threads take equal runs, in order, of each tile of this size."""
    tile, vector = (height, width), (height * width // 128,)
    if height == 4:  # A warp has one row, and Mosaic allows no tiled axis of length one.
        tiling = plgpu.Tiling((tile, vector))
        return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)
    tiling = plgpu.Tiling((tile, (height // 4, width), vector))
    return plgpu.Layout.TILED(tiling, warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1)


def scalar_layout(width: int) -> Any:
    """Returns the layout for an unaligned block: a value a thread, in tiles of 16 or 32 columns.

    Mosaic loads 32-bit values with `ldmatrix`, which needs aligned rows, wherever the last axis of
    lanes has four or more. So this one has two.
    """
    rows = () if width == 32 else ((2, width),)  # A warp's, if it has more than one.
    tiling = plgpu.Tiling(((128 // width, width), *rows, (2,), (1,)))
    warps, lanes = (-6, (-4, -3, -2)) if rows else (-4, (-3, -2))
    return plgpu.Layout.TILED(tiling, warp_dims=(warps,), lane_dims=lanes, vector_dim=-1)
