"""What a packer takes, what it returns, and what it tells the planner."""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import ClassVar, NamedTuple

import jax

from pallas_kernels.bits import Planes
from pallas_kernels.gemm.config import Strategy
from pallas_kernels.gemm.hopper.route import Route
from pallas_kernels.gemm.problem import Problem

Split = Callable[[Sequence[jax.Array]], Planes]

UNALIGNED_SLOWDOWN = 1.8  # Of packing rows that are not aligned, measured on an H100.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """An operand as the GEMM loads it. It can be kept, and multiplied again by the same scheme.

    Attributes:
      planes: Stacks of matrices, padded for TMA. Either each term has its own stack, or one stack
        holds the first term of every matrix, then the second, and so on.
      batch: The shape of the operand's batch axes, which the stacks flatten.
      roots: If the lines were scaled, the square root of each line's scale, as (matrices, lines).
      evidence: If the scheme has a guard, each line's `Evidence`, as (matrices, fields, lines).
    """

    planes: Planes
    batch: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    roots: jax.Array | None = None
    evidence: jax.Array | None = None


class Job(NamedTuple):
    """One operand to pack.

    Attributes:
      route: Its size, its storage order and its number of terms.
      stack: Its planes with one batch axis, in the `Packer.source_shape`.
      batch: The shape that this axis flattens.
      split: Makes the terms from planes, element by element.
    """

    route: Route
    stack: Planes
    batch: tuple[int, ...]
    split: Split


class Packer(abc.ABC):
    """A way to make an operand's terms before the GEMM. Subclasses are frozen dataclasses.

    Attributes:
      strategies: The strategies that a scheme with this packer can run.
      latency: The microseconds that it takes beyond its `traffic`.
    """

    strategies: ClassVar[tuple[Strategy, ...]]
    latency: ClassVar[float] = 0

    @abc.abstractmethod
    def has_work(self, terms: int) -> bool:
        """Says whether an operand of so many terms differs from its terms."""

    @abc.abstractmethod
    def source_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """Returns the shape to which a stored matrix must be padded before it is packed."""

    @abc.abstractmethod
    def traffic(self, problem: Problem, routes: Sequence[Route]) -> list[float]:
        """Returns, for each of its launches, the bytes of a plain copy that takes as long."""

    @abc.abstractmethod
    def pack(self, jobs: Sequence[Job], k: int, cores: int) -> list[Packed]:
        """Packs operands whose contracted axis has length `k`, on a GPU with so many SMs."""
