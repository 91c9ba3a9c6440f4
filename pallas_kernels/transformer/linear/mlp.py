"""The MLP: the gate/up product with SwiGLU as its epilogue, then the down product and the norm.

The two products share one gradient rule, because SwiGLU's gradient is the epilogue of the down
product's.

The normed MLP is SwiGLU times r = 1 / rms(gate ⊙ up), one number a row, which waits until after
the down product. If g is the cotangent of the result, `branch`, then that of the down product is
r · g, and gate ⊙ up gets

    −decay · gate ⊙ up,    decay = r² · Σ(g ⊙ branch) / intermediate

beside what it gets through SwiGLU. The branch is saved for this: it can be far smaller than the
rounding error of the residual sum.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import platforms
from pallas_kernels.transformer.linear import epilogues, launch, plain
from pallas_kernels.transformer.linear import normed as normed_product
from pallas_kernels.transformer.linear.launch import FusedProduct
from pallas_kernels.transformer.needs import LayerShape, Needs
from pallas_kernels.transformer.operands import Projection, ResidualStream
from pallas_kernels.transformer.plan import LayerKernels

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
    if plan.fusion.swiglu is None:
        wide = gate_up(h.branch)
        gated = _times(plan.swiglu(wide), _inverse_rms(wide, eps) if normed else None)
        return normed_product.project_and_norm(kernels, gated, down, h.skip, eps)
    epilogue = epilogues.NORMED_SWIGLU if normed else epilogues.SWIGLU
    swiglu = FusedProduct(epilogue, plan.fusion.swiglu, cores, eps)
    *operands, skip = platforms.vary_alike([h.branch, gate_up.bfloat16(), down.bfloat16(), h.skip])
    if plan.fusion.norm is None:
        y = plan.norm(_mlp(swiglu, *operands), skip, eps)
        return ResidualStream(y, y)
    norm = FusedProduct(epilogues.RMS_NORM, plan.fusion.norm, cores, eps)
    return _mlp_and_norm(swiglu, norm, *operands, skip)


def needs(shape: LayerShape) -> Needs:
    """Returns the needs of the gate/up product. `normed.needs` covers the down product."""
    rows, hidden, inner = shape.rows, shape.hidden, shape.intermediate
    traffic = [(2 * (rows + 2 * inner) * hidden, 2 * rows * inner)]
    return Needs("gemm+swiglu", *launch.options(epilogues.SWIGLU, rows, hidden, inner), traffic)


class _Hidden(NamedTuple):
    """SwiGLU's result, the gate/up product if it is saved, and r if the MLP is normed."""

    gated: jax.Array
    wide: jax.Array | None
    r: jax.Array | None


class _Saved(NamedTuple):
    """What the gradient reads. Only that of a normed MLP reads the `branch`."""

    operands: Arrays
    hidden: _Hidden
    branch: jax.Array | None


def _inverse_rms(wide: jax.Array, eps: float) -> jax.Array:
    gate, up = jnp.split(wide.astype(jnp.float32), 2, axis=-1)
    return lax.rsqrt(jnp.mean(jnp.square(gate * up), axis=-1) + eps)


def _times(x: jax.Array, r: jax.Array | None) -> jax.Array:
    return x if r is None else (x.astype(jnp.float32) * r[..., None]).astype(x.dtype)


def _gate(swiglu: FusedProduct, x: jax.Array, gate_up: jax.Array, saves: bool) -> _Hidden:
    """Unless it `saves`, the gate/up product never leaves the chip."""
    inner = len(gate_up) // 2
    results = launch.run(swiglu, (inner, 2 * inner) if saves else (inner,), x, gate_up)
    r = lax.rsqrt(results[-1] / inner + swiglu.eps) if swiglu.epilogue.by_row else None
    return _Hidden(results[0], results[1] if saves else None, r)


def _gradients(swiglu: FusedProduct, saved: _Saved, g: jax.Array) -> Arrays:
    """Returns the cotangents of `x`, `gate_up` and `down`, given that of the branch."""
    (x, gate_up, down), (gated, wide, r), branch = saved
    decay = None
    if r is not None and branch is not None:
        along = jnp.sum(g.astype(jnp.float32) * branch.astype(jnp.float32), axis=-1)
        g, decay = _times(g, r), r * r * along / gated.shape[-1]
    epilogue = epilogues.SWIGLU_BACKWARD if r is None else epilogues.NORMED_SWIGLU_BACKWARD
    backward = swiglu._replace(epilogue=epilogue)
    (by_wide,) = launch.run(backward, (len(gate_up),), g, down.T, wide, by_row=decay)
    return *plain.gradients(x, gate_up, by_wide), plain.weight_gradient(gated, g)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mlp(swiglu: FusedProduct, *operands: jax.Array) -> jax.Array:
    return _mlp_forward(swiglu, *operands, saves=False)[0]


def _mlp_forward(
    swiglu: FusedProduct, *operands: jax.Array, saves: bool = True
) -> tuple[jax.Array, _Saved]:
    x, gate_up, down = operands
    hidden = _gate(swiglu, x, gate_up, saves)
    branch = _times(jnp.dot(hidden.gated, down.T, precision="default"), hidden.r)
    return branch, _Saved(operands, hidden, branch)


# With `optimize_remat`, the first pass under `jax.checkpoint` writes nothing for the gradient.
_mlp.defvjp(_mlp_forward, _gradients, optimize_remat=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _mlp_and_norm(swiglu: FusedProduct, norm: FusedProduct, *operands: jax.Array) -> ResidualStream:
    return _forward(swiglu, norm, *operands, saves=False)[0]


def _forward(
    swiglu: FusedProduct, norm: FusedProduct, *operands: jax.Array, saves: bool = True
) -> tuple[ResidualStream, tuple[_Saved, jax.Array, jax.Array]]:
    x, gate_up, down, residual = operands
    hidden = _gate(swiglu, x, gate_up, saves)
    widths = (len(down),) * (2 if saves and hidden.r is not None else 1)
    y, *rest, scale = launch.run(norm, widths, hidden.gated, down, residual, by_row=hidden.r)
    return ResidualStream(y, y), (_Saved(operands[:3], hidden, rest[0] if rest else None), y, scale)


def _backward(
    swiglu: FusedProduct,
    _: FusedProduct,
    kept: tuple[_Saved, jax.Array, jax.Array],
    g: ResidualStream,
) -> Arrays:
    saved, y, scale = kept
    by_h = normed_product.norm_gradient(y, scale, g)
    return *_gradients(swiglu, saved, by_h), by_h


_mlp_and_norm.defvjp(_forward, _backward, optimize_remat=True)
