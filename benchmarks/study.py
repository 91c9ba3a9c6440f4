"""Measures the Pack/Kern study, into benchmarks/results/. `benchmarks.plots` draws it.

python -m benchmarks.study --parts=blocks,sizes,formats
"""

import functools
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from absl import app, flags

import flyte_jax as fj
from benchmarks import report
from benchmarks.compare import compare, compile_all, contenders
from flyte_jax.internal import Case, Contender, Trial, build, hopper_gpu, ours, store, sweep
from pallas_kernels.gemm.config import LEFT_BLOCKS, STRATEGIES
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.schemes.bfloat16 import Bfloat16Passes

_PARTS = flags.DEFINE_list("parts", "blocks,sizes,formats", "Measure these parts.")
_FOLDER = flags.DEFINE_string("folder", str(report.RESULTS), "Write study_PART.json here.")
_LOG = flags.DEFINE_string("log", "build/study.jsonl", "Log the sweep here, and resume from it.")

_BASELINES = "XLA float32", "XLA TF32", "XLA bf16x3", "XLA bfloat16"
_SIZES = (512, 1024, 2048, 3072, 4096, 8192)
_BLOCKS_CASE = Case(4096, 4096, 4096, transposed=True)  # K-major, so that any block is natural.

# B can be converted in two ways: in registers, with the operands swapped, or through SMEM.
_PROGRAMS = [(strategy, False) for strategy in STRATEGIES] + [("pack_a_kern_b", True)]


def blocks() -> list[report.Row]:
    """Each program's time over the register block, and over K block × stages."""
    trials = list(_block_trials())
    workers = min(15, os.cpu_count() or 1)
    in_bfloat16 = functools.partial(build, names_strategy=True)
    results = sweep(
        [trial for _, trial in trials], Path(_LOG.value), math.inf, workers, in_bfloat16
    )
    return [
        {"case": str(trial.case), "varies": varies, **vars(trial.config), **results[trial]}
        for varies, trial in trials
    ]


def _block_trials() -> Iterator[tuple[str, Trial]]:
    product = _BLOCKS_CASE.problem, Bfloat16Passes((True, True))

    def fitting(strategy: str, swap: bool, left: int, right: int, block_k: int) -> list[Trial]:
        tile = (right, left) if swap else (left, right)
        configs = (fj.Config(strategy, *tile, block_k, stages, swap=swap) for stages in range(2, 9))  # type: ignore[arg-type]
        return [Trial(_BLOCKS_CASE, c) for c in configs if not Schedule.of(*product, c).obstacle]

    for program in _PROGRAMS:
        for left, right in itertools.product(LEFT_BLOCKS, (16, 32, 64, 128)):
            yield from (
                ("registers", deepest) for deepest in fitting(*program, left, right, 64)[-1:]
            )
        for block_k in (32, 64, 128):
            yield from (("cache", trial) for trial in fitting(*program, 128, 128, block_k))


def sizes() -> list[report.Row]:
    """Each strategy, with the config that naming it gives, beside XLA."""
    cases = [Case(size, size, size) for size in _SIZES]
    compile_all(cases, _strategies)
    return [row for case in cases for row in compare(case, _strategies)]


@functools.cache
def _strategies(case: Case) -> Mapping[str, Contender]:
    return _baselines(case) | {name: ours(case, strategy=name) for name in STRATEGIES}


def formats() -> list[report.Row]:
    """Errors against the product of float32 values, so that a format's own rounding counts."""
    case = Case(4096, 4096, 4096, "float32", "float32")
    compile_all([case], _formats)
    return list(compare(case, _formats))


@functools.cache
def _formats(case: Case) -> Mapping[str, Contender]:
    return _baselines(case) | {
        name: ours(Case(case.m, case.k, case.n, name, name))._replace(
            keep=functools.partial(store, type_name=name), tolerance=tolerance
        )
        for name, tolerance in (("flyte16", 2e-2), ("flyte24", 5e-5))
    }


def _baselines(case: Case) -> dict[str, Contender]:
    return {name: entry for name, entry in contenders(case).items() if name in _BASELINES}


def main(argv: Sequence[str]) -> None:
    parts = {part.__name__: part for part in (blocks, sizes, formats)}
    with report.one_line_errors(argv):
        if unknown := set(_PARTS.value) - set(parts):
            raise ValueError(f"Unknown parts {sorted(unknown)}. Choose from {list(parts)}.")
        hopper_gpu()
        for name in _PARTS.value:
            report.publish(parts[name](), f"{_FOLDER.value}/study_{name}.json")


if __name__ == "__main__":
    app.run(main)
