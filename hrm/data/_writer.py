"""Writes a dataset's directory, whole or not at all."""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np

from flyte_jax.internal import atomic
from hrm.data import _checksums
from hrm.data._directory import FIELDS, FORMAT_VERSION, SPLITS, array_path
from hrm.tasks._contents import LEFT_OUT, TEST_PUZZLES, Arrays, Contents, PathLike

_SET = "all"


def write(out: PathLike, task: str, contents: Contents, overwrite: bool) -> dict[str, int]:
    """Writes `contents` as the dataset `out`, and returns the number of groups in each split.

    After any failure, `out` is as it was.
    """
    groups = {}
    with atomic.draft_folder(out, overwrite=overwrite) as draft:
        atomic.write_text(draft / "identifiers.json", json.dumps(contents.identifiers) + "\n")
        for split, arrays in contents.splits.items():
            pieces = [arrays] if isinstance(arrays, Arrays) else arrays
            groups[split] = _write_split(draft / split, pieces, task, contents)
        if contents.test_puzzles:
            atomic.write_text(draft / TEST_PUZZLES, contents.test_puzzles + "\n")
        if contents.left_out:
            atomic.write_text(draft / LEFT_OUT, "".join(f"{line}\n" for line in contents.left_out))
        check_target(out, overwrite)  # Something may have appeared there meanwhile.
    return groups


def check_target(out: PathLike, overwrite: bool) -> None:
    """Refuses a place where writing a dataset would lose anything but an older dataset."""
    target = Path(os.path.realpath(atomic.find_folder(out)))
    folder = next(parent for parent in (target, *target.parents) if parent.exists())
    if not folder.is_dir():
        raise ValueError(f"Cannot write {out}: {folder} is a file. Name a folder.")
    if not os.access(folder, os.W_OK):
        raise ValueError(f"Cannot write {out}: {folder} is read-only. Write elsewhere.")
    if target == Path.cwd():
        raise ValueError(f"{out} is the current folder, which cannot be replaced. Name a new one.")
    if folder != target or not any(target.iterdir()):
        return
    ours = {target / "identifiers.json", target / LEFT_OUT, target / TEST_PUZZLES}
    for split in (target / name for name in SPLITS):
        ours |= {split, split / "dataset.json", *(array_path(split, _SET, f) for f in FIELDS)}
    if stranger := next((path for path in target.rglob("*") if path not in ours), None):
        raise ValueError(
            f"{out} holds {str(stranger.relative_to(target))!r}, which is no part of a dataset, "
            "so even --overwrite leaves it alone. Name a new or empty folder."
        )
    if not overwrite:
        raise ValueError(f"{out} already holds a dataset. Pass --overwrite, or name a new folder.")


class _ArrayFile:
    """A .npy file that grows by rows."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream, self.rows = stream, 0

    def append(self, array: np.ndarray) -> None:
        self.rows += len(array)
        # NumPy pads a header so that its length does not depend on the number of rows.
        header = {"descr": array.dtype.str, "fortran_order": False}
        self._stream.seek(0)
        np.lib.format.write_array_header_1_0(
            self._stream, header | {"shape": (self.rows, *array.shape[1:])}
        )
        self._stream.seek(0, os.SEEK_END)
        self._stream.write(np.ascontiguousarray(array).data)


def _write_arrays(paths: dict[str, Path], pieces: Iterable[Arrays]) -> tuple[int, int, int]:
    """Joins the pieces in the file of each field. Returns the examples, puzzles and groups."""
    with contextlib.ExitStack() as stack:
        files = {
            field: _ArrayFile(stack.enter_context(atomic.open_file(path)))
            for field, path in paths.items()
        }
        examples, puzzles = files["inputs"], files["puzzle_identifiers"]
        for piece in pieces:
            start = 1 if examples.rows else 0  # A piece's first offset is the last one's end.
            files["puzzle_indices"].append(piece.puzzle_indices[start:] + examples.rows)
            files["group_indices"].append(piece.group_indices[start:] + puzzles.rows)
            for field in "inputs", "labels", "puzzle_identifiers":
                files[field].append(getattr(piece, field))
    return examples.rows, puzzles.rows, files["group_indices"].rows - 1


def _write_split(folder: Path, pieces: Iterable[Arrays], task: str, contents: Contents) -> int:
    folder.mkdir()
    paths = {field: array_path(folder, _SET, field) for field in FIELDS}
    examples, puzzles, groups = _write_arrays(paths, pieces)
    fields: dict[str, object] = {
        "format_version": FORMAT_VERSION,
        "task": task,
        "pad_id": 0,
        "ignore_label_id": contents.ignore_label_id,
        "blank_identifier_id": 0,
        "vocab_size": contents.kind.vocab_size,
        "seq_len": contents.kind.seq_len,
        "num_puzzle_identifiers": len(contents.identifiers),
        "total_groups": groups,
        "mean_puzzle_examples": examples / puzzles,
        "sets": [_SET],
    }
    if contents.puzzle_emb_variants > 1:
        fields["puzzle_emb_variants"] = contents.puzzle_emb_variants
    if contents.test_puzzles:  # The TRM's authors read this field too.
        fields["total_puzzles"] = puzzles
    names = _checksums.of_json(contents.identifiers)
    fields[_checksums.FIELD] = _checksums.of_split(fields, names, paths.values())
    atomic.write_text(folder / "dataset.json", json.dumps(fields, indent=2) + "\n")
    return groups
