"""XLA's own dots on the decoded values: float arithmetic, or one TF32 pass."""

import dataclasses
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.gemm import blocks
from pallas_kernels.gemm.problem import Matrix, Precision, Problem
from pallas_kernels.gemm.schemes.base import Work, XlaScheme
from pallas_kernels.hardware import AMPERE, H100, Device
from pallas_kernels.tiers import cdiv

_BLOCK_K = 4096  # It bounds the error of one sum, and the size of the decoded copies.
_RUN = 16  # The terms of a matrix-vector product that one thread adds up.


@dataclasses.dataclass(frozen=True)
class FloatArithmetic(XlaScheme):
    """Products and sums in `dtype`. It keeps every contract.

    Attributes:
      dtype: float32, float64, or one of their complex types.
      block_k: The length of K that one dot takes.
    """

    dtype: np.dtype
    block_k: int = _BLOCK_K

    @classmethod
    def of(cls, problem: Problem, precision: Precision, device: Device = H100) -> Self | None:
        # Here the caller's own dot would be the same, and one dot is the fastest.
        is_whole = problem.is_plain and (precision == "highest" or problem.is_complex)
        return cls(problem.sum_dtype, problem.k if is_whole else _BLOCK_K)

    @property
    def name(self) -> str:
        return f"{self.dtype} arithmetic"

    def multiply(self, a: Matrix, b: Matrix, out_dtype: np.dtype) -> jax.Array:
        if not _is_vector(problem := Problem.of(a, b)):
            return blocks.sum_over_k(float_dot, a, b, self.block_k)
        # XLA fuses this with the decoding, which it does not do for a dot.
        x, y = blocks.decode(a, b)
        x, y = x.mT if a.transposed else x, y if b.transposed else y.mT
        terms = x[..., :, None, :] * y[..., None, :, :]
        if problem.is_k_major_matvec or problem.is_plain or not problem.is_short_matvec:
            return terms.sum(-1)
        # XLA would store every term before it sums down the columns. Short runs it does fuse.
        runs = jnp.moveaxis(terms, -1, 0).reshape(-1, math.gcd(problem.k, _RUN), *terms.shape[:-1])
        return lax.optimization_barrier(runs.sum(1)).sum(0)

    def work(self, problem: Problem) -> Work:
        real = np.finfo(self.dtype).dtype.name
        if _is_vector(problem):
            return Work(real, 0, problem.operand_bytes, launches=2)
        return _dots(problem, real, cdiv(problem.k, self.block_k))


@dataclasses.dataclass(frozen=True)
class Tensorfloat32(XlaScheme):
    """What JAX runs by default on a GPU."""

    name = "one TF32 pass"

    @classmethod
    def of(cls, problem: Problem, precision: Precision, device: Device = H100) -> Self | None:
        applies = precision == "tensorfloat32" and not (problem.is_wide or problem.is_bfloat16)
        return (
            cls() if applies and device.capability >= AMPERE and not _is_vector(problem) else None
        )

    def multiply(self, a: Matrix, b: Matrix, out_dtype: np.dtype) -> jax.Array:
        return blocks.dot(*blocks.decode(a, b), a, b, precision="tensorfloat32")

    def work(self, problem: Problem) -> Work:
        work = _dots(problem, "tensorfloat32", 1)
        # On an H200, a complex product takes as long as 7 to 10 real ones.
        return work._replace(passes=7) if problem.is_complex else work


def _dots(problem: Problem, arithmetic: str, count: int) -> Work:
    """Returns the work of `count` dots along K, on copies of the operands that need decoding."""
    itemsize = problem.sum_dtype.itemsize
    copied = [
        problem.batch * size * problem.k * (stored.itemsize + itemsize)
        for stored, size in ((problem.a, problem.m), (problem.b, problem.n))
        if stored.dtypes != (problem.sum_dtype,)
    ]
    passes, launches = 4 if problem.is_complex else 1, count * (1 + len(copied))
    return Work(
        arithmetic, passes, sum(copied), launches, itemsize * (problem.values + problem.outputs)
    )


def float_dot(a: Matrix, b: Matrix) -> jax.Array:
    """Decodes both operands whole, and returns their product in one dot."""
    return blocks.dot(*blocks.decode(a, b), a, b)


def _is_vector(problem: Problem) -> bool:
    return 1 in (problem.m, problem.n) or problem.is_thin
