"""Turns a checkpoint of the authors' implementation into one that eval and solve read."""

import argparse
from pathlib import Path

from flyte_jax.internal import Parser, printable
from hrm import data
from hrm.checkpoints import checkpoint
from hrm.checkpoints.exporting import CONFIG_NAME
from hrm.checkpoints.importing import import_checkpoint
from hrm.commands import options


def define_flags(parser: Parser) -> None:
    add, path = parser.add_flag, options.path
    add("input", path, "Name the weights: a safetensors, npz or PyTorch file.", required=True)
    add("out", path, "Name a new folder for the checkpoint.", required=True)
    add("config", path, f"Name the config, in YAML or JSON. Default: {CONFIG_NAME} beside --input.")
    add("data", path, "Name the dataset that the model was trained on.")
    add("seq_len", int, "A puzzle has this many tokens. Give this or --data.")
    help = "Store the matrices as flyte24, flyte16 or float32. Default: an export's, or flyte24."
    add("weight_format", str, help)


def run(args: argparse.Namespace) -> None:
    path, out = Path(args.input), Path(args.out)
    if out.is_file() or any(entry.is_file() for entry in out.rglob("*")):
        raise ValueError(f"{out} already has files. Name a new folder.")
    config = Path(args.config or path.parent / CONFIG_NAME)
    if path.exists() and not config.exists():
        raise ValueError(f"There is no {config}. Name the model's config with --config.")
    description = args.data and data.load(args.data, data.splits(args.data)[0]).description
    model = import_checkpoint(path, config, description or None, args.seq_len, args.weight_format)
    checkpoint.write(out / checkpoint.BEST, model)
    print(f"Wrote {printable(out)}, with {model.weight_format} weights.")
