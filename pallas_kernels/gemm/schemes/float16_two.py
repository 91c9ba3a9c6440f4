"""Two float16 passes: "high" where the guard accepts the operands, and "fast" with no guard.

Rows of A and columns of B are scaled into float16's range. With h() rounding to float16:

    near = h(A)                  far  = h(near + s·(A − near))
    most = h(B·(1 − 1/s))        rest = h(B − most)
    A·B ≈ near·most + far·rest

`most + rest` is almost exactly B, so the two passes hold near·B. And `rest` is roughly B/s, so the
remainder that `far` holds s times adds (A − near)·B. The roundings of `far` and `rest` each cost
2⁻¹¹/s, and the product of the two remainders costs s·2⁻²². In bfloat16 the same would give 1e-4.

With the guard, the bound of "high" is spent like this, in units of 2⁻¹⁵ · |A| @ |B|:

    the split                                                1.07
    truncation over 512 of K                                 0.67
    truncation beside what flushes leave, over 16,384 of K   0.17
    adding up to 8 splits of K                               0.02
    tiny values                                              0.063
                                                             1.993, of 2
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import bits
from pallas_kernels.gemm import blocks, scaling
from pallas_kernels.gemm.guard import Guard
from pallas_kernels.gemm.hopper.accumulation import Accumulation, InTurn
from pallas_kernels.gemm.hopper.packing.scaled import Scaled
from pallas_kernels.gemm.problem import BFLOAT16, FLOAT16, FLOAT32, Matrix, Precision, Problem
from pallas_kernels.gemm.schemes.base import SplitScheme, Work, XlaScheme, can_be_guarded
from pallas_kernels.hardware import AMPERE, H100, HOPPER, Device
from pallas_kernels.tiers import cdiv

# On positive data, Hopper's tensor cores lose 4.7e-6 of a sum of this many float16 products.
_FLUSH_K = 768
_LONGEST_GUARDED_K = 8 * 16_384
_CUT_BITS = 13  # Of float32's mantissa, to leave float16's.


@dataclasses.dataclass(frozen=True)
class _Split(SplitScheme):
    """`stretch` is s. It trades the rounding of `far` and `rest` against their extra product."""

    stretch: int

    name = "two float16 passes"
    term_dtype = FLOAT16
    splits_alike = False
    passes = (0, 0), (1, 1)

    def split(self, side: int, planes: Sequence[jax.Array]) -> bits.Planes:
        (x,) = planes
        if side == 0:
            near = _round(x)
            terms = near, near + self.stretch * (x - near)
        else:
            most = _round(x * (1 - 1 / self.stretch))
            terms = most, x - most
        return tuple(term.astype(jnp.float16) for term in terms)


@dataclasses.dataclass(frozen=True)
class GuardedTwoPasses(_Split):
    packer = Scaled(has_evidence=True)
    accumulation = InTurn(flush_k=512, longest_k=16_384)
    guard = Guard(floor=2**-24, spare=2**-19)

    @classmethod
    def of(cls, problem: Problem, precision: Precision, device: Device = H100) -> Self | None:
        applies = precision == "high" and can_be_guarded(problem) and _saves_a_pass(problem)
        return cls(_stretch(problem)) if applies and problem.k <= _LONGEST_GUARDED_K else None


@dataclasses.dataclass(frozen=True)
class TwoPasses(_Split, XlaScheme):
    """The same with no guard. `flush_k` is as long as the error on random data allows."""

    flush_k: int

    packer = Scaled()

    @classmethod
    def of(cls, problem: Problem, precision: Precision, device: Device = H100) -> Self | None:
        # GPUs from before Ampere take one float32 dot.
        if precision != "fast" or not _saves_a_pass(problem) or device.capability < AMPERE:
            return None
        # Other GPUs have not been measured, and are taken to lose twice as much.
        flush_k = _FLUSH_K if device.capability == HOPPER else _FLUSH_K // 2
        return cls(_stretch(problem), flush_k * (2 if _has_float32(problem) else 1))

    @property
    def accumulation(self) -> Accumulation:
        return InTurn(flush_k=self.flush_k, swings=True)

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
        return Work("float16", 2, traffic, launches=6 + 4 * flushes)


def _saves_a_pass(problem: Problem) -> bool:
    """With a bfloat16 operand, two bfloat16 passes need no scaling."""
    return problem.is_narrow and (BFLOAT16,) not in (problem.a.dtypes, problem.b.dtypes)


def _has_float32(problem: Problem) -> bool:
    """The contract then allows twice the error."""
    return (FLOAT32,) in (problem.a.dtypes, problem.b.dtypes)


def _stretch(problem: Problem) -> int:
    """A flyte24 has so few bits that with s = 32, `far` is exact."""
    return 64 if _has_float32(problem) else 32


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
