"""The flags and the handler of `python -m hrm data`."""

import sys

from absl import flags

from hrm.data._build import build


def define_flags(flag_values: flags.FlagValues) -> None:
    """Defines the command's flags. Other commands have an --out too, so give it its own values."""

    def text(name: str, help: str) -> None:
        flags.DEFINE_string(name, None, help, flag_values=flag_values)

    def number(name: str, default: int | None, help: str) -> None:
        flags.DEFINE_integer(name, default, help, flag_values=flag_values)

    text("out", "The folder to write the dataset to.")
    text("input", "A Sudoku file to take the puzzles from.")
    text("generate", "Generate the puzzles instead: sudoku4, sudoku9 or maze.")
    text("test_input", "A Sudoku file to use as the test set. No other split gets its puzzles.")
    number("count", None, "Training puzzles. Default: the rest of --input, or 1,000 generated.")
    number("valid_count", None, "Validation puzzles. Default: a tenth, up to 500.")
    number("test_count", None, "Test puzzles, without --test_input. Default: a tenth, up to 1,000.")
    number("augment", 0, "Symmetric copies to store with each training puzzle.")
    number("seed", 0, "Decides the generated puzzles, the splits and the copies.")
    flags.DEFINE_bool("overwrite", False, "Replace the dataset at --out.", flag_values=flag_values)


def run(flag_values: flags.FlagValues) -> None:
    """Builds the dataset and prints its summary. A user's mistake is a ValueError or an OSError."""
    if not flag_values.out:
        raise ValueError("The dataset needs a folder. Name one with --out=DIR.")
    summary = build(
        flag_values.out,
        input=flag_values.input,
        test_input=flag_values.test_input,
        generate=flag_values.generate,
        count=flag_values.count,
        valid_count=flag_values.valid_count,
        test_count=flag_values.test_count,
        augment=flag_values.augment,
        seed=flag_values.seed,
        overwrite=flag_values.overwrite,
    )
    encoding = sys.stdout.encoding or "utf-8"  # It may lack a letter of a file's name.
    print(summary.encode(encoding, "backslashreplace").decode(encoding))
