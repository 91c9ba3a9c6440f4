"""One float16 pass: TF32's 11 bits at twice its rate. Scaling supplies the range.

As shares of |A| @ |B|, the bound of "tensorfloat32" is spent like this, in units of 2⁻¹⁰:

    rounding both operands       1.00
    truncation over 16,384 of K  0.66
    tiny values                  0.25
                                 1.91, of 2
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from pallas_kernels.bits import Planes
from pallas_kernels.gemm.guard import Guard
from pallas_kernels.gemm.hopper.accumulation import Unflushed
from pallas_kernels.gemm.hopper.packing.scaled import Scaled
from pallas_kernels.gemm.problem import FLOAT16, Precision, Problem
from pallas_kernels.gemm.schemes.base import SplitScheme, can_be_guarded
from pallas_kernels.hardware import H100, Device


@dataclasses.dataclass(frozen=True)
class OnePass(SplitScheme):
    name = "one float16 pass"
    term_dtype = FLOAT16
    passes = ((0, 0),)
    packer = Scaled(has_evidence=True)
    accumulation = Unflushed(longest_k=16_384)
    guard = Guard(floor=2**-25, spare=2**-12)

    @classmethod
    def of(cls, problem: Problem, precision: Precision, device: Device = H100) -> Self | None:
        return cls() if precision == "tensorfloat32" and can_be_guarded(problem) else None

    def split(self, side: int, planes: Sequence[jax.Array]) -> Planes:
        return (planes[0].astype(jnp.float16),)
