"""How many puzzles a trained HRM answers in a second, and what halting early saves."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import hrm
from benchmarks import report, timing
from hrm import inference, losses
from hrm.act import Batch
from hrm.checkpoint import Checkpoint
from hrm.inference import Prediction, Scores

_TOLERANCE = 0.02  # Another order of sums moves a few puzzles across the halting threshold.


def benchmark(
    checkpoint: Checkpoint, puzzles: Batch, batch_size: int, routings: Sequence[Any]
) -> list[report.Row]:
    """Returns a row for each routing. Its scores are first checked against those of `eval`."""
    params, config, count = (
        jax.device_put(checkpoint.params),
        checkpoint.config,
        len(puzzles["inputs"]),
    )
    arrays = puzzles["inputs"], puzzles["puzzle_identifiers"]
    rows: list[report.Row] = []
    for routing in routings:
        plan = hrm.MemoryTierManager().plan(hrm.workload(config, batch_size), routing)
        predict = functools.partial(hrm.predict, params, config, *arrays, batch_size=batch_size)
        calls = {
            "first halt": functools.partial(predict, True, plan),
            "all steps": functools.partial(predict, False, plan),
        }
        in_lockstep = inference.deliberate(params, config, plan, *arrays)
        scores = {name: _scores(call(), puzzles) for name, call in calls.items()}
        for (name, found), expected in zip(scores.items(), in_lockstep, strict=True):
            _check(f"{routing}, {name}", found, _scores(expected, puzzles))
        rows += [
            {
                "routing": routing,
                "answer_at": name,
                "puzzles": count,
                "exact_accuracy": scores[name].exact_accuracy,
                "mean_steps": scores[name].steps,
                "puzzles_per_s": count / microseconds * 1e6,
            }
            for name, microseconds in timing.measure(calls, rounds=5).items()
        ]
    return rows


def _scores(answer: Prediction, puzzles: Batch) -> Scores:
    sums = losses.metrics(*answer, puzzles["labels"], jnp.ones(len(answer.steps), bool))
    return inference.means(jax.tree.map(float, sums))


def _check(name: str, found: Scores, expected: Scores) -> None:
    pairs = (found.accuracy, expected.accuracy), (found.steps / expected.steps, 1)
    if not all(abs(x - y) <= _TOLERANCE for x, y in pairs):
        raise ArithmeticError(f"{name} has {found}, but in lockstep the model has {expected}.")
