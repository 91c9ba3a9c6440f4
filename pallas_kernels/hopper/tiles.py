"""Tiles of 64 rows in the registers of a warpgroup, as `wgmma` makes them."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gpu.ring import Ref
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.hopper.layouts import WGMMA

ROWS, COLUMNS = 0, 1

T = TypeVar("T")


def load_vector(vector: Ref, axis: int) -> jax.Array:
    """Loads a number for each of a tile's `ROWS` or `COLUMNS`."""
    return plgpu.load(vector, layout=WGMMA.reduce(1 - axis), optimized=False)


def spread(vector: jax.Array, columns: int = WGMMA_ROWS, axis: int = ROWS) -> jax.Array:
    """Returns a tile that repeats a number for each of its `ROWS` or `COLUMNS`."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (WGMMA_ROWS, columns), [axis]), WGMMA)


def zeros(columns: int = WGMMA_ROWS, dtype: jax.typing.DTypeLike = jnp.float32) -> jax.Array:
    return plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, columns), dtype), WGMMA)


def indices(columns: int, axis: int) -> jax.Array:
    """Returns a tile that holds the number of each of its `ROWS` or `COLUMNS`."""
    return plgpu.broadcasted_iota(jnp.int32, (WGMMA_ROWS, columns), axis, layout=WGMMA)


def with_sums(body: Callable[..., T], *initial: jax.Array) -> T:
    """Returns what `body` does, given accumulators that start from each of `initial`.

    An accumulator has to start from something, so adding an offset in this way is free.
    """

    def start(*sums: Ref) -> T:
        for each, value in zip(sums, initial, strict=True):
            each[...] = value
        return body(*sums)

    shapes = ((len(value), value.shape[1]) for value in initial)
    return pl.run_scoped(start, *(plgpu.ACC(shape, jnp.float32) for shape in shapes))
