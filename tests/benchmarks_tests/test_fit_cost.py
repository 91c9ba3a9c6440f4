"""The fit of the cost model, on a log that the model itself wrote."""

import dataclasses
import random

import pytest

from benchmarks import fit_cost
from flyte_jax._measure.cases import Case
from flyte_jax._measure.sweep import Trial
from pallas_kernels.gemm.hopper import tuning
from pallas_kernels.gemm.hopper.cost import FITTED, estimate
from pallas_kernels.hardware import H100
from tests.benchmarks_tests.fake_gpu import write_log

CASES = ["4096x4096x4096:bfloat16@flyte24", "16x8192x8192:float32@flyte24.T", "256x256x256"]
FACTORS = {"hbm_rate": 0.8, "launch": 1.5, "load_latency": 1.3, "per_value_staged": 0.7}


def test_the_fit_recovers_perturbed_constants(tmp_path):
    truth = dataclasses.replace(FITTED, **{k: getattr(FITTED, k) * f for k, f in FACTORS.items()})
    results = {}
    for case in map(Case.parse, CASES):
        schedules = list(
            tuning.candidates(case.problem, case.schedule().scheme, H100, every_depth=False)
        )
        for s in random.Random(0).sample(schedules, 25):
            time = estimate(case.schedule(s.config), H100.cores, truth)
            results[Trial(case, s.config)] = {"microseconds": time}
    log, spoiled = tmp_path / "log", next(iter(results))
    write_log(log, results, {"device": H100.name})
    write_log(log, {spoiled: {"failure": "It crashed or hung."}}, {"device": H100.name})
    write_log(log, {key: {"microseconds": 1} for key in results}, {"device": "another"})

    times = fit_cost.read_times(log, H100.name)
    assert len(times) == len(results) - 1
    fitted = fit_cost.fit(times, H100.cores)
    assert dataclasses.asdict(fitted) == pytest.approx(dataclasses.asdict(truth), rel=0.03)

    with pytest.raises(ValueError, match=r"no time from 'H200'.*'another'"):
        fit_cost.read_times(log, "H200")
