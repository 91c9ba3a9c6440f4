"""Rotary position embedding on 64 rows of a head. Features j and j + half share a thread."""

from collections.abc import Sequence

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp

from pallas_kernels.gpu.ring import Index, Ref
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.hopper.layouts import WGMMA
from pallas_kernels.transformer.attention.schedule import HEAD_SIZE

Angles = Sequence[jax.Array]  # Cosines and sines.

_HALF = HEAD_SIZE // 2


def load_angles(table: Ref | None, position: Index) -> Angles | None:
    """Returns the cosines and sines, each (64, half), of the rows from `position` on, or None."""
    if table is None:
        return None

    def strip(*index: int) -> jax.Array:
        view = table.at[*index, pl.ds(position, WGMMA_ROWS)]
        return plgpu.load(view, layout=WGMMA, optimized=False)

    return [jnp.concatenate([strip(i, j) for j in range(table.shape[1])], axis=1) for i in (0, 1)]


def rotate(x: jax.Array, angles: Angles | None, back: bool = False) -> jax.Array:
    """Returns a float32 `x`, (64, head size), rotated by `angles`, or `back` by them."""
    if angles is None:
        return x
    cos, sin = (part.astype(jnp.float32) for part in angles)
    sin = -sin if back else sin
    a, b = x[:, :_HALF], x[:, _HALF:]
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=1)
