"""Writes a checkpoint in the form of the authors' implementation."""

from pathlib import Path
from typing import Any

from absl import flags

from flyte_jax.internal import printable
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
    of_model, of_training = exporting.own_options(model)
    if of_model:
        print(f"The authors' code lacks {_listed(of_model)}, so it will not run this same model.")
    if of_training:
        print(f"The authors' code lacks {_listed(of_training)}. That matters only for training.")


def _listed(fields: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in fields.items())
