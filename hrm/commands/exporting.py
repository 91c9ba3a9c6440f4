"""Writes a checkpoint in the form of the authors' implementation."""

from pathlib import Path
from typing import Any

from absl import flags

from flyte_jax._io.terminal import printable
from hrm.checkpoints import checkpoint, exporting
from hrm.commands import options


def define_flags(values: flags.FlagValues) -> None:
    options.define(values, "checkpoint", str, "Name a run's folder, or its best or latest.")
    help = f"Name a new safetensors file. {exporting.CONFIG_NAME} is written beside it."
    options.define(values, "out", str, help)


def run(values: flags.FlagValues) -> None:
    path, out = options.required(values, "checkpoint"), Path(options.required(values, "out"))
    folder, notice = checkpoint.locate(path)
    if notice:
        print(printable(notice))
    exporting.export_checkpoint(model := checkpoint.read(folder), out)
    print(f"Wrote {model} to {printable(out)}, and {exporting.CONFIG_NAME} beside it.")
    if own := exporting.own_model_options(model.config):
        print(f"The authors' code lacks {_listed(own)}, so it will not run this same model.")
    if own := exporting.own_training_options(model.recipe, model.config) if model.recipe else {}:
        print(f"The authors' code lacks {_listed(own)}. That matters only for training.")


def _listed(fields: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in fields.items())
