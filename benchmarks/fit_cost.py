"""Fits the constants of the GEMM's cost model to the tuner's log. It needs no GPU.

python -m benchmarks.fit_cost --log=build/sweep.jsonl
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from absl import app, flags
from scipy.optimize import least_squares

import flyte_jax as fj
from benchmarks import report
from flyte_jax.internal import Case, log_entries
from pallas_kernels.gemm.hopper.cost import FITTED, Constants, estimate
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.hardware import H100

Times = Mapping[Schedule, float]  # In microseconds.

# Holds a constant that the log does not determine at its present value, and hardly moves the rest.
_RIDGE = 1e-3

_case = functools.cache(Case.parse)  # A case keeps its problem, which takes a trace to find.


def read_times(log: Path, device: str) -> Times:
    """Returns the last time in `log` of each trial that passed its check on `device`."""
    results, devices = {}, set()
    for machine, key, result in log_entries(log):
        devices.add(machine["device"])
        if machine["device"] == device:
            results[key] = result
    times = {
        _case(case).schedule(fj.Config.from_json(config)): result["microseconds"]
        for (case, config), result in results.items()
        if "failure" not in result
    }
    if not times:
        raise ValueError(
            f"{log} has no time from {device!r}. Run benchmarks.tune with this --log, or name "
            f"one of its devices, {sorted(devices)}, with --device."
        )
    return times


def log_ratios(times: Times, cores: int, constants: Constants) -> np.ndarray:
    """Returns log(estimate / time) for each schedule, so that short and long ones count alike."""
    return np.log([estimate(schedule, cores, constants) / t for schedule, t in times.items()])


def fit(times: Times, cores: int) -> Constants:
    """Returns the constants with the least sum of squared `log_ratios`, from the present ones."""
    start = np.array(dataclasses.astuple(FITTED), np.float64)

    def scaled(log_factors: np.ndarray) -> Constants:  # Factors keep every constant positive.
        return Constants(*(start * np.exp(log_factors)).tolist())

    def residuals(log_factors: np.ndarray) -> np.ndarray:
        return np.append(log_ratios(times, cores, scaled(log_factors)), _RIDGE * log_factors)

    return scaled(least_squares(residuals, np.zeros_like(start), ftol=1e-4).x)


def main(argv: Sequence[str]) -> None:
    options = flags.FLAGS
    with report.one_line_errors(argv):
        times = read_times(Path(options.log), options.device)
        fitted = fit(times, options.cores)
        report.print_table(
            [
                {"constant": name, "present": f"{getattr(FITTED, name):.3g}", "fitted": f"{x:.3g}"}
                for name, x in dataclasses.asdict(fitted).items()
            ]
        )
        before, after = (
            np.sqrt(np.mean(log_ratios(times, options.cores, c) ** 2)) for c in (FITTED, fitted)
        )
        print(f"Over {len(times):,} trials, the RMS error goes from {before:.1%} to {after:.1%}.")


if __name__ == "__main__":
    flags.DEFINE_string("log", "build/sweep.jsonl", "Read this log of the tuner's.")
    flags.DEFINE_string("device", H100.name, "Fit the trials that ran on this kind of GPU.")
    flags.DEFINE_integer("cores", H100.cores, "That GPU has this many SMs.", lower_bound=1)
    app.run(main)
