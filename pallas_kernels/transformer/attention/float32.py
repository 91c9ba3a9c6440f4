"""A float32 layer's attention, which is that of `pallas_kernels.attention`."""

from typing import get_args

import jax

from pallas_kernels import smem
from pallas_kernels.attention import operation
from pallas_kernels.attention.problem import Inputs, Options
from pallas_kernels.attention.schedule import HEAD_SIZES, Kind, Schedule
from pallas_kernels.gemm.problem import FLOAT32, Matrix
from pallas_kernels.transformer.needs import LayerShape, Needs, Option
from pallas_kernels.transformer.plan import LayerPlan


def attend(plan: LayerPlan, q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Returns softmax(q kᵀ / √size) v. All four are (batch, positions, heads, size)."""
    implementation = plan.implementation if plan.fusion.float32_attention else "xla"
    options = Options(q.shape[-1] ** -0.5, implementation=implementation)
    return operation.attend(Inputs(q, Matrix((k,)), Matrix((v,))), options)


def needs(shape: LayerShape) -> Needs | None:
    """Returns None if the shape has no attention to fuse."""
    if not shape.positions or shape.mixer_intermediate:
        return None
    size, state = shape.hidden // shape.heads, FLOAT32.itemsize * shape.rows * shape.hidden
    traffic = [(3 * state, state)]
    if size not in HEAD_SIZES:
        obstacle = f"a head has {size} features, and the kernels take {HEAD_SIZES}"
        return Needs("attention", [], obstacle, traffic)
    sizes = 1, shape.positions, shape.positions, shape.heads, shape.heads, size
    sweeps = (Schedule(kind, *sizes, (FLOAT32,), (FLOAT32,), False) for kind in get_args(Kind))
    smem_bytes = max(smem.footprint(sweep.scratch) for sweep in sweeps)
    return Needs("attention", [Option(True, "three bfloat16 passes", smem_bytes)], None, traffic)
