"""Writes a checkpoint in the form of the authors' implementation."""

import argparse
from pathlib import Path
from typing import Any

from flyte_jax.internal import Parser, atomic, printable
from hrm.checkpoints import checkpoint, exporting
from hrm.commands import options


def define_flags(parser: Parser) -> None:
    options.define_checkpoint(parser)
    help = f"Name a new safetensors file. {exporting.CONFIG_NAME} is written beside it."
    parser.add_flag("out", options.path, help, required=True)


def run(args: argparse.Namespace) -> None:
    path, out = args.checkpoint, Path(args.out)
    folder, notice = checkpoint.locate(path)
    if notice:
        print(printable(notice))
    atomic.check_outside(out, [path])
    exporting.export_checkpoint(model := checkpoint.read(folder), out)
    print(f"Wrote {model} to {printable(out)}, and {exporting.CONFIG_NAME} beside it.")
    of_model, of_training = exporting.own_options(model)
    if of_model:
        print(f"The authors' code lacks {_listed(of_model)}, so it will not run this same model.")
    if of_training:
        print(f"The authors' code lacks {_listed(of_training)}. That matters only for training.")


def _listed(fields: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in fields.items())
