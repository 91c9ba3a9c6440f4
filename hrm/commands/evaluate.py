"""Scores a checkpoint on a split of a dataset."""

import contextlib
import json
import math
import os
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from absl import flags
from tqdm import tqdm

from flyte_jax.internal import atomic
from hrm import data, parallel, tasks
from hrm.checkpoints.checkpoint import Checkpoint, locate, read, read_header
from hrm.commands import options, thinking
from hrm.commands.report import ScoreReport
from hrm.model import voting
from hrm.model.architecture import Sums
from hrm.model.segments import Choices
from hrm.tasks import _lookup
from hrm.training import evaluation
from hrm.training.evaluation import Answers, Budget

_HELD_BATCHES = 16  # A vote waits for the answers of at most this many batches.

_FLAGS: options.Table = {
    "checkpoint": (str, "Name a run's folder, or its best or latest.", None),
    "data": (str, "Name the dataset's folder.", None),
    "split": (str, "Score this split: train, valid or test.", "test"),
    "batch_size": (int, "Score this many puzzles at a time. Default: as in training.", None),
    "limit": (int, "Score only the first so many puzzles, each with its stored variants.", None),
    "json": (bool, "Print the scores as one JSON object.", False),
    "predictions": (str, "Write each example's answers to this file, as a line of JSON.", None),
    "submission": (str, "Write the voted answers to this file: ARC's submission.json.", None),
}


class _Example(NamedTuple):
    identifier: int
    inputs: np.ndarray
    label: np.ndarray
    answers: Choices[Answers]


def define_flags(values: flags.FlagValues) -> None:
    options.define_all(values, _FLAGS | thinking.FLAGS)
    options.define_plan(values)


def run(values: flags.FlagValues) -> None:
    path, folder = options.required(values, "checkpoint"), options.required(values, "data")
    for name, value in options.given(values, ["batch_size", "limit"]).items():
        if value < 1:
            raise ValueError(f"Got --{name}={value}. Use at least 1.")
    dataset, (step_folder, notice) = data.load(folder, values.split), locate(path)
    task, header = _task_of(dataset), read_header(step_folder)
    vote = None if values.split == "train" else task.vote
    _check_outputs(values, votes=vote is not None)
    header.check_reads(dataset.description)
    budget = Budget(thinking.config(values, header.config).halt_max_steps, values.votes)
    symmetries = voting.symmetries(task, values.votes, header.config)
    checkpoint = read(step_folder)

    sums: list[Choices[Sums]] = []
    tally = None
    with contextlib.ExitStack() as stack:
        stream = values.predictions and stack.enter_context(atomic.open_file(values.predictions))
        examples = _examples(values, checkpoint, dataset, budget, symmetries, sums)
        answers = _answers(values, dataset, examples, stream)
        if vote:
            tally = vote(answers)
        else:
            for _ in answers:
                pass
    if tally and values.submission:
        atomic.write_text(values.submission, json.dumps(tally.submission) + "\n")

    scores = _asked_for(values, evaluation.total(sums))
    source = checkpoint, folder, values.split, values.limit
    report = ScoreReport(*source, scores, budget, tally, notice)
    thinks = bool(options.given(values, thinking.FLAGS))
    print(report.as_json() if values.json else report.as_text(with_budget=thinks))


def _asked_for(values: flags.FlagValues, choices: Choices[Any]) -> dict[str, Any]:
    """Returns by name the choices of a segment that are reported."""
    names = Choices._fields if values.most_confident else ("first_halt", "all_steps")
    return {name: getattr(choices, name) for name in names}


def _task_of(dataset: data.Dataset) -> tasks.Task:
    """Returns the dataset's task. Without a user's module, its labels can still be compared."""
    name = dataset.description.task
    return tasks.find(name if name and _lookup.exists(name) else None)


def _check_outputs(values: flags.FlagValues, votes: bool) -> None:
    """Refuses, before the model runs, a file that could not be written afterwards."""
    named = options.given(values, ["predictions", "submission"])
    paths = [options.required(values, name) for name in named]
    if values.submission and not votes:
        raise ValueError(
            f"--submission is for a held-out split of a task that votes, such as arc, but got the "
            f"{values.split} split of {values.data}. Use --predictions."
        )
    if values.submission and values.limit:
        raise ValueError(f"A submission answers every task. Leave out --limit={values.limit}.")
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise ValueError(f"--predictions and --submission are both {paths[0]}. Name two files.")
    for path in paths:
        atomic.check_writable(path)


def _examples(
    values: flags.FlagValues,
    checkpoint: Checkpoint,
    dataset: data.Dataset,
    budget: Budget,
    symmetries: tasks.Symmetries | None,
    sums: list[Choices[Sums]],
) -> Iterator[_Example]:
    """Runs the model, yields each example, and appends each batch's metrics to `sums`."""
    config, mesh = checkpoint.config, parallel.all_devices()
    count = dataset.count_examples(groups=values.limit)
    wanted = values.batch_size or (checkpoint.recipe.batch_size if checkpoint.recipe else 64)
    rows = math.ceil(min(wanted, count * budget.votes) / mesh.size)  # More would be padding.
    params, batch_size = parallel.place(checkpoint.params, mesh, parallel.WHOLE), rows * mesh.size
    model = params, config, options.plan(values, config, rows), mesh

    at_once = max(1, min(batch_size, batch_size * _HELD_BATCHES // budget.votes))
    for number, batch in enumerate(dataset.test_batches(at_once, limit=count)):
        names, real = ("inputs", "puzzle_identifiers", "labels"), count - number * at_once
        inputs, ids, labels = (batch[name][:real] for name in names)
        (answers,) = evaluation.answer(*model, batch_size, inputs, ids, [budget], symmetries)
        sums.append(evaluation.metrics(answers, labels, config.vocab_size))
        by_row = map(Choices, *(map(Answers, *chosen) for chosen in answers))
        yield from map(_Example, ids, inputs, labels, by_row)


def _answers(
    values: flags.FlagValues,
    dataset: data.Dataset,
    examples: Iterator[_Example],
    predictions: BinaryIO | None,
) -> Iterator[tasks.Answer]:
    """Yields each example's last or most confident answer, and writes to `predictions`."""
    count = dataset.count_examples(groups=values.limit)
    bar = tqdm(examples, "Evaluating", count, unit=" examples", disable=None, leave=False)
    for index, (identifier, inputs, label, answers) in enumerate(bar):
        puzzle = dataset.names[identifier]
        if predictions:
            records = {k: _as_record(x, label) for k, x in _asked_for(values, answers).items()}
            line = {"example": index, "puzzle": puzzle, **records}
            predictions.write(f"{json.dumps(line)}\n".encode())
        final = answers.most_confident if values.most_confident else answers.all_steps
        yield tasks.Answer(puzzle, inputs, label, np.asarray(final.tokens), float(final.q_halt))


def _as_record(answer: Answers, label: np.ndarray) -> dict[str, Any]:
    scored = label != data.IGNORED
    exact = bool(np.all(answer.tokens == label, where=scored)) if scored.any() else None
    return {"exact": exact} | {name: x.tolist() for name, x in answer._asdict().items()}
