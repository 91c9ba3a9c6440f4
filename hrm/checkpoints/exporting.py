"""Writes a model as the authors' implementation stores one: a state dictionary and its config."""

import contextlib
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy
import yaml

import flyte_jax as fj
from flyte_jax.internal import atomic, named_leaves
from hrm import authors, upgrade
from hrm.checkpoints.checkpoint import Checkpoint
from hrm.config import Config, Level
from hrm.model.architecture import Params
from hrm.recipe import Recipe

CONFIG_NAME = "all_config.yaml"
OWN_SECTION = "flyte_jax"  # Their code ignores this key, and fails if `arch` has the data's sizes.
FORMAT_VERSION = 1

_PREFIX = "_orig_mod.model.inner."  # That of a compiled model inside its loss head.
_SIZES = "seq_len", "vocab_size", "num_puzzle_identifiers"
_FIRST_STATES: dict[str, Level] = {"H_init": "H", "L_init": "L"}
_THEIR_RECIPE_FIELDS = (
    "lr",
    "lr_min_ratio",
    "lr_warmup_steps",
    "weight_decay",
    "beta1",
    "beta2",
    "puzzle_emb_lr",
    "puzzle_emb_weight_decay",
    "seed",
)
# What their training does, in the fields that it has no setting for.
_THEIR_TRAINING = {
    "average_decay": 0.0,
    "weight_format": "float32",
    "moment_format": "float32",
    "augment": False,
    "extra_clues": 0.0,
    "muon_lr": 0.0,
    "clip_norm": 0.0,
    "auxiliary_loss": 0.0,
    "feedback_noise": 0.0,
}
_ONLY_FOR_TRAINING = "halt_loss_weight", "remat"  # Of a config. They change no output.


def export_checkpoint(model: Checkpoint, path: Path) -> None:
    """Writes the safetensors file `path`, and `CONFIG_NAME` beside it. It replaces neither."""
    config_path, text = path.with_name(CONFIG_NAME), yaml.safe_dump(_settings(model))
    if path.exists() or path == config_path:
        raise ValueError(f"{path} is taken. Name a new file, such as model.safetensors.")
    _check_config(config_path, text)
    path.parent.mkdir(parents=True, exist_ok=True)
    arrays = state_dict(model.params)
    # The authors assign what they load, so their first states keep the type that they have here.
    for name, level in _FIRST_STATES.items():
        arrays[name] = arrays[name].astype(model.config.dtype(level))
    with atomic.open_file(path, overwrite=False) as stream:
        named = {_PREFIX + name: array for name, array in arrays.items()}
        stream.write(safetensors.numpy.save(named, metadata={"format": "pt"}))
        stream.flush()  # If the weights do not fit, no config is left behind.
        with contextlib.suppress(FileExistsError):
            atomic.write_text(config_path, text, overwrite=False)
        _check_config(config_path, text)


def _check_config(path: Path, text: str) -> None:
    if path.exists() and path.read_bytes() != text.encode():
        raise ValueError(f"{path} describes another model. Export to another folder.")


def state_dict(params: Params) -> dict[str, np.ndarray]:
    """Returns the parameters as float32 arrays, under the authors' names without a prefix."""
    decoded = named_leaves(jax.jit(fj.decode_tree)(params))
    return {name: np.ascontiguousarray(array, np.float32) for name, array in decoded}


def own_options(model: Checkpoint) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the options in use that the authors' code lacks: the model's, and training's."""
    unsupported = _theirs(model.config).unsupported.items()
    of_model = _own_config_fields(model.config)
    if not model.config.puzzle_emb_ndim:
        of_model.pop("puzzle_emb_variants", None)
    of_model |= {name: value for name, value in unsupported if getattr(model.config, name) == value}
    of_training = _own_recipe_fields(model.recipe, model.config) if model.recipe else {}
    of_training |= {name: of_model.pop(name) for name in _ONLY_FOR_TRAINING if name in of_model}
    return of_model, of_training


def _own_config_fields(config: Config) -> dict[str, Any]:
    """Returns the fields that their settings lack, but for those that `import` would fill in."""
    theirs = list(_theirs(config).fields)
    theirs += ["architecture"] if config.architecture in authors.BY_ARCHITECTURE else []
    own = {name: getattr(config, name) for name in upgrade.CONFIG if name not in theirs}
    return {name: value for name, value in own.items() if value != upgrade.CONFIG[name]}


def _own_recipe_fields(recipe: Recipe, config: Config) -> dict[str, Any]:
    theirs = dict(_THEIR_TRAINING)
    if _their_average(recipe, config):
        theirs |= {"average_decay": recipe.average_decay, "average_warmup": False}
    return {name: own for name, value in theirs.items() if (own := getattr(recipe, name)) != value}


def _theirs(config: Config) -> authors.Implementation:
    """Returns their code for the architecture. One of your own is written as their HRM is."""
    other = authors.HRM._replace(name=config.architecture, unsupported={})
    return authors.BY_ARCHITECTURE.get(config.architecture, other)


def _their_average(recipe: Recipe, config: Config) -> dict[str, Any]:
    """Returns the settings of the weights' moving average, which only the TRM's code has."""
    has_one = _theirs(config).has_average and recipe.average_decay
    return {"ema": True, "ema_rate": recipe.average_decay} if has_one else {}


def _settings(model: Checkpoint) -> dict[str, Any]:
    """Returns every setting that their code requires. An imported model gets their recipe."""
    config, description, recipe = model.config, model.description, model.recipe or Recipe(steps=1)
    epoch = description.total_groups * description.mean_puzzle_examples if description else 0
    return {
        "arch": {
            "name": _theirs(config).name,
            "loss": {"name": "losses@ACTLossHead", "loss_type": config.loss_type},
            **{name: getattr(config, name) for name in _theirs(config).fields},
        },
        **_theirs(config).data_setting,
        "global_batch_size": recipe.batch_size,
        "epochs": max(1, round(recipe.steps * recipe.batch_size / epoch)) if epoch else 1,
        **{name: getattr(recipe, name) for name in _THEIR_RECIPE_FIELDS},
        **_their_average(recipe, config),
        OWN_SECTION: {
            "format_version": FORMAT_VERSION,
            "arch": {name: getattr(config, name) for name in _SIZES} | _own_config_fields(config),
            "weight_format": model.weight_format,
            "description": description and json.loads(description.to_json()),
        },
    }
