"""Prints the tier manager's plan for a model, with its events and statistics."""

import argparse

from flyte_jax.internal import Parser
from hrm import fields, tasks
from hrm.commands import options
from hrm.config import Config, sizes_of
from hrm.data._directory import peek
from hrm.recipe import Recipe
from hrm.training.presets import PRESETS


def define_flags(parser: Parser) -> None:
    options.define_preset(parser)
    parser.add_flag("data", options.path, "Take the sizes from this dataset. Default: 9x9 Sudoku.")
    help = "One device has this many rows. Default: the preset's batch."
    parser.add_flag("batch_size", int, help)
    options.define_fields(parser, Config, fields.names(Config))
    options.define_plan(parser)


def run(args: argparse.Namespace) -> None:
    preset, kind = PRESETS[args.preset], tasks.find("sudoku").generators["sudoku9"].kind
    sizes = {"seq_len": kind.seq_len, "vocab_size": kind.vocab_size}
    if args.data:
        description = peek(args.data).description
        sizes, preset = sizes_of(description), preset.for_task(description.task)
    overrides = options.given(args, fields.names(Config))
    config = Config(**{**preset.config, **sizes, **overrides})
    recipe = Recipe(**{"steps": 1, **preset.recipe, **options.given(args, ["batch_size"])})
    print(options.plan(args, config, recipe.batch_size))
