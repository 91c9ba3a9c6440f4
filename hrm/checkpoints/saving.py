"""Saves the weights of a training loop of one's own."""

import os
from pathlib import Path

import jax

from flyte_jax.internal import named_leaves
from hrm import parallel
from hrm.checkpoints import array_store, checkpoint
from hrm.checkpoints.checkpoint import BEST, Checkpoint
from hrm.config import Config
from hrm.data import Description
from hrm.model.architecture import Params


def save_checkpoint(
    path: str | os.PathLike[str],
    params: Params,
    config: Config,
    description: Description | None = None,
) -> None:
    """Writes a checkpoint that `load_checkpoint` and the commands read. All processes call it.

    Args:
      path: A new folder, or one that this function wrote, whose checkpoint is then replaced.
      params: The weights, with the names, shapes and types that `init` gives for `config`.
      config: The model.
      description: The `Dataset.description` of its training data, from which `solve` takes the
        task, and with which `eval` refuses data of another kind.
    """
    if not isinstance(description, Description | None):
        kind = type(description).__name__
        raise TypeError(f"Got a {kind} as the description. Pass a dataset's `.description`.")
    model = Checkpoint(parallel.fetch(params), config, description)
    _check_weights(model)
    if description:
        model.check_reads(description)
    if jax.process_index() == 0:
        _check_target(Path(path))
        # Under a new number, so that the older checkpoint stays until this one is whole.
        older = checkpoint.step_folders(best := Path(path, BEST))
        checkpoint.write(best, model, number=int(older[-1].name) + 1 if older else 0)


def _check_weights(model: Checkpoint) -> None:
    try:
        like = checkpoint.params_like(model.config, model.weight_format)
        array_store.check_like(dict(named_leaves(model.params)), like)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"they lack {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(
            f"The params do not fit the config: {cause}. Pass a tree like that of hrm.init."
        ) from None
    model.check_finite("Train again with a lower learning rate.")


def _check_target(path: Path) -> None:
    """Refuses to replace anything but saved or imported weights."""
    if not path.exists():
        return
    older = checkpoint.newest(path / BEST)
    if path.is_file() or any(entry.name != BEST for entry in path.iterdir()):
        raise ValueError(f"{path} holds a run or other files. Name a folder for this checkpoint.")
    if older and checkpoint.read_header(older).recipe:
        raise ValueError(f"{path} holds the best checkpoint of a run. Name another folder.")
