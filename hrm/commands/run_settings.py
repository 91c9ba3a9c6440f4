"""The model and the recipe that `train` runs: a preset's or a saved run's, and then the flags."""

import argparse
import dataclasses
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from flyte_jax.internal import printable
from hrm import data, fields, tasks
from hrm.checkpoints import checkpoint
from hrm.checkpoints.checkpoint import Checkpoint
from hrm.commands import options
from hrm.config import DATA_FIELDS, Config, sizes_of
from hrm.model.architecture import architecture_of
from hrm.recipe import Recipe
from hrm.training.presets import PRESETS
from hrm.training.step import check_recipe

MODEL_FIELDS = [name for name in fields.names(Config) if name not in DATA_FIELDS]

_CHECKED_AT_ONCE = 1024  # Examples.


class Settings(NamedTuple):
    """A run's model and recipe, and the checkpoint and the preset that it began from."""

    config: Config
    recipe: Recipe
    init: Path | None
    preset: str | None


class _Start(NamedTuple):
    """The fields of the config and the recipe before the flags, and the epochs if they count."""

    config: dict[str, Any]
    recipe: dict[str, Any]
    epochs: int | None = None


def choose(args: argparse.Namespace, training: data.Dataset, saved: Checkpoint | None) -> Settings:
    """Returns the settings that the flags ask for. A run that is `saved` keeps its own."""
    description, init = training.description, _origin(args, saved)
    if saved and saved.recipe:
        _check_preset(args, saved)
        start, preset = _Start(vars(saved.config), vars(saved.recipe)), saved.preset
    else:
        start, preset = _from_preset(args, training, init), args.preset
    config = _config(args, description, start)
    recipe = _recipe(args, description, start, config)
    check_recipe(recipe, config, tasks.find(description.task))
    _refuse_idle_flags(args, start.config | start.recipe, config, recipe)
    _warn_if_unordered(config)
    return Settings(config, recipe, init, preset)


def _origin(args: argparse.Namespace, saved: Checkpoint | None) -> Path | None:
    """Returns the checkpoint that the run begins from, or began from if it is `saved`."""
    named = Path(args.init).resolve() if args.init else None
    if not saved:
        return named
    origin = Path(saved.origin) if saved.origin else None
    if named and named != origin:
        raise ValueError(
            f"The run in {args.out} began from {origin or 'fresh weights'}, not from {named}. "
            "To resume it, leave out --init. To start from that checkpoint, name a new folder."
        )
    return origin


def _check_preset(args: argparse.Namespace, saved: Checkpoint) -> None:
    if saved.preset and args.given.get("preset", saved.preset) != saved.preset:
        raise ValueError(
            f"The run in {args.out} began with --preset={saved.preset}, not {args.preset}. To "
            "resume it, leave out --preset. To start afresh, name a new folder."
        )


def _from_preset(args: argparse.Namespace, training: data.Dataset, init: Path | None) -> _Start:
    task = training.description.task
    preset = PRESETS[args.preset].for_task(task)
    if init:
        source = checkpoint.read_header(checkpoint.locate(init)[0])
        preset = preset._replace(config=vars(source.config))
    recipe = {"steps": 1, **preset.recipe_for(task)}
    if recipe["augment"] and args.augment is not False and (reason := _why_not_augment(training)):
        if args.augment:
            raise ValueError(f"--augment does not apply to {args.data}: {reason}. Leave it out.")
        print(f"Training without symmetries, because of {printable(args.data)}: {reason}.")
        recipe["augment"] = False
    return _Start(preset.config_for(task), recipe, preset.epochs)


def _why_not_augment(training: data.Dataset) -> str | None:
    if objection := tasks.find(training.description.task).why_not_augment:
        size = min(_CHECKED_AT_ONCE, len(training))
        for number, batch in enumerate(training.test_batches(size)):
            real = len(training) - number * size
            if reason := objection(batch["inputs"][:real], batch["labels"][:real]):
                return reason
    return None


def _config(args: argparse.Namespace, description: data.Description, start: _Start) -> Config:
    given = options.given(args, MODEL_FIELDS)
    if given.get("position_tables", "") not in ("", description.task):
        raise ValueError(
            f"Got --position_tables={args.position_tables}, but the task of {args.data} is "
            f"{description.task or 'plain tokens'}. Name the data's own task, or leave it empty."
        )
    return Config(**{**start.config, **given, **sizes_of(description)})


def _recipe(
    args: argparse.Namespace, description: data.Description, start: _Start, config: Config
) -> Recipe:
    given = options.given(args, fields.names(Recipe))
    without_feedback: dict[str, Any] = {} if config.answer_feedback else {"feedback_noise": 0.0}
    recipe = Recipe(**start.recipe | without_feedback | given)
    task = tasks.find(description.task)
    offers = task.augment, task.takes_extra_clues, task.auxiliary_loss
    for name, offered in zip(("augment", "extra_clues", "auxiliary_loss"), offers, strict=True):
        if given.get(name) and not offered:
            raise ValueError(
                f"--{name} does not apply to {args.data}, whose task is "
                f"{description.task or 'plain tokens'}. Leave it out."
            )
    if args.epochs is not None and ("steps" in given or args.epochs < 1):
        raise ValueError(f"Got --epochs={args.epochs}. Give at least 1, and no --steps with it.")
    if "steps" not in given and (epochs := args.epochs or start.epochs):
        examples = epochs * description.total_groups * description.mean_puzzle_examples
        return dataclasses.replace(recipe, steps=max(1, int(examples / recipe.batch_size)))
    return recipe


def _refuse_idle_flags(
    args: argparse.Namespace, start: dict[str, Any], config: Config, recipe: Recipe
) -> None:
    """Raises ValueError if a flag changes a field that nothing reads."""
    ignored, is_rope = architecture_of(config).ignores, config.pos_encodings == "rope"
    why_idle = {
        "pos_encodings": is_rope and config.mlp_t and "without --nomlp_t",
        "rope_theta": not is_rope and "without --pos_encodings=rope",
        "muon_momentum": not recipe.muon_lr and "without --muon_lr",
        "muon_weight_decay": not recipe.muon_lr and "without --muon_lr",
        "average_warmup": not recipe.average_decay and "without --average_decay",
        **dict.fromkeys(ignored, f"with --architecture={config.architecture}"),
    }
    before = {**vars(Config), **vars(Recipe), **start}
    for name, value in options.given(args, why_idle).items():
        if why_idle[name] and value not in (before[name], ignored.get(name)):
            raise ValueError(f"--{name}={value} has no effect {why_idle[name]}. Leave it out.")


def _warn_if_unordered(config: Config) -> None:
    """Such a model trains, but learns no puzzle."""
    has_positions = config.pos_encodings != "none" or config.position_tables or config.mlp_t
    if architecture_of(config).needs_positions and not has_positions:
        warnings.warn(
            "With pos_encodings=none and no position_tables, attention cannot tell one position "
            "from another. Add --pos_encodings=rope.",
            stacklevel=1,
        )
