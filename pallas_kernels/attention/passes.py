"""The two products of attention on a tile, each in up to three bfloat16 passes.

Each product starts a new accumulator, and its caller adds up the steps. So the tensor cores'
truncation does not grow with the length of a sequence.
"""

from collections.abc import Sequence

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp

from pallas_kernels.attention.schedule import count_terms
from pallas_kernels.bits import Planes
from pallas_kernels.gemm.schemes.bfloat16 import Bfloat16Passes
from pallas_kernels.gpu.ring import Ref
from pallas_kernels.hopper import WGMMA_ROWS

Terms = Sequence[Ref]  # Each is (rows, head size), in SMEM.

_WIDEST = 64  # The columns of one accumulator.


def split(planes: Sequence[jax.Array]) -> Planes:
    has_residual = count_terms(tuple(plane.dtype for plane in planes)) > 1
    return Bfloat16Passes((has_residual, False)).split(0, planes)


def scores(own: Terms, streamed: Terms) -> jax.Array:
    """Returns `own @ streamed.T`."""
    return _multiply(own, [term.transpose((1, 0)) for term in streamed])


def add_mix(sums: jax.Array, weights: jax.Array, streamed: Terms) -> jax.Array:
    """Returns `sums + weights @ streamed`, for float32 weights."""
    terms, width = split([weights]), min(sums.shape[1], _WIDEST)

    def part(start: int) -> jax.Array:
        columns = [term.at[:, pl.ds(start, width)] for term in streamed]
        return sums[:, start : start + width] + _multiply(terms, columns)

    return jnp.concatenate(list(map(part, range(0, sums.shape[1], width))), axis=1)


def _multiply(left: Sequence[jax.Array | Ref], right: Terms) -> jax.Array:
    def accumulate(sums: Ref) -> jax.Array:
        # The small passes go first, while the sums are small too.
        for i, j in (0, 1), (1, 0), (0, 0):
            if i < len(left) and j < len(right):
                plgpu.wgmma(sums, left[i], right[j])
        return sums[...]

    return pl.run_scoped(accumulate, plgpu.ACC((WGMMA_ROWS, right[0].shape[1]), jnp.float32))
