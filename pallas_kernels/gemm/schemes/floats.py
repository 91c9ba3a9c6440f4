"""Ordinary float32 or float64 arithmetic on the decoded values."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.gemm import blocks
from pallas_kernels.gemm.problem import Matrix, Precision, Problem
from pallas_kernels.gemm.schemes.base import Work, XlaScheme
from pallas_kernels.hardware import H100, Device
from pallas_kernels.tiers import cdiv

_BLOCK_K = 4096  # It bounds the error of one sum, and the size of the decoded copies.


@dataclasses.dataclass(frozen=True)
class FloatArithmetic(XlaScheme):
    """`dtype` is that of the products and the sums."""

    dtype: np.dtype

    @classmethod
    def of(cls, problem: Problem, precision: Precision, device: Device = H100) -> Self | None:
        return cls(problem.sum_dtype)  # It keeps every contract.

    @property
    def name(self) -> str:
        return f"{self.dtype} arithmetic"

    def multiply(self, a: Matrix, b: Matrix, out_dtype: np.dtype) -> jax.Array:
        if not _is_vector(Problem.of(a, b)):
            return blocks.sum_over_k(float_dot, a, b, _BLOCK_K)
        # XLA fuses this with the decoding, which it does not do for a dot.
        x, y = blocks.decode(a, b)
        x, y = x.mT if a.transposed else x, y if b.transposed else y.mT
        return jnp.sum(x[..., :, None, :] * y[..., None, :, :], axis=-1)

    def work(self, problem: Problem) -> Work:
        if _is_vector(problem):
            return Work(self.dtype, 0, problem.operand_bytes, launches=2)
        copies = 2 * self.dtype.itemsize * problem.values
        return Work(self.dtype, 1, problem.operand_bytes + copies, 3 * cdiv(problem.k, _BLOCK_K))


def float_dot(a: Matrix, b: Matrix) -> jax.Array:
    """Decodes both operands whole, and returns their product in one dot."""
    return blocks.dot(*blocks.decode(a, b), a, b)


def _is_vector(problem: Problem) -> bool:
    return 1 in (problem.m, problem.n) or problem.is_thin
