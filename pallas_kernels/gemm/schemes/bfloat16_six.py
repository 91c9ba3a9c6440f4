"""Up to six bfloat16 passes: float32's accuracy on any data, with no scaling and no guard.

Three bfloat16 terms hold a float32 exactly, and two a flyte24. The passes whose terms are together
2⁻²⁴ of the product or smaller are left out:

    A·B ≈ a₀·b₀ + (a₀·b₁ + a₁·b₀ + a₀·b₂ + a₁·b₁ + a₂·b₀)

The terms are rounded to nearest, so the cross passes have both signs and their sum stays small.
"""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp

from pallas_kernels import bits
from pallas_kernels.gemm.hopper.accumulation import Together
from pallas_kernels.gemm.hopper.packing.elementwise import Elementwise
from pallas_kernels.gemm.problem import BFLOAT16, Precision, Problem
from pallas_kernels.gemm.schemes.base import SplitScheme, spell_passes
from pallas_kernels.hardware import H100, Device

_LARGEST = float(jnp.finfo(jnp.bfloat16).max)


@dataclasses.dataclass(frozen=True)
class ExactBfloat16Passes(SplitScheme):
    """`counts` are the number of terms of A and of B."""

    counts: tuple[int, int]

    term_dtype = BFLOAT16
    packer = Elementwise()
    accumulation = Together(flush_k=128)

    @classmethod
    def of(cls, problem: Problem, precision: Precision, device: Device = H100) -> Self | None:
        if precision != "highest" or not problem.is_narrow:
            return None
        return cls((problem.a.itemsize - 1, problem.b.itemsize - 1))  # Each byte adds 8 bits.

    @property
    def name(self) -> str:
        return spell_passes(len(self.passes), "bfloat16")

    @property
    def passes(self) -> tuple[tuple[int, int], ...]:
        pairs = ((i, j) for i in range(self.counts[0]) for j in range(self.counts[1]))
        return tuple((i, j) for i, j in pairs if i + j <= 2)

    def split(self, side: int, planes: Sequence[jax.Array]) -> bits.Planes:
        if self.counts[side] == 1:
            return (planes[0],)
        rest = bits.join(planes)
        # The largest floats would round to infinity, as a flyte24's first plane does.
        clipped = jnp.minimum(jnp.maximum(rest, -_LARGEST), _LARGEST)
        terms = [jnp.where(jnp.abs(rest) < jnp.inf, clipped, rest).astype(jnp.bfloat16)]
        while len(terms) < self.counts[side]:
            rest -= bits.join(terms[-1:])
            terms.append(rest.astype(jnp.bfloat16))
        return tuple(terms)
