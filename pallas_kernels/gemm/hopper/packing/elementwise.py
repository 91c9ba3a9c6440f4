"""The packer for terms that depend on nothing but their own value."""

import dataclasses
from collections.abc import Sequence

from pallas_kernels.gemm.config import STRATEGIES
from pallas_kernels.gemm.hopper.packing.base import UNALIGNED_SLOWDOWN, Job, Packed, Packer
from pallas_kernels.gemm.hopper.route import Route
from pallas_kernels.gemm.problem import Problem
from pallas_kernels.tiers import round_up

_BYTES_PER_TERM = 3  # Read and written, on average over float32 and flyte24.


@dataclasses.dataclass(frozen=True)
class Elementwise(Packer):
    """The GEMM can make such terms too, so every strategy applies."""

    strategies = STRATEGIES

    def has_work(self, terms: int) -> bool:
        return terms > 1

    def source_shape(self, rows: int, columns: int) -> tuple[int, int]:
        return round_up(rows, 8), round_up(columns, 64)  # Whole tiles of `wgmma`.

    def traffic(self, problem: Problem, routes: Sequence[Route]) -> list[float]:
        def of(route: Route) -> float:
            moved = _BYTES_PER_TERM * route.terms * problem.batch * route.size * problem.k
            return moved * UNALIGNED_SLOWDOWN ** self._pads(route, problem.k)

        return list(map(of, routes))

    def pack(self, jobs: Sequence[Job], k: int, cores: int) -> list[Packed]:
        # Imported here, because Pallas takes a second to import.
        from pallas_kernels.gemm.hopper.packing import elementwise_kernel

        def pack_one(job: Job) -> Packed:
            if self._pads(job.route, k):  # XLA pads and splits in one pass over the operand.
                return Packed(job.split(job.stack), job.batch)
            return Packed(elementwise_kernel.pack(job.stack, job.split, job.route.kept), job.batch)

        return list(map(pack_one, jobs))

    def _pads(self, route: Route, k: int) -> bool:
        shape = route.loaded.as_stored(route.size, k)
        return self.source_shape(*shape) != shape
