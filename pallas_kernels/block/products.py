"""Products with SwiGLU, or with residual + RMSNorm, as the epilogue of the GEMM.

For a gradient the kernel also stores the plain product, which the row kernels then work back from.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import hardware, launch
from pallas_kernels.fused import dispatch, rms_norm, swiglu
from pallas_kernels.fused.tiling import Tiling
from pallas_kernels.gemm.config import Config
from pallas_kernels.gemm.problem import BFLOAT16, Matrix, Operand, Problem
from pallas_kernels.gemm.schedule import Schedule
from pallas_kernels.tiers import round_up

Kind = Literal["swiglu", "rms_norm"]

_NORM_WIDTHS = 128, 256, 512  # A row is one tile, or those of two peers.


@dataclasses.dataclass(frozen=True)
class FusedProduct:
    """`x @ weight.T` and its epilogue.

    Attributes:
      kind: Which epilogue.
      config: The GEMM's blocks and stages.
      tiling: That of the row kernel which differentiates the epilogue.
      eps: The norm's.
    """

    kind: Kind
    config: Config
    tiling: Tiling
    eps: float = 0.0

    def __call__(self, x: jax.Array, weight: jax.Array, *residual: jax.Array) -> jax.Array:
        """All are bfloat16, and the weight is stored (out, in). Only the norm takes a residual."""
        if self.config not in ladder(self.kind, len(weight)):
            raise ValueError(
                f"Got a weight of shape {weight.shape}, and a {self.kind} that is fused in "
                f"tiles of {self.config.block_n} columns. Make the plan for this model."
            )
        return _fused(self, *launch.vary_alike([x, weight, *residual]))


def schedule(kind: Kind, config: Config, rows: int, inputs: int, outputs: int) -> Schedule:
    operand = Operand((BFLOAT16,), k_major=True)
    problem = Problem(1, round_up(rows, 8), inputs, outputs, operand, operand, BFLOAT16)
    plain = Schedule.of(problem, config)
    if kind == "swiglu":
        return dataclasses.replace(plain, parts=2, backwards=True)
    return dataclasses.replace(plain, peers=outputs // config.block_n, has_addend=True)


def result_width(kind: Kind, outputs: int) -> int:
    return outputs // 2 if kind == "swiglu" else outputs


def obstacle(kind: Kind, outputs: int) -> str | None:
    """Says why no config can fuse a product with so many outputs, if none can."""
    width = result_width(kind, outputs)
    if kind == "rms_norm" and width not in _NORM_WIDTHS:
        return f"a row has {width:,} columns, and two programs can hold 128, 256 or 512"
    if width % 64:
        return f"a row has {width:,} columns, and tiles need a multiple of 64"
    return None


def ladder(kind: Kind, outputs: int) -> Iterator[Config]:
    """Yields the preferred config, then its spills: fewer stages, then a smaller block."""
    columns = math.gcd(result_width(kind, outputs), 256)
    for rows in () if obstacle(kind, outputs) else (128, 64):
        for stages in 4, 3, 2:
            yield Config("kern_a_kern_b", rows, columns, 64, stages)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    op: FusedProduct, keeps_product: bool, x: jax.Array, weight: jax.Array, *residual: jax.Array
) -> list[jax.Array]:
    # Imported here, because Pallas takes a second to import.
    from pallas_kernels.block import epilogues
    from pallas_kernels.gemm import hopper, pipeline

    leading, (outputs, inputs) = x.shape[:-1], weight.shape
    rows = math.prod(leading)
    plan = schedule(op.kind, op.config, rows, inputs, outputs)

    def as_stack(array: jax.Array) -> jax.Array:
        return jnp.pad(array.reshape(1, rows, -1), [(0, 0), (0, plan.problem.m - rows), (0, 0)])

    norm = functools.partial(epilogues.residual_rms_norm, eps=op.eps)
    finish = epilogues.swiglu if op.kind == "swiglu" else norm
    widths = (result_width(op.kind, outputs), outputs)[: 1 + keeps_product]
    results = hopper.run(
        Matrix((as_stack(x),)),
        Matrix((weight[None],), transposed=True),
        plan,
        hardware.count_cores(),
        pipeline.Epilogue(f"flyte_gemm_{op.kind}", finish, widths),
        *map(as_stack, residual),
    )
    return launch.vary_alike([y[0, :rows].reshape(*leading, -1) for y in results], like=[x])


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(op: FusedProduct, *operands: jax.Array) -> jax.Array:
    return _run(op, False, *operands)[0]


def _forward(op: FusedProduct, *operands: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
    result, product = _run(op, True, *operands)
    return result, (product, *operands)


def _backward(
    op: FusedProduct, saved: tuple[jax.Array, ...], g: jax.Array
) -> tuple[jax.Array, ...]:
    product, x, weight, *residual = saved
    if op.kind == "swiglu":
        _, row_op = swiglu.operations(g.shape[-1], BFLOAT16)
    else:
        _, row_op = rms_norm.operations(g.shape[-1], BFLOAT16, op.eps)
    (g,) = dispatch.apply(row_op, dispatch.Route("mosaic_gpu", op.tiling), product, *residual, g)
    leading = tuple(range(x.ndim - 1))
    by_weight = lax.dot_general(g, x, ((leading, leading), ((), ())))
    return jnp.dot(g, weight), by_weight, *[g] * len(residual)


_fused.defvjp(_forward, _backward)
