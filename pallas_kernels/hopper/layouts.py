"""How the values that `wgmma` takes and gives are spread over a warpgroup's registers."""

import jax.experimental.pallas.mosaic_gpu as plgpu

WGMMA = plgpu.Layout.WGMMA

# The same elements in the same threads, loaded one at a time. That transposes types for which the
# hardware has no transposing load, and is faster than exchanging them between threads. It also
# serves rows that start anywhere.
WGMMA_SCALARS = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))),
    warp_dims=(-8,),
    lane_dims=(-4, -3),
    vector_dim=-1,
)
