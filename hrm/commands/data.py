"""Builds a dataset from files of puzzles, or generates one."""

import argparse

from flyte_jax.internal import Parser
from hrm import data
from hrm.commands import options


def define_flags(parser: Parser) -> None:
    add = parser.add_flag
    add("out", options.path, "Name the dataset's folder with --out=DIR.", required=True)
    help = "Name the task, such as arc. Default: that of --generate, tokens for an .npz, or sudoku."
    add("task", str, help)
    help = "Take the puzzles from this file, or for arc this folder. It may be repeated."
    add("input", options.path, help, repeated=True)
    add("generate", str, "Generate the puzzles instead: sudoku4, sudoku9 or maze.")
    help = "Use this file as the test set. No other split gets its puzzles. It may be repeated."
    add("test_input", options.path, help, repeated=True)
    help = "Train on this many puzzles. Default: the rest of --input, or 1,000 generated."
    add("count", int, help)
    add("valid_count", int, "Validate on this many puzzles. Default: a tenth, up to 500.")
    help = "Test on this many puzzles, if there is no --test_input. Default: a tenth, up to 1,000."
    add("test_count", int, help)
    add("augment", int, "Store this many symmetric copies with each training puzzle.", 0)
    help = (
        "For arc, store each training pair this many times in each symmetry, moved and recoloured."
    )
    add("samples", int, help, 0)
    add("seed", int, "The seed decides the generated puzzles, the splits and the copies.", 0)
    help = "Search for a second solution even where the file gives one, and leave such puzzles out."
    add("check_unique", bool, help, False)
    add("overwrite", bool, "Replace the dataset at --out.", False)


def run(args: argparse.Namespace) -> None:
    print(data.build(**args.given))
