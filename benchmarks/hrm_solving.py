"""How many puzzles a trained HRM answers in a second, and what halting early saves."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

import hrm
from benchmarks import report, timing
from hrm import parallel
from hrm.checkpoints.checkpoint import Checkpoint
from hrm.model.segments import Prediction
from hrm.tiers.memory import Plan
from hrm.training import evaluation, losses
from hrm.training.act import Batch
from hrm.training.evaluation import Scores

_TOLERANCE = 0.02  # Another order of sums moves a few puzzles across the halting threshold.


def benchmark(
    checkpoint: Checkpoint, puzzles: Batch, batch_size: int, routings: Sequence[Any]
) -> list[report.Row]:
    """Returns two rows for each routing, once `predict` has scored as a run in lockstep does."""
    params, config = jax.device_put(checkpoint.params), checkpoint.config
    count = len(puzzles["inputs"])
    arrays = puzzles["inputs"], puzzles["puzzle_identifiers"]
    rows: list[report.Row] = []
    for routing in routings:
        plan = hrm.MemoryTierManager().plan(hrm.workload(config, batch_size), routing)
        predict = functools.partial(hrm.predict, params, config, *arrays, batch_size=batch_size)
        calls = {
            "first halt": functools.partial(predict, True, plan),
            "all steps": functools.partial(predict, False, plan),
        }
        in_lockstep = _in_lockstep(checkpoint, plan, puzzles, batch_size)
        scores = {name: _scores(call(), puzzles) for name, call in calls.items()}
        for (name, found), expected in zip(scores.items(), in_lockstep, strict=True):
            _check(f"{routing}, {name}", found, expected)
        rows += [
            {
                "routing": routing,
                "answer_at": name,
                "puzzles": count,
                "exact_percent": 100 * scores[name].exact_accuracy,
                "mean_steps": scores[name].steps,
                "puzzles_per_s": count / microseconds * 1e6,
            }
            for name, microseconds in timing.measure(calls, rounds=5).items()
        ]
    return rows


def _in_lockstep(
    checkpoint: Checkpoint, plan: Plan, puzzles: Batch, batch_size: int
) -> tuple[Scores, Scores]:
    """Returns the scores that `eval` gives, at the first halt and after all steps."""
    config, mesh = checkpoint.config, parallel.all_devices()
    model = parallel.place(checkpoint.params, mesh, parallel.WHOLE), config, plan, mesh
    arrays = puzzles["inputs"], puzzles["puzzle_identifiers"]
    budgets = [evaluation.Budget(config.halt_max_steps)]
    (answers,) = evaluation.answer(*model, batch_size * mesh.size, *arrays, budgets, None)
    scores = evaluation.total([evaluation.metrics(answers, puzzles["labels"], config.vocab_size)])
    return scores.first_halt, scores.all_steps


def _scores(answer: Prediction, puzzles: Batch) -> Scores:
    sums = losses.metrics(*answer, puzzles["labels"], jnp.ones(len(answer.steps), bool))
    return evaluation.means(jax.tree.map(float, sums))


def _check(name: str, found: Scores, expected: Scores) -> None:
    pairs = (found.accuracy, expected.accuracy), (found.steps / expected.steps, 1)
    if not all(abs(x - y) <= _TOLERANCE for x, y in pairs):
        raise ArithmeticError(f"{name} has {found}, but in lockstep the model has {expected}.")
