"""What the fused products do with their bands, while these are still in registers.

Each sends its result to output 0. If a gradient is wanted, output 1 gets the plain product.
"""

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gemm.pipeline import Bands


def swiglu(bands: Bands) -> None:
    """The gate is part 0, and up is part 1."""
    half = 0.5 * _product(bands, 0)
    silu = half * jnp.tanh(half) + half  # `tanh` is one instruction, and a sigmoid two.
    # Without the barrier the compiler narrows it later, and spills it during the next product.
    silu = lax.optimization_barrier(silu.astype(jnp.bfloat16))
    bands.store(silu * _product(bands, 1).astype(jnp.bfloat16))


def residual_rms_norm(bands: Bands, eps: float) -> None:
    """The peers' tiles make up whole rows, and the addend is the residual."""
    h = _product(bands, 0) + bands.addend(0).astype(jnp.float32)
    scale = lax.rsqrt(bands.sum_rows(h * h) * (1 / bands.schedule.problem.n) + eps)
    bands.store(h * lax.broadcast_in_dim(scale, h.shape, [0]))


def _product(bands: Bands, part: int) -> jax.Array:
    product = bands.product(part)
    if len(bands.outs) > 1:
        bands.store(product, part, output=1)
    return product
