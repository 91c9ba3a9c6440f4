"""Decides which of each task's pairs are trained on, and which are held out."""

import collections
from typing import NamedTuple

import numpy as np

from flyte_jax.internal import printable
from hrm.tasks._contents import LEFT_OUT, BuildOptions
from hrm.tasks.arc import reader
from hrm.tasks.arc.reader import ArcTask, Pair

_MAX_LISTED = 30


class Division(NamedTuple):
    """A task, and its pairs by split. A split in which it has none is absent."""

    task: ArcTask
    pairs: dict[str, list[Pair]]


def divide(request: BuildOptions) -> tuple[list[Division], list[str], list[str]]:
    """Reads the tasks that `request` names.

    Returns:
      Their divisions, notes for the user, and a line for each task that is too large to use.
    """
    offered, test = reader.read(request.inputs), reader.read(request.test_inputs)
    flawed = [f"{x.file}, task {printable(x.name)}: {x.flaw}" for x in offered + test if x.flaw]
    left_out = list(dict.fromkeys(flawed))
    offered, test = ([task for task in tasks if not task.flaw] for tasks in (offered, test))
    if not (offered or test):
        raise ValueError("\n".join(["Every task is too large.", *left_out[:_MAX_LISTED]]))
    test_names = {task.name for task in test}
    pool = [task for task in offered if task.name not in test_names]
    chosen = _choose(pool, request) + [(task, "test") for task in test]
    divisions = [_divide(task, split) for task, split in chosen]

    notes = _repeats(divisions)
    if both := len(offered) - len(pool):
        notes.append(f"Tasks of --input left out, as --test_input has their names: {both:,}.")
    if unknown := sum(pair.output is None for task, _ in chosen for pair in task.test):
        notes.append(f"Test inputs with no output, neither trained on nor scored: {unknown:,}.")
    if left_out:
        notes.append(f"Tasks left out as too large: {len(left_out):,}. {LEFT_OUT} lists them all.")
        notes += [f"  {line}" for line in left_out[:_MAX_LISTED]]
    return divisions, notes, left_out


def _choose(pool: list[ArcTask], request: BuildOptions) -> list[tuple[ArcTask, str]]:
    """Draws tasks at random, and returns each with the split that its test pairs go to."""
    valid, test = request.valid_count or 0, request.test_count
    if test is None:
        test = 0 if request.test_inputs else len(pool) // 10
    train = request.count or max(len(pool) - valid - test, 0)
    if train + valid + test > len(pool):
        raise ValueError(
            f"--input has {len(pool):,} tasks to use, too few for {train:,} train, {valid:,} valid "
            f"and {test:,} test. Lower --count, --valid_count or --test_count."
        )
    order = np.random.default_rng(request.seed).permutation(len(pool)).tolist()
    splits = ["test"] * test + ["valid"] * valid + ["train"] * train
    return [(pool[index], split) for index, split in sorted(zip(order, splits, strict=False))]


def _divide(task: ArcTask, split: str) -> Division:
    if split == "train":
        known = [pair for pair in task.test if pair.output is not None]
        return Division(task, {"train": task.train + known})
    held_out = set(map(_content, task.test))
    train = [pair for pair in task.train if _content(pair) not in held_out]
    if not train:
        raise ValueError(
            f"{task.file}, task {task.name}: every demonstration is one of its test pairs, so it "
            "cannot be held out. Give it another demonstration."
        )
    return Division(task, {"train": train, split: task.test})


def _repeats(divisions: list[Division]) -> list[str]:
    """Returns a line for each of the first held-out pairs that the input has elsewhere too."""
    trained_in = collections.defaultdict(list)
    for task, pairs in divisions:
        for content in dict.fromkeys(map(_content, pairs["train"])):
            trained_in[content].append(task.name)
    lines = []
    for task, pairs in divisions:
        demonstrations = set(map(_content, task.train))
        for number, pair in enumerate(pairs.get("test") or pairs.get("valid", []), 1):
            start = f"Test pair {number} of the held-out task {task.name} is repeated in"
            if _content(pair) in demonstrations:
                lines.append(f"{start} its own demonstrations, where it is left out.")
            if others := trained_in.get(_content(pair)):
                more = f" and {len(others) - 1:,} more" if others[1:] else ""
                lines.append(f"{start} the task {others[0]}{more}, where it is trained on.")
    hidden = len(lines) - _MAX_LISTED
    return lines if hidden <= 0 else [*lines[:_MAX_LISTED], f"There are {hidden:,} more repeats."]


def _content(pair: Pair) -> tuple[object, ...]:
    return tuple(None if grid is None else (grid.shape, grid.tobytes()) for grid in pair)
