"""The ways to make a product of tensor-core passes. To add one, write its file and list it here."""

from collections.abc import Mapping
from typing import TypeVar

from pallas_kernels.gemm.problem import Precision, Problem
from pallas_kernels.gemm.schemes.base import Scheme
from pallas_kernels.gemm.schemes.bfloat16 import Bfloat16Passes
from pallas_kernels.gemm.schemes.bfloat16_six import ExactBfloat16Passes
from pallas_kernels.gemm.schemes.float16_one import OnePass
from pallas_kernels.gemm.schemes.float16_three import ThreePasses
from pallas_kernels.gemm.schemes.float16_two import GuardedTwoPasses, TwoPasses
from pallas_kernels.gemm.schemes.floats import FloatArithmetic, Tensorfloat32
from pallas_kernels.gemm.schemes.int8 import Int8Residues
from pallas_kernels.hardware import Device

S = TypeVar("S", bound=Scheme)

SCHEMES: tuple[type[Scheme], ...] = (
    Bfloat16Passes,
    ExactBfloat16Passes,
    FloatArithmetic,
    Tensorfloat32,
    OnePass,
    GuardedTwoPasses,
    ThreePasses,
    TwoPasses,
    Int8Residues,
)


def within_contract(problem: Problem, precision: Precision, device: Device) -> list[Scheme]:
    """Returns the schemes that multiply `problem` as accurately as `precision` promises."""
    return [scheme for kind in SCHEMES if (scheme := kind.of(problem, precision, device))]


def justify(estimates: Mapping[S, float]) -> str:
    """Returns a sentence on why the scheme with the fewest estimated microseconds was chosen."""
    best, *others = sorted(estimates, key=estimates.__getitem__)
    ratios = [f"{estimates[s] / estimates[best]:.2f} times as long in {s.name}" for s in others]
    rivals = f", and would by estimate take {' and '.join(ratios)}" if others else ""
    return f"It multiplies in {best.name}{rivals}."
