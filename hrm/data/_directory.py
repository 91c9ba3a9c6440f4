"""Opens a dataset's directory, and says what is wrong with one that does not open."""

import dataclasses
import json
import reprlib
import warnings
from pathlib import Path
from typing import Any

import numpy as np

from flyte_jax.internal import atomic, excerpt
from hrm import tasks
from hrm.data import _checksums
from hrm.data._dataset import Dataset
from hrm.data._description import Description, describe
from hrm.tasks._contents import Arrays, PathLike

FORMAT_VERSION = 1
SPLITS = ("train", "valid", "test")
FIELDS = [field.name for field in dataclasses.fields(Arrays)]

_SAMPLED_EXAMPLES = 64  # Of each set, to tell the task of data that names none.


def splits(directory: PathLike) -> list[str]:
    """Returns those of "train", "valid" and "test" that the dataset has."""
    root = atomic.find_folder(directory)
    if found := [split for split in SPLITS if (root / split).is_dir()]:
        return found
    if (root / "dataset.json").exists():
        raise ValueError(f"{root} is one split of a dataset. Name the folder above it.")
    cause = "has no folder train, valid or test" if root.is_dir() else "is not a folder"
    raise ValueError(
        f"{root} {cause}. Name a dataset, or build one with `python -m hrm data --out=DIR`."
    )


def load(directory: PathLike, split: str) -> Dataset:
    """Opens the split "train", "valid" or "test". Its examples stay on disk, memory-mapped.

    It reads each file once, and warns if one differs from the checksum that it was built with.
    """
    dataset, changes = _open(directory, split, verify=True)
    if changes:
        warnings.warn(changes, stacklevel=2)
    return dataset


def check_intact(directory: PathLike, split: str) -> None:
    """Raises ValueError where `load` would warn. Training and scoring need the data as built."""
    if changes := _open(directory, split, verify=True)[1]:
        raise ValueError(changes)


def peek(directory: PathLike, split: str | None = None) -> Dataset:
    """As `load`, without reading the files through. By default it opens the first split."""
    return _open(directory, split or splits(directory)[0], verify=False)[0]


def _open(directory: PathLike, split: str, verify: bool) -> tuple[Dataset, str | None]:
    if split not in (present := splits(directory)):
        raise ValueError(f"{directory} has no split {split!r}. Choose from {', '.join(present)}.")
    folder = atomic.find_folder(directory) / split
    fields = _read_json(folder / "dataset.json", dict)
    description, names = _describe(folder, fields)
    sets = [_read_set(folder, name, description) for name in description.sets]
    paths = [array_path(folder, name, field) for name in description.sets for field in FIELDS]
    digest = description.identifiers_digest
    changes = _checksums.changes(folder, fields, digest, paths) if verify else None
    if "task" not in fields:
        description = dataclasses.replace(description, task=_recognise(sets, description))
    return Dataset(str(folder), description, sets, names), changes


def array_path(folder: Path, set_name: str, field: str) -> Path:
    return folder / f"{set_name}__{field}.npy"


def _malformed(path: Path, cause: str) -> ValueError:
    return ValueError(f"Cannot load {path}: {cause}. Copy or build the dataset again.")


def _check_is_file(path: Path) -> None:
    if not path.is_file():
        raise _malformed(path, "it is not a file" if path.exists() else "it is missing")


def _refused(path: Path, cause: str) -> ValueError:
    return ValueError(f"Cannot load {path}: {cause}. {excerpt(path)}")


def _read_json(path: Path, kind: type) -> Any:
    _check_is_file(path)
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise _refused(path, f"it is not JSON ({error})") from None
    if not isinstance(value, kind):
        raise _malformed(path, f"it must hold a {kind.__name__}, but holds {reprlib.repr(value)}")
    return value


def _describe(folder: Path, fields: dict[str, Any]) -> tuple[Description, list[str]]:
    """Returns a split's description, and the name of each puzzle identifier."""
    path, names_path = folder / "dataset.json", folder.parent / "identifiers.json"
    version = fields.get("format_version", FORMAT_VERSION)
    if not isinstance(version, int | float):
        raise _malformed(path, f"format_version must be a number, but got {reprlib.repr(version)}")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {reprlib.repr(version)}, but this release reads version "
            f"{FORMAT_VERSION}. Upgrade flyte-jax."
        )
    names = _read_json(names_path, list)
    digest = _checksums.of_json(names)
    try:
        description = describe({"task": None, **fields, "identifiers_digest": digest})
    except ValueError as error:
        raise _malformed(path, str(error)) from None
    if len(names) != (count := description.num_puzzle_identifiers):
        raise _malformed(names_path, f"it lists {len(names)} names, but {path} says {count}")
    return description, list(map(str, names))


def _recognise(sets: list[Arrays], description: Description) -> str | None:
    """Returns the name of the built-in task that evenly spaced examples all fit, if any."""
    rows = [np.linspace(0, len(part.inputs) - 1, _SAMPLED_EXAMPLES, dtype=int) for part in sets]
    inputs = np.concatenate([part.inputs[some] for part, some in zip(sets, rows, strict=True)])
    labels = np.concatenate([part.labels[some] for part, some in zip(sets, rows, strict=True)])
    for name in tasks.built_in():
        recognises = tasks.find(name).recognises
        if recognises and recognises(inputs, labels, description.vocab_size):
            return name
    return None


def _map_integers(path: Path, ndim: int) -> np.ndarray:
    _check_is_file(path)
    try:
        array = np.lib.format.open_memmap(path, mode="r")  # Unlike np.load, it cannot unpickle.
    except PermissionError:
        raise
    except Exception as error:  # NumPy's header parser lets many kinds of error through.
        cause = f"it is cut short, pickled or not a NumPy .npy file ({error})"
        raise _refused(path, cause) from None
    if array.dtype.kind not in "iu" or array.ndim != ndim:
        found = f"{array.dtype.name} of shape {array.shape}"
        raise _malformed(path, f"it must hold integers in {ndim} dimensions, but holds {found}")
    return array


def _read_set(folder: Path, name: str, description: Description) -> Arrays:
    def read(field: str, ndim: int) -> tuple[np.ndarray, Path]:
        path = array_path(folder, name, field)
        return _map_integers(path, ndim), path

    inputs, path = read("inputs", 2)
    if inputs.shape[1] != description.seq_len or not len(inputs):
        rule = f"it must have rows of seq_len {description.seq_len}"
        raise _malformed(path, f"{rule}, but has the shape {inputs.shape}")

    labels, path = read("labels", 2)
    if labels.shape != inputs.shape:
        raise _malformed(path, f"its shape is {labels.shape}, but the inputs' is {inputs.shape}")

    puzzle_indices, path = read("puzzle_indices", 1)
    _check_offsets(path, puzzle_indices, len(inputs), "examples")
    puzzles = len(puzzle_indices) - 1

    group_indices, path = read("group_indices", 1)
    _check_offsets(path, group_indices, puzzles, "puzzles")

    identifiers, path = read("puzzle_identifiers", 1)
    if len(identifiers) != puzzles:
        raise _malformed(path, f"it has {len(identifiers)} identifiers for {puzzles} puzzles")
    count = description.num_puzzle_identifiers
    if len(strays := identifiers[(identifiers < 0) | (identifiers >= count)]):
        raise _malformed(path, f"it holds {strays[0]}, but num_puzzle_identifiers is {count}")
    return Arrays(inputs, labels, puzzle_indices, group_indices, identifiers)


def _check_offsets(path: Path, offsets: np.ndarray, total: int, what: str) -> None:
    ends = offsets[:1].tolist() + offsets[-1:].tolist()
    if ends != [0, total] or np.any(offsets[1:] <= offsets[:-1]):
        rule = f"its offsets must rise strictly from 0 to the number of {what}, {total}"
        raise _malformed(path, f"{rule}, but are {np.array2string(offsets, threshold=8)}")
