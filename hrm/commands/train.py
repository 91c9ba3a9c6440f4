"""Trains a model, or resumes the run that is in --out."""

import argparse
import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from flyte_jax.internal import Parser, atomic, printable
from hrm import data, fields, parallel
from hrm.checkpoints import checkpoint
from hrm.commands import options, run_settings
from hrm.config import Config
from hrm.data._directory import check_intact, peek
from hrm.recipe import Recipe
from hrm.training.job import TrainingJob
from hrm.training.loop import train
from hrm.training.microbatches import rows_at_once
from hrm.training.presets import PRESETS

_JOB_FIELDS = (
    "validate_every",
    "validation_size",
    "log_every",
    "time_limit",
    "tensorboard",
    "microbatches",
)


def define_flags(parser: Parser) -> None:
    add, path = parser.add_flag, options.path
    add("data", path, "Name the dataset's folder.", required=True, once=True)
    add("out", path, "Name the folder for the checkpoints, log and curve.", required=True)
    options.define_preset(parser)
    help = "Start from this checkpoint's model and weights. The preset then gives only the recipe."
    add("init", path, help)
    add("epochs", int, "Make this many passes over the data, in place of --steps.")
    options.define_fields(parser, Config, run_settings.MODEL_FIELDS)
    options.define_fields(parser, Recipe, fields.names(Recipe))
    options.define_fields(parser, TrainingJob, _JOB_FIELDS)
    options.define_plan(parser)
    add("coordinator", str, "To train in several processes, give HOST:PORT of process 0.")
    add("processes", int, "This many processes train together.")
    add("process_id", int, "Give this process's number among them, from 0.")


def run(args: argparse.Namespace) -> None:
    folder, out = args.data, Path(args.out)
    training = peek(folder, "train")
    latest = checkpoint.newest(out / checkpoint.LATEST)
    if saved := checkpoint.read_header(latest) if latest else None:
        saved.check_reads(training.description)
    elif atomic.is_vacant(out):  # Any other folder is refused as it is claimed.
        atomic.check_outside(out, filter(None, [folder, args.init]))
    for split in {"train", "valid"}.intersection(data.splits(folder)):
        check_intact(folder, split)
    chosen = run_settings.choose(args, training, saved)
    config, recipe = chosen.config, chosen.recipe
    _join_processes(args)
    mesh = parallel.all_devices()
    parts = options.given(args, ["microbatches"]).get("microbatches", TrainingJob.microbatches)
    plan = options.plan(args, config, rows_at_once(recipe.batch_size, mesh.size, parts))
    if "valid" in data.splits(folder):
        validation = peek(folder, "valid")
    else:
        print(f"{printable(folder)} has no valid split, so a sample of train chooses the best.")
        validation = training
    preset = PRESETS.get(chosen.preset or "", PRESETS[args.preset])
    settings: dict[str, Any] = {
        "validate_every": preset.for_task(training.description.task).validate_every,
        "init": chosen.init,
        "preset": chosen.preset,
        **options.given(args, _JOB_FIELDS),
    }
    job = TrainingJob(config, recipe, plan, mesh, training, validation, out, **settings)
    with _catching_signals() as interrupted:
        step = train(job, interrupted)
    if step < recipe.steps:
        print(f"Stopped at step {step:,} of {recipe.steps:,}. The same command resumes the run.")
    if interrupted():
        raise KeyboardInterrupt


def _join_processes(args: argparse.Namespace) -> None:
    if not (given := options.given(args, ["coordinator", "processes", "process_id"])):
        return
    if len(given) < 3 or not 0 <= args.process_id < args.processes:
        raise ValueError(
            f"Got {given}. Give --coordinator=HOST:PORT, --processes=N, and a --process_id below N."
        )
    parallel.join(args.coordinator, args.processes, args.process_id)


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
