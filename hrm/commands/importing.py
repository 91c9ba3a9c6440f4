"""Turns a checkpoint of the authors' implementation into one that eval and solve read."""

from pathlib import Path

from absl import flags

from flyte_jax.internal import printable
from hrm import data
from hrm.checkpoints import checkpoint
from hrm.checkpoints.exporting import CONFIG_NAME
from hrm.checkpoints.importing import import_checkpoint
from hrm.commands import options


def define_flags(values: flags.FlagValues) -> None:
    options.define(values, "input", str, "Name the weights: a safetensors, npz or PyTorch file.")
    options.define(values, "out", str, "Name a new folder for the checkpoint.")
    options.define(
        values,
        "config",
        str,
        "Name the config, in YAML or JSON. Default: all_config.yaml beside --input.",
    )
    options.define(values, "data", str, "Name the dataset that the model was trained on.")
    options.define(values, "seq_len", int, "A puzzle has this many tokens. Give this or --data.")
    options.define(
        values,
        "weight_format",
        str,
        "Store the matrices as flyte24, flyte16 or float32. An export keeps its own unless given.",
        "flyte24",
    )


def run(values: flags.FlagValues) -> None:
    path, out = Path(options.required(values, "input")), Path(options.required(values, "out"))
    if out.is_file() or any(entry.is_file() for entry in out.rglob("*")):
        raise ValueError(f"{out} already has files. Name a new folder.")
    config = Path(values.config or path.parent / CONFIG_NAME)
    if path.exists() and not config.exists():
        raise ValueError(f"There is no {config}. Name the model's config with --config.")
    description = values.data and data.load(values.data, data.splits(values.data)[0]).description
    named_format = values.weight_format if values["weight_format"].present else None
    model = import_checkpoint(path, config, description or None, values.seq_len, named_format)
    checkpoint.write(out / checkpoint.BEST, model)
    print(f"Wrote {printable(out)}, with {model.weight_format} weights.")
