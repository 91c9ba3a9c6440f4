"""Three float16 passes: float32's accuracy, after Ootomo and Yokota (2022).

A scaled value is its nearest float16 plus a residual. The residual is stored 2¹¹ times too large,
so that it keeps its own 11 bits. The product of two residuals is left out:

    A·B ≈ a₀·b₀ + 2⁻¹¹ · (a₀·b₁ + a₁·b₀)

As shares of |A| @ |B|, the bound of "highest" is spent like this, in units of 2⁻²⁴:

    rounding two residuals, and leaving out their product  12
    truncation of the leading pass over 128 of K           84
    tiny values                                             8
    adding up the flushes and the cross passes              2 + K / 100
                                                          106 + K / 100, of max(K, 128)
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from pallas_kernels.bits import Planes
from pallas_kernels.gemm.guard import Guard
from pallas_kernels.gemm.hopper.accumulation import Together
from pallas_kernels.gemm.hopper.packing.scaled import Scaled
from pallas_kernels.gemm.problem import FLOAT16, Precision, Problem
from pallas_kernels.gemm.schemes.base import SplitScheme, can_be_guarded
from pallas_kernels.hardware import H100, Device

STRETCH = 2.0**11


@dataclasses.dataclass(frozen=True)
class ThreePasses(SplitScheme):
    name = "three float16 passes"
    term_dtype = FLOAT16
    passes = (0, 0), (0, 1), (1, 0)
    packer = Scaled(has_evidence=True)
    accumulation = Together(flush_k=128, cross_scale=1 / STRETCH)
    # A tiny value loses 2⁻³⁶ in its residual, and as much in the pass that is left out. Twice that
    # also covers the coarser truncation of products with a subnormal term.
    guard = Guard(floor=2**-34, spare=2**-21)

    @classmethod
    def of(cls, problem: Problem, precision: Precision, device: Device = H100) -> Self | None:
        return cls() if precision == "highest" and can_be_guarded(problem) else None

    def split(self, side: int, planes: Sequence[jax.Array]) -> Planes:
        (x,) = planes
        nearest = x.astype(jnp.float16)
        return nearest, ((x - nearest.astype(jnp.float32)) * STRETCH).astype(jnp.float16)
