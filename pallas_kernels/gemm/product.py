"""The product on one device, by whichever back end the dispatcher picks."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import dispatch
from pallas_kernels.gemm import blocks
from pallas_kernels.gemm.hopper.backend import HOPPER
from pallas_kernels.gemm.hopper.complex import HOPPER_COMPLEX
from pallas_kernels.gemm.mma import MMA
from pallas_kernels.gemm.problem import Matrix, Problem
from pallas_kernels.gemm.request import Call, Explanation, GemmBackend, Request
from pallas_kernels.gemm.tpu import TPU
from pallas_kernels.gemm.xla import XLA
from pallas_kernels.hardware import Device

BACKENDS = HOPPER, MMA, TPU, XLA
COMPLEX_BACKENDS = HOPPER_COMPLEX, XLA  # For two complex operands.

Finish = Callable[[jax.Array], jax.Array]


def gemm(
    a: Matrix,
    b: Matrix,
    out_dtype: np.dtype,
    request: Request,
    device: Device,
    on_mixed_mesh: bool = False,
) -> jax.Array:
    """Returns `a @ b`. The operands have the same rank, and their batch axes broadcast.

    A Gram product is undefined above its diagonal.
    """
    a, b, finish = (a, b, lambda out: out) if on_mixed_mesh else simplify(a, b)
    call = Call(problem_of(a, b, out_dtype, request), request, on_mixed_mesh)
    choice = _choose(call, device)
    out = blocks.zeros(a, b) if call.problem.is_empty else choice.run(call, a, b)
    return finish(out).astype(out_dtype)


def problem_of(a: Matrix, b: Matrix, out_dtype: np.dtype | None, request: Request) -> Problem:
    """Returns the problem of simplified operands. Only a real result is rounded by its back end."""
    if out_dtype is None or out_dtype.kind == "c":
        out_dtype = Problem.of(a, b).sum_dtype
    return dataclasses.replace(Problem.of(a, b, out_dtype), is_gram=request.is_gram)


def explain(call: Call, device: Device) -> Explanation:
    """Says what `gemm` runs on `device`, once the operands are simplified, or raises as it does."""
    choice = _choose(call, device)
    choice.check_platform(device)
    if call.problem.is_empty:
        return Explanation("xla", "There is nothing to multiply.")
    assert isinstance(choice.backend, GemmBackend)
    explanation = choice.backend.explain(call, device)
    return dataclasses.replace(explanation, reason=f"{choice.reason} {explanation.reason}".strip())


def _choose(call: Call, device: Device) -> dispatch.Choice:
    backends = COMPLEX_BACKENDS if call.problem.is_complex else BACKENDS
    named = call.request.named
    # A weight's gradient is as large as the weight, however few rows it multiplied, and a real
    # operand's gradient can be a complex product. The named kernel may not make either.
    is_too_large = named == MMA.name and MMA.obstacle(call, device)
    if call.request.is_derivative and (is_too_large or named not in [b.name for b in backends]):
        named = None
    return dispatch.choose(backends, call, device, named)


def simplify(a: Matrix, b: Matrix) -> tuple[Matrix, Matrix, Finish]:
    """Returns the operands that a back end takes, and a function from their product to `a @ b`.

    A complex operand beside a real one becomes a batch of its two parts.
    """
    problem = Problem.of(a, b)
    if problem.a.is_complex == problem.b.is_complex:
        return _fold_batch(a, b)

    def parts(x: jax.Array) -> jax.Array:
        return jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x[None]

    a, b, unfold = _fold_batch(a.map(parts), b.map(parts))
    return a, b, lambda out: lax.complex(*unfold(out))


def _fold_batch(a: Matrix, b: Matrix) -> tuple[Matrix, Matrix, Finish]:
    """Makes one product of a batch that shares an operand, so that the operand is read once."""
    (*a_batch, m, k), (*b_batch, _, n) = a.shape, b.shape

    def folds(x: Matrix, other_batch: list[int]) -> bool:
        copy_is_cheap = not x.transposed or x.shape[-2] < 128
        return math.prod(x.shape[:-2]) > 1 and math.prod(other_batch) == 1 and copy_is_cheap

    def stack_rows(x: Matrix) -> Matrix:
        shape = *(1 for _ in a_batch), math.prod(x.shape[:-1]), k
        return x.stored(transposed=False).map(lambda plane: plane.reshape(shape))

    if folds(a, b_batch):
        return stack_rows(a), b, lambda out: out.reshape(*a_batch, m, n)
    if folds(b.mT, a_batch):
        return a, stack_rows(b.mT).mT, lambda out: jnp.moveaxis(out.reshape(m, *b_batch, n), 0, -2)
    return a, b, lambda out: out
