"""A plain product, whose epilogue overlaps the next tile. It makes the packed QKV."""

import functools
import math

import jax
import jax.numpy as jnp

from pallas_kernels import platforms
from pallas_kernels.transformer.linear import epilogues, launch
from pallas_kernels.transformer.linear.launch import FusedProduct
from pallas_kernels.transformer.needs import LayerShape, Needs
from pallas_kernels.transformer.operands import Projection
from pallas_kernels.transformer.plan import LayerKernels

_FILLS_THE_CORES = 128 * 128 * 256  # So many results are a tile for each.


def project(kernels: LayerKernels, x: jax.Array, weight: Projection) -> jax.Array:
    """Returns `x @ weight.T`, (..., outputs), for `x` of shape (..., inputs)."""
    config = kernels.plan.fusion.qkv
    if config is None:
        return weight(x)
    product = FusedProduct(epilogues.PLAIN, config, kernels.device.cores)
    return _fused(product, *platforms.vary_alike([x, weight.bfloat16()]))


def needs(shape: LayerShape) -> Needs:
    rows, hidden = shape.rows, shape.hidden
    traffic = [(2 * (rows + 3 * hidden) * hidden, 2 * rows * 3 * hidden)]
    return Needs("qkv", *launch.options(epilogues.PLAIN, rows, hidden, 3 * hidden), traffic)


def gradients(x: jax.Array, weight: jax.Array, g: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns the cotangents of `x` and `weight`, given that of `x @ weight.T`."""
    return jnp.dot(g, weight, precision="default"), weight_gradient(x, g)


def weight_gradient(x: jax.Array, g: jax.Array) -> jax.Array:
    """Returns (outputs, inputs), from `x`, (..., inputs), and the cotangent `g`, (..., outputs)."""
    rows, inputs, outputs = math.prod(x.shape[:-1]), x.shape[-1], g.shape[-1]
    if (most := min(_FILLS_THE_CORES // (inputs * outputs), 32)) < 8:
        return jnp.einsum(
            "ro,ri->oi", g.reshape(rows, outputs), x.reshape(rows, inputs), precision="default"
        )
    # A small result needs a split sum. XLA would split it too, but would first pad both operands.
    splits = max(n for n in range(1, most + 1) if rows % n == 0)
    parts = (y.reshape(splits, rows // splits, -1) for y in (g, x))
    sums = jnp.einsum(
        "sro,sri->soi", *parts, precision="default", preferred_element_type=jnp.float32
    )
    return sums.sum(axis=0).astype(x.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(product: FusedProduct, x: jax.Array, weight: jax.Array) -> jax.Array:
    return launch.run(product, (len(weight),), x, weight)[0]


_fused.defvjp(
    lambda product, *operands: (_fused(product, *operands), operands),
    lambda _, operands, g: gradients(operands[0], operands[1], g),
)
