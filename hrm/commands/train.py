"""Trains a model, or resumes the run that is in --out."""

import argparse
import contextlib
import dataclasses
import signal
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from flyte_jax.internal import Parser, printable
from hrm import data, fields, parallel, tasks
from hrm.checkpoints import checkpoint
from hrm.checkpoints.checkpoint import Checkpoint
from hrm.commands import options
from hrm.config import DATA_FIELDS, Config, sizes_of
from hrm.recipe import Recipe
from hrm.training.job import TrainingJob, differences
from hrm.training.loop import train
from hrm.training.presets import PRESETS, SUPERSEDED, Preset
from hrm.training.step import check_recipe

_MODEL_FIELDS = [name for name in fields.names(Config) if name not in DATA_FIELDS]
_JOB_FIELDS = "validate_every", "validation_size", "log_every", "time_limit", "tensorboard"


def define_flags(parser: Parser) -> None:
    add, path = parser.add_flag, options.path
    add("data", path, "Name the dataset's folder.", required=True)
    add("out", path, "Name the folder for the checkpoints, log and curve.", required=True)
    options.define_preset(parser)
    help = "Start from this checkpoint's model and weights. The preset then gives only the recipe."
    add("init", path, help)
    add("epochs", int, "Make this many passes over the data, in place of --steps.")
    options.define_fields(parser, Config, _MODEL_FIELDS)
    options.define_fields(parser, Recipe, fields.names(Recipe))
    options.define_fields(parser, TrainingJob, _JOB_FIELDS)
    options.define_plan(parser)
    add("coordinator", str, "To train in several processes, give HOST:PORT of process 0.")
    add("processes", int, "This many processes train together.")
    add("process_id", int, "Give this process's number among them, from 0.")


def run(args: argparse.Namespace) -> None:
    folder, out = args.data, Path(args.out)
    training = data.load(folder, "train")
    latest = checkpoint.newest(out / checkpoint.LATEST)
    saved = checkpoint.read_header(latest) if latest else None
    init = _origin(args, saved)
    preset = _preset(args, training.description, saved, init)
    config = _config(args, training.description, preset)
    recipe = _recipe(args, training.description, preset, saved)
    check_recipe(recipe, config, tasks.find(training.description.task))
    _warn_if_unordered(config)
    _warn_of_idle_flags(args, preset, config, recipe)
    _join_processes(args)
    mesh = parallel.all_devices()
    plan = options.plan(args, config, parallel.rows_per_device(recipe.batch_size, mesh.size))
    if "valid" in data.splits(folder):
        validation = data.load(folder, "valid")
    else:
        print(f"{printable(folder)} has no valid split, so a sample of train chooses the best.")
        validation = training
    settings: dict[str, Any] = {
        "validate_every": preset.validate_every,
        "init": init,
        "may_lengthen": bool(options.given(args, ["steps", "epochs"])),
        **options.given(args, _JOB_FIELDS),
    }
    job = TrainingJob(config, recipe, plan, mesh, training, validation, out, **settings)
    with _catching_signals() as interrupted:
        step = train(job, interrupted)
    if step < recipe.steps:
        print(f"Stopped at step {step:,} of {recipe.steps:,}. The same command resumes the run.")
    if interrupted():
        raise KeyboardInterrupt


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


def _preset(
    args: argparse.Namespace,
    description: data.Description,
    saved: Checkpoint | None,
    init: Path | None,
) -> Preset:
    """Returns the preset named, as it was when the `saved` run began, with the model of `init`."""
    presets = [*SUPERSEDED.get(args.preset, []), PRESETS[args.preset]]
    if init:  # It may be gone by the time that the run resumes.
        source = saved or checkpoint.read_header(checkpoint.locate(init)[0])
        presets = [preset._replace(config=vars(source.config)) for preset in presets]
    if not saved:
        return presets[-1]

    def distance(preset: Preset) -> int:
        asked = _config(args, description, preset), _recipe(args, description, preset, saved)
        return len(differences(*zip((saved.config, saved.recipe), asked, strict=True)))

    # The nearest, so that a refusal lists only what the flags have changed.
    return min(presets, key=distance)


def _config(args: argparse.Namespace, description: data.Description, preset: Preset) -> Config:
    given = options.given(args, _MODEL_FIELDS)
    if given.get("position_tables", "") not in ("", description.task):
        raise ValueError(
            f"Got --position_tables={args.position_tables}, but the task of {args.data} is "
            f"{description.task or 'plain tokens'}. Name the data's own task, or leave it empty."
        )
    return Config(**{**preset.config_for(description.task), **given, **sizes_of(description)})


def _warn_if_unordered(config: Config) -> None:
    """Such a model trains, but learns no puzzle. Your own architecture may have its own way."""
    has_positions = config.pos_encodings != "none" or config.position_tables or config.mlp_t
    if not has_positions and config.architecture in ("hrm", "trm"):
        warnings.warn(
            "With pos_encodings=none and no position_tables, attention cannot tell one position "
            "from another. Add --pos_encodings=rope.",
            stacklevel=1,
        )


def _warn_of_idle_flags(
    args: argparse.Namespace, preset: Preset, config: Config, recipe: Recipe
) -> None:
    """Names each flag that changes a field which nothing reads.

    A refusal would keep a run that began with such a flag from resuming.
    """
    defaults = {**vars(Config), **vars(Recipe), **preset.config, **preset.recipe}
    is_rope = config.pos_encodings == "rope"
    lacking = {
        "H_layers": config.architecture == "trm" and "--architecture=hrm",
        "no_ACT_continue": config.architecture == "hrm" and "--architecture=trm",
        "pos_encodings": is_rope and config.mlp_t and "--nomlp_t",
        "rope_theta": not is_rope and "--pos_encodings=rope",
        "muon_momentum": not recipe.muon_lr and "--muon_lr",
        "muon_weight_decay": not recipe.muon_lr and "--muon_lr",
        "average_warmup": not recipe.average_decay and "--average_decay",
    }
    for name, value in options.given(args, lacking).items():
        if (needed := lacking[name]) and value != defaults[name]:
            message = f"--{name}={value} has no effect without {needed}. Add that, or leave it out."
            warnings.warn(message, stacklevel=1)


def _recipe(
    args: argparse.Namespace,
    description: data.Description,
    preset: Preset,
    saved: Checkpoint | None,
) -> Recipe:
    given = options.given(args, fields.names(Recipe))
    defaults = {"steps": 1, **preset.recipe_for(description.task)}
    if saved and saved.recipe and not saved.recipe.augment:
        defaults["augment"] = False  # Its task may have had no symmetries when it began.
    if not _config(args, description, preset).answer_feedback:
        defaults["feedback_noise"] = 0.0
    recipe = Recipe(**defaults | given)
    task = tasks.find(description.task)
    offers = task.augment, task.takes_extra_clues, task.auxiliary_loss
    for name, offered in zip(("augment", "extra_clues", "auxiliary_loss"), offers, strict=True):
        if getattr(recipe, name) and not offered:
            raise ValueError(
                f"--{name} does not apply to {args.data}, whose task is "
                f"{description.task or 'plain tokens'}. Leave it out."
            )
    if args.epochs is not None and ("steps" in given or args.epochs < 1):
        raise ValueError(f"Got --epochs={args.epochs}. Give at least 1, and no --steps with it.")
    if "steps" not in given and (epochs := args.epochs or preset.epochs):
        examples = epochs * description.total_groups * description.mean_puzzle_examples
        return dataclasses.replace(recipe, steps=max(1, int(examples / recipe.batch_size)))
    return recipe


def _join_processes(args: argparse.Namespace) -> None:
    if not (given := options.given(args, ["coordinator", "processes", "process_id"])):
        return
    if len(given) < 3 or not 0 <= args.process_id < args.processes:
        raise ValueError(
            f"Got {given}. Give --coordinator=HOST:PORT, --processes=N, and a --process_id below N."
        )
    jax.distributed.initialize(
        args.coordinator,
        args.processes,
        args.process_id,
        coordinator_bind_address=args.coordinator,  # By default it listens on every interface.
        cluster_detection_method="deactivate",
    )


@contextlib.contextmanager
def _catching_signals() -> Iterator[Callable[[], bool]]:
    """Turns a first Ctrl-C or SIGTERM into a request to save and stop. A second acts as usual."""
    requested = threading.Event()

    def restore() -> None:
        for number, handler in handlers.items():
            signal.signal(number, handler)

    def request(*_: Any) -> None:
        requested.set()
        restore()

    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    for number in handlers:
        signal.signal(number, request)
    try:
        yield requested.is_set
    finally:
        restore()
