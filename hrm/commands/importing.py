"""Turns a checkpoint of the authors' implementation into one that eval and solve read."""

import argparse
from pathlib import Path

from flyte_jax.internal import Parser, atomic, printable
from hrm.checkpoints import checkpoint
from hrm.checkpoints.exporting import CONFIG_NAME
from hrm.checkpoints.importing import import_checkpoint
from hrm.commands import options
from hrm.data._directory import peek


def define_flags(parser: Parser) -> None:
    add, path = parser.add_flag, options.path
    add(
        "input",
        path,
        "Name the weights: a safetensors, npz or PyTorch file.",
        required=True,
        once=True,
    )
    add("out", path, "Name a new folder for the checkpoint.", required=True)
    add("config", path, f"Name the config, in YAML or JSON. Default: {CONFIG_NAME} beside --input.")
    add("data", path, "Name the dataset that the model was trained on.")
    add("seq_len", int, "A puzzle has this many tokens. Give this or --data.")
    help = "Store the matrices as flyte24, flyte16 or float32. Default: an export's, or flyte24."
    add("weight_format", str, help)


def run(args: argparse.Namespace) -> None:
    path, out = Path(args.input), Path(args.out)
    if not atomic.is_vacant(out):
        raise ValueError(f"{out} already has files. Name a new folder.")
    config = Path(args.config or path.parent / CONFIG_NAME)
    if path.exists() and not config.exists():
        raise ValueError(f"There is no {config}. Name the model's config with --config.")
    atomic.check_outside(out, filter(None, [path, config, args.data]))
    description = args.data and peek(args.data).description
    model = import_checkpoint(path, config, description or None, args.seq_len, args.weight_format)
    checkpoint.write(out / checkpoint.BEST, model, overwrite=False)
    print(f"Wrote {printable(out)}, with {model.weight_format} weights.")
