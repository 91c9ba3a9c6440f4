"""Reads ARC's tasks: a JSON file for each, or Kaggle's files of challenges and solutions."""

import collections
import json
import os
import reprlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from flyte_jax.internal import printable
from hrm.tasks._contents import BLANK, PathLike
from hrm.tasks.arc import variants
from hrm.tasks.arc.canvas import COLOURS, SIDE

MAX_BYTES = 128 * 2**20  # Of a file, or of a folder's files together.

_CHALLENGES, _SOLUTIONS = "challenges.json", "solutions.json"


class Pair(NamedTuple):
    """Two grids of colours, (height, width). A test pair's output may be unknown."""

    input: np.ndarray
    output: np.ndarray | None


class ArcTask(NamedTuple):
    """A task's name, its file's printable name, its demonstrations and its test pairs."""

    name: str
    file: str
    train: list[Pair]
    test: list[Pair]

    @property
    def flaw(self) -> str | None:
        """Why the task does not fit on the canvas, if it does not."""
        shapes = [
            grid.shape for pair in self.train + self.test for grid in pair if grid is not None
        ]
        height, width = max(shapes, key=max)
        too_large = f"it has a grid of {height}x{width}, and the limit is {SIDE}x{SIDE}"
        return too_large if max(height, width) > SIDE else None


def read(paths: Sequence[PathLike]) -> list[ArcTask]:
    """Returns the tasks of files, and of the JSON files in and below folders, sorted by name."""
    tasks: dict[str, ArcTask] = {}
    files = [file for path in paths for file in _files(Path(path))]
    for file in {(file.resolve(), file.name): file for file in files}.values():
        for task in _with_solutions(parse(_contents(file), printable(file)), file):
            if (first := tasks.setdefault(task.name, task)) is not task:
                raise ValueError(
                    f"{_place(task.file, task.name)}: {first.file} has a task of that name too. "
                    "Rename one, or name a file or a folder that has only one of them."
                )
    return [tasks[name] for name in sorted(tasks)]


def parse(data: bytes, file: str) -> list[ArcTask]:
    """Returns the task in a file, which has the file's name, or the tasks that it maps names to."""
    value = _json_object(data, file)
    named = {Path(file).stem: value} if value.keys() & {"train", "test"} else value
    return [_task(task, name, file) for name, task in named.items()]


def _files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files, seen = [], set()
    for folder, subfolders, names in os.walk(path, onerror=_raise, followlinks=True):
        # Hidden ones are such as macOS's "._NAME.json" and Jupyter's checkpoints.
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if (real := os.path.realpath(folder)) in seen:  # Links may lead in a circle.
            subfolders.clear()
            continue
        seen.add(real)
        names = [
            name for name in sorted(names) if name.lower().endswith(".json") and name[0] != "."
        ]
        files += [Path(folder, name) for name in names if not name.endswith(_SOLUTIONS)]
    if not files:
        raise ValueError(f"{printable(path)} has no task's .json file. Name a folder that has.")
    _check_size(sum(file.stat().st_size for file in files), printable(path))
    return files


def _raise(error: OSError) -> None:
    raise ValueError(
        f"Cannot read {printable(error.filename)}: {error.strerror}. Make it readable."
    )


def _contents(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(MAX_BYTES + 1)
    except OSError as error:
        raise ValueError(
            f"Cannot read {printable(file)}: {error.strerror}. Name a folder of ARC tasks, or "
            f"Kaggle's *_{_CHALLENGES}."
        ) from None


def _check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{name} is over the limit of {MAX_BYTES >> 20} MiB. Use a part of it.")


def _json_object(data: bytes, file: str) -> dict[str, Any]:
    _check_size(len(data), file)
    try:
        value = json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(
            f"{file} is not valid JSON: {error}. It starts with {data[:40]!r}. Correct it, "
            "unpack an archive, or fetch the file behind a web page."
        ) from None
    if not (isinstance(value, dict) and value):
        raise ValueError(
            f'{file} holds {reprlib.repr(value)}. Give a task, {{"train": […], "test": […]}}, '
            "or an object of them by name."
        )
    return value


def _without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    """Builds a JSON object. By itself, `json` would keep the last of two tasks with one name."""
    if len(value := dict(items)) < len(items):
        [(key, _)] = collections.Counter(key for key, _ in items).most_common(1)
        raise ValueError(f"an object repeats the key {reprlib.repr(key)}")
    return value


def _place(file: str, task: str) -> str:
    return f"{file}, task {printable(task)}"


def _task(value: Any, name: str, file: str) -> ArcTask:
    place = _place(file, name)
    if name in ("", BLANK) or variants.parse(name)[0] != name:
        raise ValueError(f"{place}: its name is blank, or has the form of a variant's. Rename it.")
    if file.endswith(_SOLUTIONS) and isinstance(value, list):
        raise ValueError(f"{file} holds only solutions. Name the *_{_CHALLENGES} beside it.")

    def pairs(part: str, read_output: Callable[[Any, str], np.ndarray | None]) -> list[Pair]:
        items = _member(value, part, place)
        if not (isinstance(items, list) and items):
            raise ValueError(f'{place}: "{part}" is {reprlib.repr(items)}. Give a list of pairs.')
        places = (f"{place}, {part} pair {number}" for number in range(1, len(items) + 1))
        return [
            Pair(_grid(_member(item, "input", at), f"{at}, input"), read_output(item, at))
            for item, at in zip(items, places, strict=True)
        ]

    return ArcTask(name, file, pairs("train", _output), pairs("test", _output_if_any))


def _output(pair: Any, place: str) -> np.ndarray:
    return _grid(_member(pair, "output", place), f"{place}, output")


def _output_if_any(pair: Any, place: str) -> np.ndarray | None:
    return None if pair.get("output") is None else _output(pair, place)


def _member(value: Any, key: str, place: str) -> Any:
    if not isinstance(value, dict):
        raise ValueError(f'{place}: it is {reprlib.repr(value)}. Give an object with "{key}".')
    if key not in value:
        found = reprlib.repr(list(value))
        raise ValueError(f'{place}: the key "{key}" is missing from {found}. Add it.')
    return value[key]


def _grid(rows: Any, place: str) -> np.ndarray:
    if not (isinstance(rows, list) and rows and all(isinstance(row, list) and row for row in rows)):
        raise ValueError(f"{place}: it is {reprlib.repr(rows)}. Give a list of rows of colours.")
    width = len(rows[0])
    for number, row in enumerate(rows, 1):
        if len(row) != width:
            raise ValueError(
                f"{place}: the grid is ragged, with {len(row)} cells in row {number} and {width} "
                "in row 1. Give all rows one length."
            )
        if strays := [cell for cell in row if type(cell) is bool or cell not in range(COLOURS)]:
            raise ValueError(
                f"{place}: row {number} has the colour {reprlib.repr(strays[0])}. Use integers "
                f"from 0 to {COLOURS - 1}."
            )
    return np.array(rows, np.uint8)


def _with_solutions(tasks: list[ArcTask], challenges: Path) -> list[ArcTask]:
    """Fills in the test outputs, if `challenges` is Kaggle's file and its solutions lie by it."""
    path = challenges.with_name(challenges.name.removesuffix(_CHALLENGES) + _SOLUTIONS)
    if not (challenges.name.endswith(_CHALLENGES) and path.exists()):
        return tasks
    solutions = _json_object(_contents(path), file := printable(path))

    def solved(task: ArcTask) -> ArcTask:
        place, outputs = _place(file, task.name), solutions.get(task.name)
        if not (isinstance(outputs, list) and len(outputs) == len(task.test)):
            found = "missing" if outputs is None else reprlib.repr(outputs)
            raise ValueError(
                f"{place}: it is {found}. Give a list with a grid for each test input, of which "
                f"the task has {len(task.test)}."
            )
        test = [
            Pair(pair.input, _grid(output, f"{place}, output {number}"))
            for number, (pair, output) in enumerate(zip(task.test, outputs, strict=True), 1)
        ]
        return task._replace(test=test)

    return list(map(solved, tasks))
