"""The product on one device, by whichever back end the dispatcher picks."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import dispatch
from pallas_kernels.gemm import blocks
from pallas_kernels.gemm.hopper.backend import HOPPER
from pallas_kernels.gemm.mma import MMA
from pallas_kernels.gemm.problem import Matrix, Problem
from pallas_kernels.gemm.request import Call, Explanation, GemmBackend, Request
from pallas_kernels.gemm.tpu import TPU
from pallas_kernels.gemm.xla import XLA
from pallas_kernels.hardware import Device

BACKENDS = HOPPER, MMA, TPU, XLA


def gemm(
    a: Matrix,
    b: Matrix,
    out_dtype: np.dtype,
    request: Request,
    device: Device,
    on_mixed_mesh: bool = False,
) -> jax.Array:
    """Returns `a @ b`. The operands have the same rank, and their batch axes broadcast."""
    a, b, unfold = (a, b, lambda out: out) if on_mixed_mesh else fold_batch(a, b)
    call = Call(Problem.of(a, b, out_dtype), request, on_mixed_mesh)
    choice = _choose(call, device)
    if call.problem.is_empty:
        return unfold(blocks.zeros(a, b).astype(out_dtype))
    return unfold(choice.run(call, a, b))


def explain(call: Call, device: Device) -> Explanation:
    """Says what `gemm` runs on `device`, once the batch is folded, or raises as it does."""
    choice = _choose(call, device)
    choice.check_platform(device)
    if call.problem.is_empty:
        return Explanation("xla", "There is nothing to multiply.")
    assert isinstance(choice.backend, GemmBackend)
    explanation = choice.backend.explain(call, device)
    return dataclasses.replace(explanation, reason=f"{choice.reason} {explanation.reason}".strip())


def _choose(call: Call, device: Device) -> dispatch.Choice:
    named = call.request.named
    # The gradient of a weight is as large as the weight, however few rows it multiplied.
    if named == MMA.name and call.request.is_derivative and MMA.obstacle(call, device):
        named = None
    return dispatch.choose(BACKENDS, call, device, named)


def fold_batch(a: Matrix, b: Matrix) -> tuple[Matrix, Matrix, Callable[[jax.Array], jax.Array]]:
    """Makes one product of a batch that shares an operand, so that the operand is read once.

    Returns the new operands, and a function that gives their product the shape of the old one.
    """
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
