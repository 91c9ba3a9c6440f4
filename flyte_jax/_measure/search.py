"""Which configs to try first, and which one won."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from flyte_jax._measure.cases import Case
from flyte_jax._measure.sweep import Result, Trial, hopper_gpu
from pallas_kernels import hardware
from pallas_kernels.gemm.config import Config
from pallas_kernels.gemm.hopper import backend, tuning
from pallas_kernels.gemm.hopper.cost import estimate
from pallas_kernels.gemm.request import Request

_ROUND = 6  # Configs that a case tries before the next has its turn.


def device_for(cases: Sequence[Case]) -> hardware.Device:
    """Returns the GPU on which to tune, or raises ValueError if it or a case has no kernel."""
    if wide := [str(case) for case in cases if case.is_wide]:
        raise ValueError(f"{wide[0]} runs in XLA, which has no config. Leave it out.")
    if complex_ := [case for case in cases if case.is_complex]:
        raise ValueError(f"{complex_[0]} runs as a batch of three float32 products. Tune those.")
    return hopper_gpu()


def search_order(cases: Sequence[Case], gpu: hardware.Device) -> list[Trial]:
    """Returns every candidate, so ordered that a short sweep is spent well on every case."""
    queues = [[Trial(case, config) for config in _promising_first(case, gpu)] for case in cases]
    starts = range(0, max(map(len, queues)), _ROUND)
    return [trial for i in starts for queue in queues for trial in queue[i : i + _ROUND]]


def _promising_first(case: Case, gpu: hardware.Device) -> list[Config]:
    """Returns the configs of every scheme that keeps the case's precision, the heuristic's first.

    The model cannot tell near relatives apart, so each one tried sets back the next.
    """
    times = {
        schedule: estimate(schedule, gpu.cores)
        for scheme in backend.schemes_for(case.problem, Request(case.precision), gpu)
        for schedule in tuning.candidates(case.problem, scheme, gpu)
    }
    relatives: dict[object, itertools.count[int]] = collections.defaultdict(itertools.count)
    for s in sorted(times, key=lambda s: (times[s], -s.config.stages)):
        family = s.scheme, s.config.strategy, s.config.swap, s.left.block, s.right.block
        times[s] *= 1.05 ** next(relatives[family])
    configs = (schedule.config for schedule in sorted(times, key=times.__getitem__))
    return list(dict.fromkeys([_guess(case, gpu), *configs]))


def _guess(case: Case, gpu: hardware.Device) -> Config:
    """Returns the heuristic's config for the scheme that runs by default."""
    return tuning.guess(case.problem, case.schedule(gpu=gpu).scheme, gpu)


def rankings(results: Mapping[Trial, Result]) -> dict[Case, list[Trial]]:
    """Returns the trials of each case that passed their check, the fastest first."""
    ranked = collections.defaultdict(list)
    passed = (trial for trial, result in results.items() if "failure" not in result)
    for trial in sorted(passed, key=lambda trial: results[trial]["microseconds"]):
        ranked[trial.case].append(trial)
    return ranked


def summary(case: Case, results: Mapping[Trial, Result], gpu: hardware.Device) -> dict[str, Any]:
    """Returns the counts of a case's trials and, if any passed, the fastest's time and config."""
    own = {trial: result for trial, result in results.items() if trial.case == case}
    row = {
        "case": str(case),
        "tried": len(own),
        "failed": sum("failure" in r for r in own.values()),
    }
    if not (ranked := rankings(own).get(case)):
        return row
    best = own[ranked[0]]["microseconds"]
    guessed = own.get(Trial(case, _guess(case, gpu)), {}).get("microseconds")
    return row | {
        "microseconds": best,
        "heuristic_ratio": guessed and guessed / best,
        "config": ranked[0].config.to_json(),
    }
