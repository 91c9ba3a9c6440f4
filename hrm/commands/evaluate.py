"""Scores a checkpoint on a split of a dataset."""

import argparse
import collections
import contextlib
import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from tqdm import tqdm

from flyte_jax.internal import Parser, atomic
from hrm import data, parallel, tasks
from hrm.checkpoints.checkpoint import BEST, LATEST, Checkpoint, locate, read, read_header
from hrm.commands import options, thinking
from hrm.commands.report import ScoreReport
from hrm.data._directory import check_intact, peek
from hrm.model.architecture import Sums
from hrm.model.segments import Choices
from hrm.tasks import _lookup
from hrm.training import evaluation
from hrm.training.evaluation import Answers, Budget

_HELD_BATCHES = 16  # A vote waits for the answers of at most this many batches.


class _Example(NamedTuple):
    identifier: int
    inputs: np.ndarray
    label: np.ndarray
    answers: Choices[Answers]


def define_flags(parser: Parser) -> None:
    add = parser.add_flag
    options.define_checkpoint(parser)
    add("data", options.path, "Name the dataset's folder.", required=True, once=True)
    add("split", str, "Score this split: train, valid or test.", "test")
    add("batch_size", int, "Score this many puzzles at a time. Default: as in training.")
    add("limit", int, "Score only this many puzzles from the start, with their stored variants.")
    add("json", bool, "Print the scores as one JSON object.", False)
    add("predictions", options.path, "Write each example's answers here, as a line of JSON.")
    add("submission", options.path, "Write the voted answers here, as ARC's submission.json.")
    thinking.define_flags(parser)
    options.define_plan(parser)


def run(args: argparse.Namespace) -> None:
    path, folder = args.checkpoint, args.data
    for name, value in options.given(args, ["batch_size", "limit"]).items():
        if value < 1:
            raise ValueError(f"Got --{name}={value}. Use at least 1.")
    dataset, (step_folder, notice) = peek(folder, args.split), locate(path)
    task, header = _task_of(dataset), read_header(step_folder)
    vote = None if args.split == "train" else task.vote
    _check_outputs(args, votes=vote is not None)
    header.check_reads(dataset.description)
    notice = " ".join(filter(None, [notice, _other_training_split(args, header)]))
    budget = Budget(thinking.config(args, header.config).halt_max_steps, args.votes)
    symmetries = thinking.symmetries(args, task, header.config)
    check_intact(folder, args.split)
    checkpoint = read(step_folder)

    sums: list[Choices[Sums]] = []
    solved: collections.Counter[str] = collections.Counter()
    tally = None
    with contextlib.ExitStack() as stack:
        stream = args.predictions and stack.enter_context(atomic.open_file(args.predictions))
        examples = _examples(args, checkpoint, dataset, budget, symmetries, sums)
        answers = _answers(args, dataset, task, examples, stream, solved)
        if vote:
            tally = vote(answers)
        else:
            for _ in answers:
                pass
    if tally and args.submission:
        atomic.write_text(args.submission, json.dumps(tally.submission) + "\n")

    scores = _asked_for(args, evaluation.total(sums))
    count = dataset.count_examples(groups=args.limit)
    shares = {name: solved[name] / count for name in scores if task.score}
    source = checkpoint, folder, args.split, args.limit
    report = ScoreReport(*source, scores, shares, budget, tally, notice)
    thinks = bool(options.given(args, thinking.FLAGS))
    print(report.as_json() if args.json else report.as_text(with_budget=thinks))


def _asked_for(args: argparse.Namespace, choices: Choices[Any]) -> dict[str, Any]:
    """Returns by name the choices of a segment that are reported."""
    names = Choices._fields if args.most_confident else ("first_halt", "all_steps")
    return {name: getattr(choices, name) for name in names}


def _task_of(dataset: data.Dataset) -> tasks.Task:
    """Returns the dataset's task. Without a user's module, its labels can still be compared."""
    name = dataset.description.task
    return tasks.find(name if name and _lookup.exists(name) else None)


def _check_outputs(args: argparse.Namespace, votes: bool) -> None:
    """Refuses, before the model runs, a file that could not be written afterwards."""
    paths = [path for path in (args.predictions, args.submission) if path]
    if args.submission and not votes:
        raise ValueError(
            f"--submission is for a held-out split of a task that votes, such as arc, but got the "
            f"{args.split} split of {args.data}. Use --predictions."
        )
    if args.submission and args.limit:
        raise ValueError(f"A submission answers every task. Leave out --limit={args.limit}.")
    if len(set(map(os.path.realpath, paths))) < len(paths):
        raise ValueError(f"--predictions and --submission are both {paths[0]}. Name two files.")
    for path in paths:
        atomic.check_outside(path, [args.data, args.checkpoint, _run_of(args.checkpoint)])
        atomic.check_writable(path)


def _run_of(path: str) -> Path:
    """Returns the run's folder, if `path` is its best or latest checkpoint, and else `path`."""
    folder = Path(path).resolve()
    return next((x.parent for x in (folder, folder.parent) if x.name in (BEST, LATEST)), folder)


def _other_training_split(args: argparse.Namespace, model: Checkpoint) -> str | None:
    """Says so if the dataset's training split is not the one that the model was trained on."""
    trained = model.fingerprints.get("train")
    if not trained or "train" not in data.splits(args.data):
        return None
    if (found := peek(args.data, "train").fingerprint) == trained:
        return None
    return (
        f"The run's training split was another: its fingerprint was {trained[:12]}, and that of "
        f"{args.data} is {found[:12]}. So the model may have been trained on these puzzles."
    )


def _examples(
    args: argparse.Namespace,
    checkpoint: Checkpoint,
    dataset: data.Dataset,
    budget: Budget,
    symmetries: tasks.Symmetries | None,
    sums: list[Choices[Sums]],
) -> Iterator[_Example]:
    """Runs the model, yields each example, and appends each batch's metrics to `sums`."""
    config, mesh = checkpoint.config, parallel.all_devices()
    count = dataset.count_examples(groups=args.limit)
    wanted = args.batch_size or (checkpoint.recipe.batch_size if checkpoint.recipe else 64)
    rows = math.ceil(min(wanted, count * budget.votes) / mesh.size)  # More would be padding.
    params, batch_size = parallel.place(checkpoint.params, mesh, parallel.WHOLE), rows * mesh.size
    model = params, config, options.plan(args, config, rows), mesh

    at_once = max(1, min(batch_size, batch_size * _HELD_BATCHES // budget.votes))
    for number, batch in enumerate(dataset.test_batches(at_once, limit=count)):
        names, real = ("inputs", "puzzle_identifiers", "labels"), count - number * at_once
        inputs, ids, labels = (batch[name][:real] for name in names)
        (answers,) = evaluation.answer(*model, batch_size, inputs, ids, [budget], symmetries)
        sums.append(evaluation.metrics(answers, labels, config.vocab_size))
        by_row = map(Choices, *(map(Answers, *chosen) for chosen in answers))
        yield from map(_Example, ids, inputs, labels, by_row)


def _judge(task: tasks.Task, inputs: np.ndarray, answer: Answers) -> bool | None:
    if not task.score:
        return None
    return task.score(bytes(inputs.tolist()), bytes(answer.tokens.tolist())).solved


def _answers(
    args: argparse.Namespace,
    dataset: data.Dataset,
    task: tasks.Task,
    examples: Iterator[_Example],
    predictions: BinaryIO | None,
    solved: collections.Counter[str],
) -> Iterator[tasks.Answer]:
    """Yields each example's last or most confident answer.

    It also writes to `predictions`, and counts in `solved` the answers that the task accepts.
    """
    count = dataset.count_examples(groups=args.limit)
    bar = tqdm(examples, "Evaluating", count, unit=" examples", disable=None, leave=False)
    for index, (identifier, inputs, label, answers) in enumerate(bar):
        puzzle, chosen = dataset.names[identifier], _asked_for(args, answers).items()
        accepted = {name: _judge(task, inputs, answer) for name, answer in chosen}
        solved.update(filter(accepted.get, accepted))
        if predictions:
            records = {k: {"solved": accepted[k], **_as_record(x, label)} for k, x in chosen}
            line = {"example": index, "puzzle": puzzle, **records}
            predictions.write(f"{json.dumps(line)}\n".encode())
        final = answers.most_confident if args.most_confident else answers.all_steps
        yield tasks.Answer(puzzle, inputs, label, np.asarray(final.tokens), float(final.q_halt))


def _as_record(answer: Answers, label: np.ndarray) -> dict[str, Any]:
    scored = label != data.IGNORED
    exact = bool(np.all(answer.tokens == label, where=scored)) if scored.any() else None
    return {"exact": exact} | {name: x.tolist() for name, x in answer._asdict().items()}
