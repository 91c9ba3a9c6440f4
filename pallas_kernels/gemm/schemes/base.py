"""What every scheme states, for the back ends to read."""

import abc
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import jax
import numpy as np

from pallas_kernels.bits import Planes
from pallas_kernels.gemm.guard import LONGEST_K, Guard
from pallas_kernels.gemm.hopper.accumulation import Accumulation
from pallas_kernels.gemm.hopper.packing.base import Packer
from pallas_kernels.gemm.problem import Matrix, MatrixType, Precision, Problem
from pallas_kernels.hardware import H100, Device


class Work(NamedTuple):
    """What a scheme costs in XLA.

    Attributes:
      arithmetic: The name of the type in which its GEMMs multiply.
      passes: How many products of the problem's size those amount to.
      traffic: The bytes that move through HBM, other than while a GEMM is busy with arithmetic.
      launches: The kernels that it launches.
      streamed: The bytes that its GEMMs read and write while they multiply.
    """

    arithmetic: str
    passes: int
    traffic: int
    launches: int
    streamed: int = 0


class Scheme(abc.ABC):
    """A way to multiply. Subclasses are frozen dataclasses."""

    @classmethod
    @abc.abstractmethod
    def of(cls, problem: Problem, precision: Precision, device: Device = H100) -> Self | None:
        """Returns the scheme for `problem`, or None if it cannot keep `precision` on `device`."""

    @property
    @abc.abstractmethod
    def name(self) -> str:
        """What `explain` calls it."""


class XlaScheme(Scheme):
    """A scheme that XLA can run."""

    @abc.abstractmethod
    def multiply(self, a: Matrix, b: Matrix, out_dtype: np.dtype) -> jax.Array:
        """Returns `a @ b`, in the type of its sums or else in `out_dtype`."""

    @abc.abstractmethod
    def work(self, problem: Problem) -> Work:
        """Returns what `multiply` costs."""


class SplitScheme(Scheme):
    """A scheme that splits each value into 16-bit *terms*, and that the kernels can therefore run.

    A *pass* is the tensor-core product of one term of A with one term of B.

    Attributes:
      term_dtype: The type of the terms.
      splits_alike: Whether a matrix has the same terms as A and as B.
    """

    term_dtype: ClassVar[np.dtype]
    splits_alike: ClassVar[bool] = True

    @property
    @abc.abstractmethod
    def passes(self) -> tuple[tuple[int, int], ...]:
        """For each pass, the index of A's term and of B's. The leading pass, (0, 0), is first."""

    @abc.abstractmethod
    def split(self, side: int, planes: Sequence[jax.Array]) -> Planes:
        """Returns the terms of A (`side` 0) or of B (1), element by element."""

    @property
    @abc.abstractmethod
    def packer(self) -> Packer:
        """What makes the terms before Hopper's GEMM."""

    @property
    @abc.abstractmethod
    def accumulation(self) -> Accumulation:
        """How Hopper's GEMM sums the passes."""

    @property
    def guard(self) -> Guard | None:
        """What must accept the packed operands, if the scheme is right only on some data."""
        return None

    def kept_planes(self, stored: MatrixType) -> int:
        """Returns how many of an operand's first planes are its first terms, as they are."""
        return 0

    @property
    def pairs_tiles(self) -> bool:
        """Whether two of Hopper's tiles should share each block of their right operand."""
        return True

    def terms(self, side: int) -> int:
        """Returns how many terms A (`side` 0) or B (1) has."""
        return len({terms[side] for terms in self.passes})


def can_be_guarded(problem: Problem) -> bool:
    """Says whether a guard can judge `problem`, and whether scaling can save it any pass."""
    return problem.is_narrow and not problem.is_bfloat16 and problem.k < LONGEST_K


def spell_passes(count: int, dtype: str) -> str:
    """Returns a name such as "three bfloat16 passes"."""
    number = ("one", "two", "three", "four", "five", "six")[count - 1]
    return f"{number} {dtype} pass{'es' * (count > 1)}"
