"""The packer that scales each line into float16's range, and then splits it.

A *line* is a row of A or a column of B.
"""

import dataclasses
from collections.abc import Sequence

from pallas_kernels.gemm.hopper.packing.base import UNALIGNED_SLOWDOWN, Job, Packed, Packer
from pallas_kernels.gemm.hopper.route import Route
from pallas_kernels.gemm.problem import Problem

_SLOWDOWN = 1.23  # Beside a plain copy, measured on an H100.


@dataclasses.dataclass(frozen=True)
class Scaled(Packer):
    """A scale depends on a whole line, which the GEMM never sees, so both operands are packed.

    The scheme's `split` is given one plane of scaled float32 values.

    Attributes:
      has_evidence: Whether it also gathers what a guard must know of each line.
    """

    has_evidence: bool = False

    strategies = ("pack_a_pack_b",)
    latency = 2

    def has_work(self, terms: int) -> bool:
        return True

    def source_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, columns  # The kernel reads any shape, and pads what it writes.

    def traffic(self, problem: Problem, routes: Sequence[Route]) -> list[float]:
        def of(route: Route) -> float:
            slowdown = 1 if route.stored.is_aligned(route.size, problem.k) else UNALIGNED_SLOWDOWN
            values = problem.batch * route.size * problem.k
            return slowdown * _SLOWDOWN * values * (route.stored.itemsize + 2 * route.terms)

        return [sum(map(of, routes))]

    def pack(self, jobs: Sequence[Job], k: int, cores: int) -> list[Packed]:
        # Imported here, because Pallas takes a second to import.
        from pallas_kernels.gemm.hopper.packing import scaled_kernel

        return scaled_kernel.pack(jobs, k, cores, self.has_evidence)
