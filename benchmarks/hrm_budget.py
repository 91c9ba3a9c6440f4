"""Exact accuracy against the budget for solving, and against the seconds of training.

python -m benchmarks.hrm_budget --checkpoints=small,quick --data=mixed,hardest --settings=16x1,64x4
"""

import json
import re
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from absl import app, flags

import hrm
from benchmarks import report
from flyte_jax.internal import machine
from hrm import data, parallel, tasks
from hrm.checkpoints.run_folder import LOG
from hrm.commands.thinking import MAX_SEGMENTS
from hrm.model import forward, voting
from hrm.model.architecture import Params
from hrm.training import evaluation
from hrm.training.evaluation import Budget

_SETTINGS = "1x1,2x1,4x1,8x1,16x1,32x1,64x1,128x1,128x2,128x4"
_VALIDATION = "valid/weights/exact_accuracy", "valid/average/exact_accuracy"


def measure(
    params: Params,
    config: hrm.Config,
    inputs: np.ndarray,
    labels: np.ndarray,
    settings: Sequence[tuple[int, int]],
    *,
    task: str | None = "sudoku",
    ids: np.ndarray | None = None,
    batch_size: int = 256,
) -> list[report.Row]:
    """Returns a row for each setting, with the scores that `eval` gives.

    `exact_percent` is that of `--most_confident`. Settings share the segments and votes that they
    have in common, so `shared_seconds` is the time of them all, without compiling the model. That
    is compiled once for any puzzles, and for any settings with as many different segments.

    Args:
      params: The weights.
      config: The model.
      inputs: Tokens, (puzzles, seq_len).
      labels: Their labels, (puzzles, seq_len).
      settings: Pairs of segments and votes.
      task: The name of the task whose symmetries vote.
      ids: The puzzles' identifiers, (puzzles,). By default all are 0.
      batch_size: The rows that a device runs at a time.
    """
    budgets, mesh = [Budget(*setting) for setting in settings], parallel.all_devices()
    if not budgets or not all(1 <= b.segments <= MAX_SEGMENTS and b.votes >= 1 for b in budgets):
        raise ValueError(
            f"Got {settings=}. Use 1 to {MAX_SEGMENTS:,} segments, and 1 vote or more."
        )
    symmetries = voting.symmetries(tasks.find(task), max(b.votes for b in budgets), config)
    plan = forward.default_plan(config, batch_size)
    model = parallel.place(params, mesh, parallel.WHOLE), config, plan, mesh, batch_size * mesh.size
    inputs, labels = np.asarray(inputs, np.int32), np.asarray(labels, np.int32)
    ids = np.zeros(len(inputs), np.int32) if ids is None else np.asarray(ids, np.int32)

    shortest = [Budget(1 + stop) for stop in range(len({b.segments for b in budgets}))]
    evaluation.answer(*model, inputs[:1], ids[:1], shortest, symmetries)  # It compiles the model.
    start = time.perf_counter()
    answers = evaluation.answer(*model, inputs, ids, budgets, symmetries)
    seconds = time.perf_counter() - start

    scores = [evaluation.total([evaluation.metrics(x, labels, config.vocab_size)]) for x in answers]
    return [
        {
            **budget._asdict(),
            "blocks": budget.blocks(config),
            "puzzles": most_confident.count,
            "exact_percent": 100 * most_confident.exact_accuracy,
            "first_halt_percent": 100 * first_halt.exact_accuracy,
            "all_steps_percent": 100 * all_steps.exact_accuracy,
            "device": machine()["device"],
            "shared_seconds": seconds,
        }
        for budget, (first_halt, all_steps, most_confident) in zip(budgets, scores, strict=True)
    ]


def learning_curve(run: Path) -> list[report.Row]:
    """Returns a row for each validation of a run: the better of its weights and their average."""
    records = map(json.loads, (run / LOG).read_bytes().splitlines())
    validations = [record for record in records if _VALIDATION[0] in record]
    if not all("training_seconds" in record for record in validations):
        raise ValueError(f"{run / LOG} has no training_seconds. Name {run / 'best'}, for no curve.")
    return [
        {
            "step": record["step"],
            "training_seconds": record["training_seconds"],
            "exact_percent": 100.0 * max(record.get(name, 0) for name in _VALIDATION),
        }
        for record in validations
    ]


def benchmark(
    checkpoints: Sequence[str], folders: Sequence[str], settings: Sequence[str], batch_size: int
) -> tuple[list[report.Row], list[report.Row]]:
    """Returns the rows of `measure` on each test split, and each run's `learning_curve`."""
    pairs, runs = list(map(_parse, settings)), _named(checkpoints, "checkpoints")
    datasets = {name: data.load(path, "test") for name, path in _named(folders, "data").items()}
    models = {name: hrm.load_checkpoint(path) for name, path in runs.items()}
    for model in models.values():
        for dataset in datasets.values():
            model.check_reads(dataset.description)
    logged = {name: path for name, path in runs.items() if (path / LOG).exists()}
    curves: list[report.Row] = [
        {"model": name, **row} for name, path in logged.items() for row in learning_curve(path)
    ]

    rows: list[report.Row] = []
    for name, model in models.items():
        for test_set, dataset in datasets.items():
            puzzles, task = next(dataset.test_batches(len(dataset))), dataset.description.task
            arguments = model.params, model.config, puzzles["inputs"], puzzles["labels"], pairs
            ids = puzzles["puzzle_identifiers"]
            measured = measure(*arguments, task=task, ids=ids, batch_size=batch_size)
            rows += [{"model": name, "test_set": test_set, **row} for row in measured]
    return rows, curves


def _parse(setting: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d+)x(\d+)", setting)):
        raise ValueError(f"Got the setting {setting!r}. Write segments and votes, as in 64x4.")
    return int(match[1]), int(match[2])


def _named(paths: Sequence[str], flag: str) -> dict[str, Path]:
    """Returns the folders by their own names, which label the rows."""
    named = {Path(path).resolve().name: Path(path) for path in paths}
    if not paths or len(named) < len(paths):
        raise ValueError(f"Got --{flag}={','.join(paths)}. List folders with different names.")
    return named


def main(argv: Sequence[str]) -> None:
    given = flags.FLAGS
    with report.one_line_errors(argv, given.out):
        rows, curves = benchmark(given.checkpoints, given.data, given.settings, given.batch_size)
        report.publish(rows, None)
        if given.out:
            report.write_json(given.out, [*rows, *curves])


if __name__ == "__main__":
    flags.DEFINE_list("checkpoints", [], "Score these models. A run's folder adds its validations.")
    flags.DEFINE_list("data", [], "Score them on the test splits of these datasets.")
    flags.DEFINE_list("settings", _SETTINGS, "Solve with each of these SEGMENTSxVOTES.")
    flags.DEFINE_integer("batch_size", 256, "A device runs this many rows at a time.", 1)
    flags.DEFINE_string("out", None, "Write the results to this JSON file.")
    app.run(main)
