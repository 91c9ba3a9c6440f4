"""One, two or three bfloat16 passes: the accuracy of "high" on any data, with no guard.

A value is its nearest bfloat16 plus a residual, which is exact for a flyte24 and gives 17 bits of a
float32. The product of two residuals is left out:

    A·B ≈ a₀·b₀ + (a₀·b₁ + a₁·b₀)
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import bits
from pallas_kernels.gemm import blocks
from pallas_kernels.gemm.hopper.accumulation import Accumulation, Together, Unflushed
from pallas_kernels.gemm.hopper.packing.elementwise import Elementwise
from pallas_kernels.gemm.problem import BFLOAT16, FLOAT32, Matrix, MatrixType, Precision, Problem
from pallas_kernels.gemm.schemes.base import SplitScheme, Work, XlaScheme, spell_passes
from pallas_kernels.hardware import H100, Device
from pallas_kernels.tiers import cdiv

_FLUSH_K = 1024
_CROSS_BLOCK_K = 16_384  # It bounds the size of the terms that XLA stores.


@dataclasses.dataclass(frozen=True)
class Bfloat16Passes(SplitScheme, XlaScheme):
    """The passes that these operands need.

    Attributes:
      has_residual: Whether A, and whether B, is wider than bfloat16.
      xla_flush_k: The length of K that XLA gives to one GEMM of the leading pass.
    """

    has_residual: tuple[bool, bool] = (False, False)
    xla_flush_k: int = _FLUSH_K

    term_dtype = BFLOAT16
    packer = Elementwise()
    pairs_tiles = False

    @classmethod
    def of(cls, problem: Problem, precision: Precision, device: Device = H100) -> Self | None:
        if not problem.is_narrow or precision == "highest" or device.lacks_bfloat16:
            return None
        a, b = problem.a.dtypes, problem.b.dtypes
        # The contract allows a float32 twice the error, which Ampere's tensor cores use up.
        is_relaxed = a == b == (FLOAT32,) and device.accumulates_finely
        return cls((a != (BFLOAT16,), b != (BFLOAT16,)), _FLUSH_K * (1 + is_relaxed))

    @property
    def name(self) -> str:
        return spell_passes(len(self.passes), "bfloat16")

    @property
    def passes(self) -> tuple[tuple[int, int], ...]:
        return ((0, 0),) + ((0, 1),) * self.has_residual[1] + ((1, 0),) * self.has_residual[0]

    @property
    def accumulation(self) -> Accumulation:
        return Unflushed() if len(self.passes) == 1 else Together(flush_k=_FLUSH_K)

    def kept_planes(self, stored: MatrixType) -> int:
        return int(stored.dtypes[0] == BFLOAT16)

    def split(self, side: int, planes: Sequence[jax.Array]) -> bits.Planes:
        nearest = planes[0].astype(jnp.bfloat16)
        if not self.has_residual[side]:
            return (nearest,)
        return nearest, (bits.join(planes) - bits.join([nearest])).astype(jnp.bfloat16)

    def multiply(self, a: Matrix, b: Matrix, out_dtype: np.dtype) -> jax.Array:
        if len(self.passes) == 1:
            # The sums are float32 either way. Rounding them inside the dot saves a pass.
            result = BFLOAT16 if out_dtype == BFLOAT16 else FLOAT32
            return blocks.dot(a.planes[0], b.planes[0], a, b, result)

        # Where results are the larger traffic, the cross terms skip the flushes. Elsewhere, short
        # blocks keep the terms in L2.
        is_large = min(a.shape[-2], b.shape[-1]) >= _FLUSH_K
        block = _CROSS_BLOCK_K if is_large else _FLUSH_K
        return blocks.sum_over_k(self._multiply_block, a, b, block)

    def _multiply_block(self, a: Matrix, b: Matrix) -> jax.Array:
        def dot(a: Matrix, b: Matrix) -> jax.Array:
            return blocks.dot(a.planes[0], b.planes[0], a, b)

        x, y = self.split(0, a.planes), self.split(1, b.planes)
        first, *others = (blocks.dot(x[i], y[j], a, b) for i, j in self.passes[1:])
        cross = blocks.finite_part(sum(others, first))
        leading = Matrix(x[:1], a.transposed), Matrix(y[:1], b.transposed)
        return blocks.sum_over_k(dot, *leading, self.xla_flush_k, initial=cross)

    def work(self, problem: Problem) -> Work:
        passes, flushes = len(self.passes), cdiv(problem.k, _FLUSH_K)
        if passes == 1:
            return Work("bfloat16", 1, problem.operand_bytes, launches=1)
        traffic = problem.operand_bytes + 6 * problem.values + (8 + 2 * flushes) * problem.outputs
        return Work("bfloat16", passes, traffic, launches=5 + 3 * flushes)
