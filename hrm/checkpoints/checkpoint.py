"""Checkpoints: weights, and all that is needed to use them or to train on.

A run's folder holds the folders `best` and `latest`. Each holds one checkpoint, in a folder named
after its step. A new checkpoint gets that name only when it has been read back and synced, and the
older one goes only then, so a kill at any moment leaves a whole checkpoint.
"""

import contextlib
import dataclasses
import json
import os
import shutil
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

import flyte_jax as fj
from flyte_jax.internal import atomic, named_leaves, printable
from hrm import upgrade
from hrm.checkpoints import array_store, manifest
from hrm.config import DATA_FIELDS, Config
from hrm.data import Description
from hrm.model import position_tables, weights
from hrm.model.architecture import Params, architecture_of
from hrm.recipe import Recipe
from hrm.training.step import TrainState, init_training

BEST, LATEST = "best", "latest"

# What a kill leaves of a checkpoint that was being written or deleted. Version 1 used the second.
_DRAFTS = f"{atomic.DRAFT_PREFIX}*", "unfinished"


class DamagedError(ValueError):
    """A checkpoint's files are missing, or are not as they were written."""


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """A model, and where it came from.

    Attributes:
      params: The weights.
      config: The model.
      description: The data that it was trained on, unless it was imported without any.
      recipe: How it was trained, unless it was imported.
      step: The updates that it has had here.
      averaged: Whether `params` is the moving average of the weights.
      score: Its exact accuracy and token accuracy in validation, if that chose it.
      fingerprints: The `Dataset.fingerprint` of each split that it was trained or validated on.
      origin: The absolute path of the checkpoint that its run began from, if any.
      preset: The name of the preset that its run began with, if that is known.
    """

    params: Params = dataclasses.field(repr=False)
    config: Config
    description: Description | None = None
    recipe: Recipe | None = None
    step: int = 0
    averaged: bool = False
    score: tuple[float, ...] = ()
    fingerprints: Mapping[str, str] = dataclasses.field(default_factory=dict, repr=False)
    origin: str | None = None
    preset: str | None = None

    @property
    def weight_format(self) -> str:
        """The name of the format that the matrices are stored in."""
        matrix = self.params["lm_head"]["weight"]
        return str(matrix.format if isinstance(matrix, fj.FlyteArray) else matrix.dtype)

    def check_reads(self, description: Description) -> None:
        """Raises ValueError unless the model can read the data described."""
        if self.description:
            self.description.check_compatible(description)
        for name in DATA_FIELDS if self.config.puzzle_emb_ndim else ("seq_len", "vocab_size"):
            if (own := getattr(self.config, name)) != (other := getattr(description, name)):
                raise ValueError(
                    f"The model has {name} {own}, but this dataset has {other}. Use a dataset like "
                    "the model's, or train a model on this one."
                )

    def check_finite(self, remedy: str) -> None:
        """Raises ValueError if a weight is infinite or NaN. A flyte is if its first plane is."""
        for name, array in named_leaves(self.params):
            if not np.isfinite(array).all():
                raise ValueError(f"{name.removesuffix('.hi')} is not finite. {remedy}")

    def __str__(self) -> str:
        kind = "moving average" if self.averaged else "weights"
        return f"the {kind} at step {self.step:,}" if self.recipe else "saved or imported weights"


def load_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Returns the best checkpoint of a run's folder. If it has none, warns and returns the latest.

    To choose, name the folder's `best` or `latest`.
    """
    folder, notice = locate(path)
    if notice:
        warnings.warn(printable(notice), stacklevel=2)
    checkpoint = read(folder)
    return dataclasses.replace(checkpoint, params=jax.device_put(checkpoint.params))


def locate(path: str | os.PathLike[str]) -> tuple[Path, str | None]:
    """Returns the step's folder that `path` stands for, and why if that is not a run's best."""
    path = Path(path)
    if folder := path if (path / manifest.NAME).exists() else newest(path / BEST):
        return folder, None
    if folder := newest(path / LATEST):
        return folder, f"Opened the latest checkpoint, {folder}, because {why_none(path / BEST)}."
    if folder := newest(path):
        return folder, None
    if not path.is_dir():
        cause = f"{path} is not a folder"
    else:
        cause = why_none(next((path / n for n in (BEST, LATEST) if step_folders(path / n)), path))
    remedy = "Name the --out of `python -m hrm train` or `python -m hrm import`."
    raise ValueError(f"{cause}. {_way_out(path) or _way_out(path.parent) or remedy}")


def step_folders(parent: Path) -> list[Path]:
    """Returns the folders in `best` or `latest` that are named after a step, oldest first."""
    folders = (path for path in parent.glob("*") if path.name.isdecimal() and path.is_dir())
    return sorted(folders, key=lambda folder: int(folder.name))


def drafts(parent: Path) -> list[Path]:
    """Returns what killed saves have left in `best` or `latest`."""
    return [path for pattern in _DRAFTS for path in parent.glob(pattern)]


def newest(parent: Path) -> Path | None:
    """Returns the folder of the checkpoint in `best` or `latest`, if there is one."""
    return next((f for f in step_folders(parent)[::-1] if (f / manifest.NAME).exists()), None)


def why_none(parent: Path) -> str:
    """Returns a clause that says why `newest(parent)` is None."""
    if folders := step_folders(parent):
        return f"{folders[-1]} has no {manifest.NAME}"
    return f"{parent} holds no checkpoint"


def write(
    parent: Path,
    checkpoint: Checkpoint,
    state: TrainState | None = None,
    number: int | None = None,
    overwrite: bool = True,
) -> None:
    """Replaces the checkpoint in `best` or `latest`. With `state`, a run can resume from it.

    Its folder is named `number`, by default its step. Without `overwrite`, of two processes that
    write that folder only one succeeds.
    """
    target = parent / str(checkpoint.step if number is None else number)
    for leftover in drafts(parent) if overwrite else ():
        shutil.rmtree(leftover)
    trees: dict[str, Any] = {"params": checkpoint.params}
    if state is not None:
        trees["training"] = state._replace(params=None)
    with atomic.draft_folder(target, overwrite=overwrite) as draft:
        checksums = {name: array_store.write(draft / name, tree) for name, tree in trees.items()}
        manifest.write(draft, _fields(checkpoint) | {"checksums": checksums})
        _read_back(draft, trees)
    for older in step_folders(parent):
        if older != target:  # Renamed first, so that a kill leaves no half of it under its step.
            shutil.rmtree(older.rename(parent / f"{atomic.DRAFT_PREFIX}old"))


def read(folder: Path) -> Checkpoint:
    """Returns the checkpoint in a step's folder, with NumPy arrays for its weights."""
    header = read_header(folder)
    # If its architecture or the task of its tables is not installed, that is no damage.
    architecture_of(header.config)
    position_tables.parameters(header.config)
    with _opening(folder) as fields:
        like = params_like(header.config, fields["weight_format"])
        params = array_store.read(folder / "params", like, fields["checksums"]["params"])
    return dataclasses.replace(header, params=params)


def params_like(config: Config, weight_format: str) -> Params:
    """Returns the shapes and types of a model's parameters."""
    return jax.eval_shape(lambda: weights.init(jax.random.key(0), config, weight_format))


def read_header(folder: Path) -> Checkpoint:
    """Returns the checkpoint in a step's folder with no `params`, and reads none of its arrays."""
    with _opening(folder) as fields:
        description, recipe = fields["description"], fields["recipe"]
        return Checkpoint(
            {},
            Config(**upgrade.config(fields["config"])),
            description and Description.from_json(json.dumps(description)),
            recipe and Recipe(**upgrade.recipe(recipe)),
            int(fields["step"]),
            bool(fields["averaged"]),
            tuple(map(float, fields["score"])),
            dict(fields["fingerprints"]),
            fields.get("origin"),
            fields.get("preset"),
        )


def read_state(folder: Path, checkpoint: Checkpoint) -> TrainState:
    """Returns the training state that was written beside `checkpoint`."""
    with _opening(folder) as fields:
        like = init_training.eval_shape(checkpoint.config, checkpoint.recipe)._replace(params=None)
        state = array_store.read(folder / "training", like, fields["checksums"]["training"])
        return state._replace(params=checkpoint.params)


def _fields(checkpoint: Checkpoint) -> dict[str, Any]:
    description, recipe = checkpoint.description, checkpoint.recipe
    return {
        "config": dataclasses.asdict(checkpoint.config),
        "weight_format": checkpoint.weight_format,
        "description": description and json.loads(description.to_json()),
        "fingerprints": dict(checkpoint.fingerprints),
        "recipe": recipe and dataclasses.asdict(recipe),
        "step": checkpoint.step,
        "averaged": checkpoint.averaged,
        "score": checkpoint.score,
        **({"origin": checkpoint.origin} if checkpoint.origin else {}),
        **({"preset": checkpoint.preset} if checkpoint.preset else {}),
    }


def _read_back(draft: Path, trees: dict[str, Any]) -> None:
    """Raises OSError unless `draft` opens as any checkpoint does, to the bits of `trees`."""
    try:
        found: dict[str, Any] = {"params": (saved := read(draft)).params}
        if "training" in trees:
            found["training"] = read_state(draft, saved)._replace(params=None)
    except DamagedError as error:
        raise OSError(f"it does not read back: {error.__cause__}") from error
    pairs = zip(jax.tree.leaves(found), jax.tree.leaves(trees), strict=True)
    if any(np.asarray(x).tobytes() != np.asarray(y).tobytes() for x, y in pairs):
        raise OSError("it reads back with other values")


def _way_out(parent: Path) -> str | None:
    """Returns a sentence that names the checkpoint beside a run's `best` or `latest`, if any."""
    other = {BEST: LATEST, LATEST: BEST}.get(parent.name)
    if other and newest(sibling := parent.with_name(other)):
        return f"To use the run's {other} checkpoint, name {sibling} as the checkpoint."
    return None


@contextlib.contextmanager
def _opening(folder: Path) -> Iterator[dict[str, Any]]:
    """Yields a manifest's fields, and turns any fault of the checkpoint into a DamagedError."""
    try:
        yield manifest.read(folder)
    except manifest.VersionError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        cause = f"{manifest.NAME} lacks {error}" if isinstance(error, KeyError) else str(error)
        raise DamagedError(
            f"The checkpoint {folder} is damaged: {cause.rstrip('.')}. Restore it from a copy. "
            + (_way_out(folder.parent) or "Or use another.")
        ) from error
