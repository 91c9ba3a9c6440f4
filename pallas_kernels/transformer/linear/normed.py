"""A product with the residual sum and the RMSNorm as its epilogue.

With h = x Wᵀ + residual, the result is y = scale · h. Its cotangent g is the sum of those of the
branch and of the skip connection, and

    dh = scale · (g − y · mean(g ⊙ y))
"""

import functools

import jax
import jax.numpy as jnp

from pallas_kernels import platforms
from pallas_kernels.transformer.linear import epilogues, launch, plain
from pallas_kernels.transformer.linear.launch import FusedProduct
from pallas_kernels.transformer.needs import LayerShape, Needs
from pallas_kernels.transformer.operands import Projection, ResidualStream
from pallas_kernels.transformer.plan import LayerKernels

Arrays = tuple[jax.Array, ...]
Normed = tuple[ResidualStream, jax.Array]  # The result, and each row's scale in float32.


def project_and_norm(
    kernels: LayerKernels, x: jax.Array, weight: Projection, residual: jax.Array, eps: float
) -> ResidualStream:
    """Returns the RMSNorm of `x @ weight.T + residual`.

    `x` is (..., inputs). `residual` and the result are (..., hidden).
    """
    config = kernels.plan.fusion.norm
    if config is None:
        y = kernels.plan.norm(weight(x), residual, eps)
        return ResidualStream(y, y)
    product = FusedProduct(epilogues.RMS_NORM, config, kernels.device.cores, eps)
    return fused(product, *platforms.vary_alike([x, weight.bfloat16(), residual]))[0]


def needs(shape: LayerShape) -> Needs:
    """A layer launches it after attention, if it has any, and as the MLP's down product."""
    rows, hidden = shape.rows, shape.hidden
    state = 2 * rows * hidden
    traffic = [(2 * (rows + hidden) * k + state, state) for k in shape.normed_inputs]
    return Needs("gemm+norm", *launch.options(epilogues.RMS_NORM, rows, hidden, hidden), traffic)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def fused(product: FusedProduct, x: jax.Array, weight: jax.Array, residual: jax.Array) -> Normed:
    """Returns the result, and the `stop_gradient` of the scales, which `norm_gradient` reads."""
    y, scale = launch.run(product, (len(weight),), x, weight, residual)
    return ResidualStream(y, y), scale


@jax.jit
def norm_gradient(y: jax.Array, scale: jax.Array, g: ResidualStream) -> jax.Array:
    """Returns dh, (..., hidden), from the result `y`, its rows' scales, (...), and cotangents."""
    # Imported here, because Pallas takes a second to import.
    from pallas_kernels.transformer.linear import norm_gradient_kernel as kernel

    def in_groups(x: jax.Array) -> jax.Array:
        x = x.reshape(scale.size, *x.shape[scale.ndim :])
        return jnp.pad(x, [(0, -len(x) % kernel.GROUP)] + [(0, 0)] * (x.ndim - 1))

    by_h = kernel.run(*map(in_groups, (y, scale, *g)))
    return platforms.vary_alike([by_h[: scale.size].reshape(y.shape)], like=[y])[0]


def _forward(product: FusedProduct, *operands: jax.Array) -> tuple[Normed, Arrays]:
    stream, scale = fused(product, *operands)  # An outer derivative then gets this gradient too.
    return (stream, scale), (*operands[:2], stream.branch, scale)


def _backward(_: FusedProduct, saved: Arrays, cotangents: Normed) -> Arrays:
    x, weight, y, scale = saved
    by_h = norm_gradient(y, scale, cotangents[0])
    return *plain.gradients(x, weight, by_h), by_h


fused.defvjp(_forward, _backward)
