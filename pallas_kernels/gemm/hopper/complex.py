"""The Hopper back end of a product of two complex operands, which is made of real products.

Large ones take Gauss's three, as one batch under one guard:

    real = ar·br − ai·bi        imaginary = (ar + ai)·(br + bi) − ar·br − ai·bi

The third can overflow, or make NaN of an infinity, where the true product does not. The guard
refuses such operands. They then take the four products of the parts, as smaller products do.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import dispatch
from pallas_kernels.gemm.hopper import backend
from pallas_kernels.gemm.hopper.backend import Plan
from pallas_kernels.gemm.problem import FLOAT32, Matrix, MatrixType, product_shape
from pallas_kernels.gemm.request import (
    Call,
    Explanation,
    GemmBackend,
    kernel_drawback,
    kernel_obstacle,
)
from pallas_kernels.gemm.xla import copy_microseconds
from pallas_kernels.hardware import Device


def _real(call: Call, products: int) -> Call:
    """Returns the call of so many real products. "fast" is guarded too, because of overflow."""
    problem, request, _ = call
    a, b = (MatrixType((FLOAT32,), x.k_major) for x in (problem.a, problem.b))
    real = dataclasses.replace(problem, batch=products * problem.batch, a=a, b=b, out_dtype=FLOAT32)
    precision = "high" if request.precision == "fast" else request.precision
    return Call(real, dataclasses.replace(request, precision=precision))


def _plan(call: Call, device: Device) -> Plan:
    """Returns the plan of Gauss's three products if it has a guard, and else that of all four."""
    three = backend.plan(_real(call, 3), device)
    if three.schedule.scheme.guard:
        return three
    return backend.plan(_real(call, 4), device, guarded=False)


def _drawback(call: Call, device: Device) -> str | None:
    problem = call.problem
    # Splitting reads 8 bytes of each value and writes 12, and joining does the reverse.
    copies = copy_microseconds(20 * (problem.values + problem.outputs), launches=3)
    return kernel_drawback(call, device) or backend.loses_to_xla(
        call, device, lambda: _plan(call, device).microseconds + copies
    )


def _explain(call: Call, device: Device) -> Explanation:
    chosen = _plan(call, device)
    is_gauss = chosen.schedule.scheme.guard is not None
    opening = f"It makes {'three' if is_gauss else 'four'} real products."
    fallback = backend.fallback(_real(call, 4), device).name if is_gauss else ""
    return backend.describe(chosen._replace(reason=f"{opening} {chosen.reason}"), fallback)


def _run(call: Call, device: Device, a: Matrix, b: Matrix) -> jax.Array:
    schedule = _plan(call, device).schedule
    if not schedule.scheme.guard:
        a, b = (x.map(lambda z: jnp.stack([z.real, z.imag])) for x in (a, b))
        return _join_four(backend.multiply(schedule, device, *_each_with_each(a, b)))

    # XLA fuses a conjugation into this pass, and a transposed operand stays as it is stored.
    a, b = (x.map(lambda z: jnp.stack([z.real, z.imag, z.real + z.imag])) for x in (a, b))

    def four_products() -> jax.Array:
        fallback = backend.fallback(_real(call, 4), device)
        return _join_four(fallback.multiply(*_each_with_each(a, b)))

    out = backend.multiply_guarded(schedule, device, (a, b), four_products, _join_three)
    return out.reshape(product_shape(a, b)[1:])


def _each_with_each(a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
    """Returns the first two parts of each operand, on batch axes that broadcast to 2 × 2."""
    return a.map(lambda parts: parts[:2, None]), b.map(lambda parts: parts[None, :2])


def _join_three(products: jax.Array) -> jax.Array:
    reals, imaginaries, sums = products
    return lax.complex(reals - imaginaries, sums - reals - imaginaries)


def _join_four(products: jax.Array) -> jax.Array:
    return lax.complex(products[0, 0] - products[1, 1], products[0, 1] + products[1, 0])


HOPPER_COMPLEX = GemmBackend(
    "mosaic_gpu", _run, dispatch.HOPPER, kernel_obstacle, _drawback, explain=_explain
)
