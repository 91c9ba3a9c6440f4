"""The flags that several commands share."""

import argparse
import dataclasses
from collections.abc import Collection
from typing import Any

from flyte_jax.internal import Parser
from hrm import fields
from hrm.config import Config
from hrm.model import forward
from hrm.tiers.memory import MemoryTierManager, Plan
from hrm.training.presets import DEFAULT, PRESETS

CHECKPOINT_HELP = "Read this run's best checkpoint, or name its `best` or `latest` folder."


def path(text: str) -> str:
    """The type of a flag that names a file or folder. It refuses what an unset variable leaves."""
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return text


def given(args: argparse.Namespace, names: Collection[str]) -> dict[str, Any]:
    """Returns the value of each flag in `names` that the command line sets."""
    return {name: value for name, value in args.given.items() if name in names}


def define_checkpoint(parser: Parser) -> None:
    parser.add_flag("checkpoint", path, CHECKPOINT_HELP, required=True, once=True)


def define_fields(parser: Parser, cls: Any, names: Collection[str]) -> None:
    """Defines a flag for each of the named fields of a dataclass."""
    for field in dataclasses.fields(cls):
        if field.name in names:
            parser.add_flag(field.name, fields.flag_type(field), field.metadata["help"])


def define_preset(parser: Parser) -> None:
    help = "Start from this model and recipe, which other flags override."
    parser.add_flag("preset", str, help, DEFAULT, choices=PRESETS)


def define_plan(parser: Parser) -> None:
    help = (
        "Run both levels of the model in memory tier L (on chip) or H (global memory). With split, "
        "each level runs in the tier of its own letter."
    )
    parser.add_flag("routing", str, help, "L")
    help = "Run the tiers' kernels on this back end. Default: the fastest that applies."
    parser.add_flag("implementation", str, help)
    help = "A kernel may use this many bytes of on-chip memory. Default: all that Hopper has."
    parser.add_flag("sram_bytes", int, help)


def plan(args: argparse.Namespace, config: Config, rows: int) -> Plan:
    """Returns the plan that the flags of `define_plan` ask for, with `rows` on each device."""
    manager = MemoryTierManager(**given(args, ["sram_bytes"]))
    return manager.plan(forward.workload(config, rows), args.routing, args.implementation)
