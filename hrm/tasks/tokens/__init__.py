"""Plain tokens: data of no known task, which is trained on and scored by its labels alone."""

import dataclasses

import numpy as np

from flyte_jax.internal import printable
from hrm.tasks import _splitting
from hrm.tasks._contents import BuildOptions, Contents, PathLike
from hrm.tasks._task import Task
from hrm.tasks.tokens import arrays, reader
from hrm.tasks.tokens.arrays import Examples


def _make(request: BuildOptions) -> Contents:
    """Divides an .npz file's rows at random. Those with equal inputs go to the same split."""
    if request.augment:
        raise ValueError(f"Plain tokens have no symmetries. Leave out --augment={request.augment}.")
    assert request.input is not None
    examples = _read(request.input)
    test = None if request.test_input is None else _read(request.test_input)
    held_out = set(map(np.ndarray.tobytes, test.inputs)) if test else set()
    numbers: dict[bytes, int] = {}
    keys = map(np.ndarray.tobytes, examples.inputs)
    puzzles = np.array([-1 if k in held_out else numbers.setdefault(k, len(numbers)) for k in keys])

    sizes = _splitting.split_sizes(len(numbers), request)
    _splitting.check_enough(len(numbers), sizes)
    order = np.random.default_rng(request.seed).permutation(len(numbers))
    splits = {}
    for name, drawn in zip(sizes, np.split(order, np.cumsum([*sizes.values()])), strict=False):
        if (rows := np.isin(puzzles, drawn)).any():
            splits[name] = Examples(examples.inputs[rows], examples.labels[rows])
    contents = arrays.contents(splits | ({"test": test} if test else {}))
    if repeats := np.count_nonzero(puzzles < 0):
        note = f"Rows of the input that the test set has too, and are kept there only: {repeats:,}."
        return dataclasses.replace(contents, notes=[*contents.notes, note])
    return contents


def _read(path: PathLike) -> Examples:
    name = printable(path)
    try:
        with open(path, "rb") as stream:
            return arrays.check_examples(name, *reader.read_npz(stream, name, "inputs", "labels"))
    except OSError as error:
        raise ValueError(f"Cannot read {name}: {error.strerror}. Name an .npz file.") from None


TASK = Task(read=reader.read_questions, make=_make)
