"""Builds a dataset from files of puzzles, or generates one."""

from absl import flags

from hrm import data
from hrm.commands import options

_FLAGS: options.Table = {
    "task": (
        str,
        "Name the task, such as arc. Default: that of --generate, tokens for an .npz, or sudoku.",
        None,
    ),
    "input": (str, "Take the puzzles from this file, or for arc this folder.", None),
    "generate": (str, "Generate the puzzles instead: sudoku4, sudoku9 or maze.", None),
    "test_input": (str, "Use this file as the test set. No other split gets its puzzles.", None),
    "count": (
        int,
        "Train on this many puzzles. Default: the rest of --input, or 1,000 generated.",
        None,
    ),
    "valid_count": (int, "Validate on this many puzzles. Default: a tenth, up to 500.", None),
    "test_count": (
        int,
        "Test on this many puzzles, if there is no --test_input. Default: a tenth, up to 1,000.",
        None,
    ),
    "augment": (int, "Store this many symmetric copies with each training puzzle.", 0),
    "seed": (int, "The seed decides the generated puzzles, the splits and the copies.", 0),
    "overwrite": (bool, "Replace the dataset at --out.", False),
}


def define_flags(values: flags.FlagValues) -> None:
    options.define(values, "out", str, "Name the dataset's folder with --out=DIR.")
    options.define_all(values, _FLAGS)


def run(values: flags.FlagValues) -> None:
    print(data.build(options.required(values, "out"), **options.given(values, _FLAGS)))
