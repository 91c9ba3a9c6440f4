"""The MLP: the gate/up product with SwiGLU as its epilogue, then the down product and the norm.

The two products share one gradient rule, because SwiGLU's gradient is the epilogue of the down
product's.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import platforms
from pallas_kernels.transformer import linear, normed_linear, product_launch
from pallas_kernels.transformer.needs import LayerShape, Needs
from pallas_kernels.transformer.operands import Projection, ResidualStream
from pallas_kernels.transformer.plan import LayerKernels
from pallas_kernels.transformer.product_launch import FusedProduct

Arrays = tuple[jax.Array, ...]


def mlp_and_norm(
    kernels: LayerKernels,
    h: ResidualStream,
    gate_up: Projection,
    down: Projection,
    eps: float,
    normed: bool = False,
) -> ResidualStream:
    """Returns the RMSNorm of `swiglu(h.branch @ gate_up.T) @ down.T + h.skip`, (..., hidden).

    `gate_up` is (2 × intermediate, hidden), the gate first, and `down` is (hidden, intermediate).
    If `normed`, `sigmoid(gate) * rms_norm(gate * up)` takes the place of SwiGLU.
    """
    plan, cores = kernels.plan, kernels.device.cores
    if plan.fusion.swiglu is None or normed:
        wide = gate_up(h.branch)
        gated = _divide_by_rms(plan.swiglu(wide), wide, eps) if normed else plan.swiglu(wide)
        return normed_linear.project_and_norm(kernels, gated, down, h.skip, eps)
    swiglu = FusedProduct("swiglu", plan.fusion.swiglu, cores)
    *operands, skip = platforms.vary_alike([h.branch, gate_up.bfloat16(), down.bfloat16(), h.skip])
    if plan.fusion.norm is None:
        y = plan.norm(_mlp(swiglu, *operands), skip, eps)
        return ResidualStream(y, y)
    norm = FusedProduct("rms_norm", plan.fusion.norm, cores, eps)
    return _normed_mlp(swiglu, norm, *operands, skip)


def needs(shape: LayerShape) -> Needs:
    """Those of the gate/up product. The down product's are `normed_linear`'s."""
    rows, hidden, inner = shape.rows, shape.hidden, shape.intermediate
    traffic = [(2 * (rows + 2 * inner) * hidden, 2 * rows * inner)]
    if shape.normed_mlp:
        return Needs("gemm+swiglu", [], "its epilogue has no norm", traffic)
    return Needs("gemm+swiglu", *product_launch.options("swiglu", rows, hidden, inner), traffic)


def _divide_by_rms(gated: jax.Array, wide: jax.Array, eps: float) -> jax.Array:
    """Returns SwiGLU's result over the root mean square of each row of gate · up."""
    gate, up = jnp.split(wide.astype(jnp.float32), 2, axis=-1)
    scale = lax.rsqrt(jnp.mean(jnp.square(gate * up), axis=-1, keepdims=True) + eps)
    return (gated.astype(jnp.float32) * scale).astype(gated.dtype)


class _Saved(NamedTuple):
    """What the gradient reads: the operands, the gate/up product, and SwiGLU's result."""

    x: jax.Array
    gate_up: jax.Array
    down: jax.Array
    wide: jax.Array
    gated: jax.Array


def _gate(swiglu: FusedProduct, x: jax.Array, gate_up: jax.Array) -> jax.Array:
    """Returns SwiGLU's result. The gate/up product never leaves the chip."""
    return product_launch.run(swiglu, (len(gate_up) // 2,), x, gate_up)[0]


def _gate_and_save(swiglu: FusedProduct, *operands: jax.Array) -> _Saved:
    x, gate_up, down = operands
    gated, wide = product_launch.run(swiglu, (len(gate_up) // 2, len(gate_up)), x, gate_up)
    return _Saved(x, gate_up, down, wide, gated)


def _gradients(swiglu: FusedProduct, saved: _Saved, g: jax.Array) -> Arrays:
    """Returns the cotangents of `x`, `gate_up` and `down`, given that of the down product."""
    x, gate_up, down, wide, gated = saved
    backward = swiglu._replace(kind="swiglu_backward")
    (by_wide,) = product_launch.run(backward, (len(gate_up),), g, down.T, wide)
    return *linear.gradients(x, gate_up, by_wide), linear.weight_gradient(gated, g)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mlp(swiglu: FusedProduct, x: jax.Array, gate_up: jax.Array, down: jax.Array) -> jax.Array:
    return jnp.dot(_gate(swiglu, x, gate_up), down.T)


def _mlp_forward(swiglu: FusedProduct, *operands: jax.Array) -> tuple[jax.Array, _Saved]:
    saved = _gate_and_save(swiglu, *operands)
    return jnp.dot(saved.gated, saved.down.T), saved


_mlp.defvjp(_mlp_forward, _gradients)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _normed_mlp(swiglu: FusedProduct, norm: FusedProduct, *operands: jax.Array) -> ResidualStream:
    x, gate_up, down, residual = operands
    return normed_linear.fused(norm, _gate(swiglu, x, gate_up), down, residual)[0]


def _normed_forward(
    swiglu: FusedProduct, norm: FusedProduct, *operands: jax.Array
) -> tuple[ResidualStream, tuple[_Saved, jax.Array, jax.Array]]:
    saved, residual = _gate_and_save(swiglu, *operands[:3]), operands[3]
    stream, scale = normed_linear.fused(norm, saved.gated, saved.down, residual)
    return stream, (saved, stream.branch, scale)


def _normed_backward(
    swiglu: FusedProduct,
    _: FusedProduct,
    kept: tuple[_Saved, jax.Array, jax.Array],
    g: ResidualStream,
) -> Arrays:
    saved, y, scale = kept
    by_h = normed_linear.norm_gradient(y, scale, g)
    return *_gradients(swiglu, saved, by_h), by_h


_normed_mlp.defvjp(_normed_forward, _normed_backward)
