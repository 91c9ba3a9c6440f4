"""The gradient of a fused norm, in one pass. A `RowOp` has no input with one number a row."""

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu.ring import Ref, store_unoptimized
from pallas_kernels.rowwise.hopper import launch_rows, row_layout

GROUP = 4  # The rows of one program, which gives each a warp.


def run(y: jax.Array, scales: jax.Array, by_branch: jax.Array, by_skip: jax.Array) -> jax.Array:
    """Returns the cotangent of the norm's input, (rows, hidden), for whole groups of rows.

    The result `y` and its two cotangents have that shape too, and `scales` is (rows,).
    """
    inputs, out_type = [y, scales, by_branch, by_skip], jax.ShapeDtypeStruct(y.shape, y.dtype)
    return launch_rows("flyte_norm_backward", _kernel, len(y) // GROUP, inputs, [out_type])[0]


def _kernel(normed: Ref, scales: Ref, by_branch: Ref, by_skip: Ref, by_h: Ref) -> None:
    rows, shape = pl.ds(lax.axis_index("program") * GROUP, GROUP), (GROUP, normed.shape[1])
    layout = row_layout(shape, normed.dtype.itemsize)

    def load(ref: Ref) -> jax.Array:
        return plgpu.load(ref.at[rows], layout=layout, optimized=False).astype(jnp.float32)

    def spread(numbers: jax.Array) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(numbers, shape, (0,)), layout)

    scale = plgpu.load(scales.at[rows], layout=layout.reduce(1), optimized=False)
    y, g = load(normed), load(by_branch) + load(by_skip)
    along = jnp.sum(g * y, axis=1) * (1 / shape[1])
    store_unoptimized(by_h.at[rows], ((g - y * spread(along)) * spread(scale)).astype(by_h.dtype))
