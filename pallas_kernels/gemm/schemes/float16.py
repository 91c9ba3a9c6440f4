"""Two float16 passes: near float32, relative to each row's and column's norm. See docs/fast.md.

Rows of A and columns of B are scaled into float16's range. With h() rounding to float16:

    near = h(A)                  far  = h(near + s·(A − near))
    most = h(B·(1 − 1/s))        rest = h(B − most)
    A·B ≈ near·most + far·rest

`most + rest` is almost exactly B, so the two passes hold near·B. And `rest` is roughly B/s, so the
remainder that `far` holds s times adds (A − near)·B.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import bits
from pallas_kernels.gemm import blocks, scaling
from pallas_kernels.gemm.hopper.accumulation import Accumulation, InTurn
from pallas_kernels.gemm.hopper.packing.scaled import Scaled
from pallas_kernels.gemm.problem import BFLOAT16, FLOAT16, FLOAT32, Matrix, Precision, Problem
from pallas_kernels.gemm.schemes.base import SplitScheme, Work, XlaScheme
from pallas_kernels.hardware import AMPERE, H100, Device
from pallas_kernels.tiers import cdiv

# On positive data, Hopper's tensor cores lose 4.7e-6 of a sum of this many float16 products.
_FLUSH_K = 768
_CUT_BITS = 13  # Of float32's mantissa, to leave float16's.


@dataclasses.dataclass(frozen=True)
class Float16Passes(SplitScheme, XlaScheme):
    """`stretch` is s. It trades the rounding of `far` and `rest` against their extra product."""

    stretch: int
    flush_k: int

    term_dtype = FLOAT16
    packer = Scaled()

    @classmethod
    def of(cls, problem: Problem, precision: Precision, device: Device = H100) -> Self | None:
        operands = problem.a.dtypes, problem.b.dtypes
        # With a bfloat16 operand, two bfloat16 passes need no scaling.
        if precision != "fast" or problem.is_wide or (BFLOAT16,) in operands:
            return None
        if device.capability < AMPERE:  # Older GPUs take one float32 dot.
            return None
        # Other GPUs have not been measured, and are taken to lose twice as much.
        flush_k = _FLUSH_K if device.capability == H100.capability else _FLUSH_K // 2
        if (FLOAT32,) in operands:
            return cls(64, 2 * flush_k)  # Its contract allows twice the error.
        return cls(32, flush_k)  # A flyte24 has so few bits that `far` is then exact.

    @property
    def name(self) -> str:
        return "two float16 passes"

    @property
    def passes(self) -> tuple[tuple[int, int], ...]:
        return (0, 0), (1, 1)

    @property
    def accumulation(self) -> Accumulation:
        return InTurn(flush_k=self.flush_k, swings=True)

    def split(self, side: int, planes: Sequence[jax.Array]) -> bits.Planes:
        (x,) = planes
        if side == 0:
            near = _round(x)
            terms = near, near + self.stretch * (x - near)
        else:
            most = _round(x * (1 - 1 / self.stretch))
            terms = most, x - most
        return tuple(term.astype(jnp.float16) for term in terms)

    def multiply(self, a: Matrix, b: Matrix, out_dtype: np.dtype) -> jax.Array:
        rows, columns = _exponents(a), _exponents(b.mT)

        def terms(side: int, x: Matrix, exponents: jax.Array) -> jax.Array:
            """Both terms, side by side along K. The small pass is first, while the sum is small."""
            factors = jnp.expand_dims(scaling.power_of_two(-2 * exponents), x.k_axis)
            leading, small = self.split(side, [bits.join(x.planes) * factors])
            return jnp.concatenate([small, leading], x.k_axis)

        def of_block(a: Matrix, b: Matrix) -> jax.Array:
            return blocks.dot(terms(0, a, rows), terms(1, b.mT, columns), a, b)

        sums = blocks.sum_over_k(of_block, a, b, self.flush_k)
        roots = map(scaling.power_of_two, (rows[..., :, None], columns[..., None, :]))
        return scaling.undo(sums, *roots)

    def work(self, problem: Problem) -> Work:
        flushes = cdiv(problem.k, self.flush_k)
        traffic = 2 * problem.operand_bytes + 4 * problem.values
        traffic += (12 + 2 * flushes) * problem.outputs
        return Work(FLOAT16, 2, traffic, launches=6 + 4 * flushes)


def _round(x: jax.Array) -> jax.Array:
    """Rounds float32 values to float16's precision. XLA would drop a conversion there and back.

    A NaN can become zero here, but the other term keeps it.
    """
    raw = bits.bitcast(x, jnp.int32) + (1 << _CUT_BITS - 1)
    return bits.bitcast(raw & -(1 << _CUT_BITS), jnp.float32)


def _exponents(x: Matrix) -> jax.Array:
    """Returns the scale of each row. A flyte24's first plane is near enough to its values."""
    largest = jnp.max(jnp.abs(bits.join(x.planes[:1])), axis=x.k_axis)
    return scaling.half_exponent(largest, scaling.FLOAT16_TOP)
