"""Writes a dataset's directory, whole or not at all."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

from hrm.data._directory import FORMAT_VERSION, SPLITS, PathLike, array_path

LEFT_OUT = "left_out.txt"

_SET = "all"
_FIELDS = "inputs", "labels", "puzzle_indices", "group_indices", "puzzle_identifiers"


def check_target(out: PathLike, overwrite: bool) -> None:
    """Refuses a place where writing a dataset would lose anything but an older dataset."""
    target = Path(os.path.realpath(out))
    folder = next(parent for parent in (target, *target.parents) if parent.exists())
    if not folder.is_dir():
        raise ValueError(f"Cannot write {out}: {folder} is a file. Name a folder.")
    if not os.access(folder, os.W_OK):
        raise ValueError(f"Cannot write {out}: {folder} is read-only. Write elsewhere.")
    if target == Path.cwd():
        raise ValueError(f"{out} is the current folder, which cannot be replaced. Name a new one.")
    if folder != target or not any(target.iterdir()):
        return
    ours = {target / "identifiers.json", target / LEFT_OUT}
    for split in (target / name for name in SPLITS):
        ours |= {split, split / "dataset.json", *(array_path(split, _SET, f) for f in _FIELDS)}
    if stranger := next((path for path in target.rglob("*") if path not in ours), None):
        raise ValueError(
            f"{out} holds {str(stranger.relative_to(target))!r}, which is no part of a dataset, "
            "so even --overwrite leaves it alone. Name a new or empty folder."
        )
    if not overwrite:
        raise ValueError(f"{out} already holds a dataset. Pass --overwrite, or name a new folder.")


@contextlib.contextmanager
def drafting(out: PathLike, overwrite: bool) -> Iterator[Path]:
    """Yields an empty folder, which takes the place of `out` when the block ends well."""
    target = Path(os.path.realpath(out))  # A symbolic link stays one.
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".hrm-data-") as folder:
        draft, old = Path(folder, "new"), Path(folder, "old")
        draft.mkdir()
        yield draft
        check_target(out, overwrite)  # Something may have appeared there meanwhile.
        try:
            if target.exists():
                target.rename(old)
            draft.rename(target)
        finally:
            if old.exists() and not target.exists():
                old.rename(target)


def write_split(
    folder: Path, inputs: np.ndarray, labels: np.ndarray, task: str, vocab_size: int
) -> None:
    """Writes tokens of the shape (groups, copies, seq_len). Each puzzle is one example."""
    groups, copies, seq_len = inputs.shape
    offsets = np.arange(groups * copies + 1, dtype=np.int32)
    rows = inputs.reshape(-1, seq_len), labels.reshape(-1, seq_len)
    arrays = *rows, offsets, offsets[::copies], np.zeros(groups * copies, np.int32)
    folder.mkdir()
    for field, array in zip(_FIELDS, arrays, strict=True):
        with _durable(array_path(folder, _SET, field)) as stream:
            np.save(stream, array)
    description = {
        "format_version": FORMAT_VERSION,
        "task": task,
        "pad_id": 0,
        "ignore_label_id": 0,
        "blank_identifier_id": 0,
        "vocab_size": vocab_size,
        "seq_len": seq_len,
        "num_puzzle_identifiers": 1,
        "total_groups": groups,
        "mean_puzzle_examples": 1,
        "sets": [_SET],
    }
    write_lines(folder / "dataset.json", [json.dumps(description, indent=2)])


def write_identifiers(folder: Path) -> None:
    write_lines(folder / "identifiers.json", [json.dumps(["<blank>"])])


def write_lines(path: Path, lines: list[str]) -> None:
    with _durable(path) as stream:
        stream.writelines(f"{line}\n".encode() for line in lines)


@contextlib.contextmanager
def _durable(path: Path) -> Iterator[BinaryIO]:
    """Without the sync, a power cut could leave the dataset's name without its data."""
    with path.open("wb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
