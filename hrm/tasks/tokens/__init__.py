"""Plain tokens: data of no known task, which is trained on and scored by its labels alone."""

import dataclasses
from collections.abc import Sequence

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
    examples = _read_all(request.inputs)
    test = _read_all(request.test_inputs) if request.test_inputs else None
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


def _read_all(paths: Sequence[PathLike]) -> Examples:
    parts = list(map(_read, paths))
    for path, part in zip(paths, parts, strict=True):
        if (length := part.inputs.shape[1]) != (first := parts[0].inputs.shape[1]):
            raise ValueError(
                f"The rows of {printable(path)} have {length} tokens, but those of "
                f"{printable(paths[0])} have {first}. Pad them to one length."
            )
    return Examples(*map(np.concatenate, zip(*parts, strict=True))) if parts[1:] else parts[0]


def _read(path: PathLike) -> Examples:
    name = printable(path)
    try:
        with open(path, "rb") as stream:
            return arrays.check_examples(name, *reader.read_npz(stream, name, "inputs", "labels"))
    except OSError as error:
        raise ValueError(f"Cannot read {name}: {error.strerror}. Name an .npz file.") from None


TASK = Task(read=reader.read_questions, make=_make)
