"""The configs that suit a problem, and the default among them: a table's, or else a guess."""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path

from pallas_kernels.gemm import config as limits
from pallas_kernels.gemm.config import Config, Strategy
from pallas_kernels.gemm.hopper.cost import estimate
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.problem import MatrixType, Problem
from pallas_kernels.gemm.schemes.base import SplitScheme
from pallas_kernels.hardware import Device

_TABLES = Path(__file__).parent / "tables"
_FEW_ROWS = 128
_MOST_STAGES = 8
_MOST_K_IN_FLIGHT = 512  # Deeper pipelines hide no more latency, and measure slower.
_SPLITS = (1, 2, 3, 4, 6, 8, 16, 32, 64, 128)


def look_up(
    problem: Problem, scheme: SplitScheme, gpu: Device, strategy: Strategy | None = None
) -> Config | None:
    """Returns the fastest config that the tuner found for this problem and scheme on this GPU."""
    config = _table(table_path(gpu)).get(table_key(problem, scheme))
    return config if config and strategy in (None, config.strategy) else None


@functools.lru_cache(maxsize=1024)
def guess(
    problem: Problem, scheme: SplitScheme, gpu: Device, strategy: Strategy | None = None
) -> Config:
    """Returns the config with the shortest estimated time, of those that pad no weight."""
    schedules = candidates(problem, scheme, gpu, strategy, every_depth=False)
    return min(schedules, key=lambda s: (_pads_a_weight(s), estimate(s, gpu.cores))).config


def candidates(
    problem: Problem,
    scheme: SplitScheme,
    gpu: Device,
    strategy: Strategy | None = None,
    every_depth: bool = True,
) -> Iterator[Schedule]:
    """Yields the schedules that fit on the chip, less those that only add padding or idle work."""
    strategies = [strategy] if strategy else _distinct_strategies(scheme)
    for strategy, swap in itertools.product(strategies, (False, True)):
        left_size, right_size = (problem.n, problem.m) if swap else (problem.m, problem.n)
        for left, right, block_k in itertools.product(
            _useful(limits.LEFT_BLOCKS, left_size),
            _useful(limits.RIGHT_BLOCKS, right_size)[-4:],
            _useful(limits.K_BLOCKS, problem.k),
        ):
            block_m, block_n = (right, left) if swap else (left, right)
            smallest = Config(strategy, block_m, block_n, block_k, stages=2, swap=swap)
            yield from _variations(Schedule.of(problem, scheme, smallest), gpu, every_depth)


def table_path(gpu: Device) -> Path:
    return _TABLES / f"{re.sub('[^a-z0-9]+', '_', gpu.name.lower())}.json"


def table_key(problem: Problem, scheme: SplitScheme) -> str:
    """Returns a name such as "1x16x768x3072 float32 @ bfloat16+int8.T by TwoPasses"."""
    a = _planes(problem.a) + ("" if problem.a.k_major else ".T")
    b = _planes(problem.b) + (".T" if problem.b.k_major else "")
    return (
        f"{problem.batch}x{problem.m}x{problem.k}x{problem.n} {a} @ {b} by {type(scheme).__name__}"
    )


def _planes(operand: MatrixType) -> str:
    return "+".join(dtype.name for dtype in operand.dtypes)


@functools.cache
def _table(path: Path) -> dict[str, Config]:
    entries = json.loads(path.read_bytes()) if path.exists() else {}
    return {key: Config.from_json(json.dumps(config)) for key, config in entries.items()}


def _pads_a_weight(schedule: Schedule) -> bool:
    """Whether a product of few rows copies its large operand, and so needs that memory twice."""
    m, n = schedule.problem.m, schedule.problem.n
    is_left = (n >= m) == schedule.config.swap
    return min(m, n) <= _FEW_ROWS and schedule.storage.pads[0 if is_left else 1]


def _distinct_strategies(scheme: SplitScheme) -> list[Strategy]:
    """A bfloat16 operand is loaded as it is, so packing it is the same program as not."""
    return [
        strategy
        for strategy in scheme.packer.strategies
        if (scheme.packer.has_work(scheme.terms(0)) or "kern_a" in strategy)
        and (scheme.packer.has_work(scheme.terms(1)) or "kern_b" in strategy)
    ]


def _useful(blocks: tuple[int, ...], size: int) -> tuple[int, ...]:
    """Returns the blocks up to the first that covers `size`."""
    return blocks[: sum(block < size for block in blocks) + 1]


def _variations(smallest: Schedule, gpu: Device, every_depth: bool) -> Iterator[Schedule]:
    def varied(schedule: Schedule, **changes: int) -> Schedule:
        config = dataclasses.replace(schedule.config, **changes)  # type: ignore[arg-type]
        return dataclasses.replace(schedule, config=config)

    most = min(_MOST_STAGES, max(3, _MOST_K_IN_FLIGHT // smallest.config.block_k))
    for split_k in _SPLITS:
        if split_k > 1 and (
            split_k > smallest.tiling.k_blocks or split_k * smallest.tiling.tiles > 4 * gpu.cores
        ):
            return
        # A split changes what fits, because its partial sums leave as float32.
        deepest_first = (varied(smallest, split_k=split_k, stages=n) for n in range(most, 1, -1))
        fitting = (schedule for schedule in deepest_first if not schedule.obstacle)
        for schedule in fitting if every_depth else itertools.islice(fitting, 1):
            most = most if every_depth else schedule.config.stages  # No further split fits more.
            yield schedule
            if every_depth and schedule.tiling.tiles > gpu.cores:
                yield varied(schedule, persistent=False)
