"""The real training loop, with its data, log and progress bar, beside the bare step.

Both run without a pause, so the card throttles alike. The bare step has a turn on either side.
"""

import math
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

import hrm
from benchmarks import report
from hrm import parallel
from hrm.checkpoints.run_folder import RunFolder
from hrm.config import sizes_of
from hrm.data import Dataset
from hrm.training.job import TrainingJob
from hrm.training.loop import train
from hrm.training.presets import Preset
from hrm.training.step import STATE_SPECS

_SHORTEST_SECONDS = 1  # The log counts in hundredths.


def benchmark(
    preset: Preset, dataset: Dataset, batch_size: int, steps: int, routings: Sequence[Any]
) -> list[report.Row]:
    sizes, preset = sizes_of(dataset.description), preset.for_task(dataset.description.task)
    config, mesh = (
        hrm.Config(**preset.config_for(dataset.description.task), **sizes),
        parallel.all_devices(),
    )
    fields = preset.recipe_for(dataset.description.task)
    fields.update(steps=steps, batch_size=batch_size)
    recipe = hrm.Recipe(**fields)
    workload = hrm.workload(config, parallel.rows_per_device(batch_size, mesh.size))
    rows: list[report.Row] = []
    for routing in routings:
        plan = hrm.MemoryTierManager().plan(workload, routing)
        with tempfile.TemporaryDirectory() as out:
            job = TrainingJob(
                config, recipe, plan, mesh, dataset, dataset, Path(out), steps, batch_size
            )
            before, loop, after = _bare_seconds(job), _loop_seconds(job), _bare_seconds(job)
        bare = (before + after) / 2
        times = {"bare_ms": 1e3 * bare / steps, "loop_ms": 1e3 * loop / steps}
        rows.append({"contender": routing, **times, "loop_over_bare": loop / bare})
    return rows


def _bare_seconds(job: TrainingJob) -> float:
    """Times the job's steps on one batch that is already on the device."""
    batch = job.training.training_batch(0, job.recipe.batch_size, job.recipe.seed)
    arguments = parallel.place(batch, job.mesh, parallel.BY_ROWS), job.config, job.recipe, job.plan
    state = parallel.fetch(hrm.init_training(job.config, job.recipe))
    state = parallel.place(state, job.mesh, STATE_SPECS)
    state, sums = jax.block_until_ready(hrm.train_step(state, *arguments, job.mesh))
    start = time.monotonic()
    for _ in range(job.recipe.steps):
        state, sums = hrm.train_step(state, *arguments, job.mesh)
    if not math.isfinite(loss := float(sums["loss"])):
        raise ArithmeticError(f"The loss became {loss}, so the step is not worth timing.")
    return time.monotonic() - start


def _loop_seconds(job: TrainingJob) -> float:
    """Returns the time that the run logs. That leaves out compiling, and its only validation."""
    train(job)
    folder = RunFolder(job.out)
    folder.rewind_log(job.recipe.steps)
    if (seconds := folder.records[-1]["seconds"]) < _SHORTEST_SECONDS:
        raise ValueError(f"The loop took only {seconds} s, too short to time. Use more --steps.")
    return seconds
