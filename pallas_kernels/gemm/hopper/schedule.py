"""What a scheme and a config mean for a problem: its routes, tiling, storage and launch.

All of it is known before anything is traced, so that a planner can compare schedules.
"""

import dataclasses
import functools
from typing import Self

from pallas_kernels.gemm.config import Config, is_packed
from pallas_kernels.gemm.hopper.launch import ACCUMULATOR_REGISTERS, Launch
from pallas_kernels.gemm.hopper.route import Route
from pallas_kernels.gemm.hopper.storage import Storage
from pallas_kernels.gemm.hopper.tiling import EpilogueNeeds, Tiling
from pallas_kernels.gemm.problem import MatrixType, Problem
from pallas_kernels.gemm.schemes.base import SplitScheme
from pallas_kernels.tiers import SMEM_BYTES, cdiv


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A scheme and a config, applied to a problem. `Tiling` explains the other fields."""

    problem: Problem
    scheme: SplitScheme
    config: Config
    left: Route
    right: Route
    cluster: tuple[int, int] = (1, 1)
    needs: EpilogueNeeds = dataclasses.field(default=EpilogueNeeds())

    @classmethod
    def of(cls, problem: Problem, scheme: SplitScheme, config: Config) -> Self:
        a, b = (_route(index, problem, scheme, config) for index in (0, 1))
        left, right = (b, a) if config.swap else (a, b)
        can_pair = left.packs and right.packs and cdiv(left.size, left.block) % 2 == 0
        pairs = scheme.pairs_tiles and can_pair and right.block >= 128
        by_tma = cls(problem, scheme, config, left, right, cluster=(1 + pairs, 1))
        can_convert = scheme.accumulation.waits and not (left.packs or problem.is_gram)
        if not (can_convert and by_tma.storage.pads[0]):
            return by_tma
        left = dataclasses.replace(left, converts=True, unaligned=True)
        in_place = dataclasses.replace(by_tma, left=left)
        return by_tma if in_place.obstacle else in_place  # Its blocks are a little larger.

    @functools.cached_property
    def tiling(self) -> Tiling:
        routes = self.left, self.right
        accumulation = self.scheme.accumulation
        return Tiling(self.problem, self.config, accumulation, *routes, self.cluster, self.needs)

    @functools.cached_property
    def storage(self) -> Storage:
        return Storage(self.tiling, self.scheme)

    @property
    def launch(self) -> Launch:
        return Launch(self.tiling)

    @property
    def passes(self) -> list[tuple[int, int]]:
        """The left and the right block of each pass in one step, the leading pass first."""
        if self.scheme.accumulation.sweeps > 1:
            return [(0, 0)]
        return sorted((p[self.left.index], p[self.right.index]) for p in self.scheme.passes)

    @property
    def packs_once(self) -> bool:
        """Whether A's packed terms are B's too."""
        are_alike = self.scheme.splits_alike and self.left.loaded == self.right.loaded
        return self.problem.is_gram and are_alike and self.left.packs and self.right.packs

    @property
    def obstacle(self) -> str | None:
        """Why this schedule cannot run, if it cannot."""
        if self.config.strategy not in (possible := self.scheme.packer.strategies):
            return f"{self.scheme.name} need another strategy. Use {' or '.join(possible)}"
        if self.config.block_k > (longest := self.scheme.accumulation.longest_run):
            return f"{self.scheme.name} flush every {longest} of K. Use a smaller block_k"
        if (smem_bytes := self.storage.smem_bytes) > SMEM_BYTES:
            return (
                f"it needs {smem_bytes:,} bytes of SMEM, and Hopper has {SMEM_BYTES:,}. "
                "Use fewer stages or smaller blocks"
            )
        if (registers := self.launch.accumulator_registers) > ACCUMULATOR_REGISTERS:
            return (
                f"its sums need {registers} registers a thread, and {ACCUMULATOR_REGISTERS} are "
                "free. Use a smaller block_m or block_n"
            )
        return None


def _route(index: int, problem: Problem, scheme: SplitScheme, config: Config) -> Route:
    stored, size = [(problem.a, problem.m), (problem.b, problem.n)][index]
    block, terms = (config.block_m, config.block_n)[index], scheme.terms(index)
    is_split = scheme.packer.has_work(terms)
    packs = is_split and is_packed(config.strategy)[index]
    dtypes = (
        (scheme.term_dtype,) * (terms // scheme.accumulation.sweeps) if packs else stored.dtypes
    )
    # A narrow block must be K-major, or its rows would be shorter than a strip.
    loaded = MatrixType(dtypes, k_major=stored.k_major or block < 64)
    kept = scheme.kept_planes(stored) if is_split else 1
    return Route(index, stored, loaded, terms, kept, size, block, packs, is_split and not packs)
