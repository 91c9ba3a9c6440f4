"""The reporter: rows of results as a table on the screen, and as JSON that names the machine."""

import contextlib
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from flyte_jax.internal import atomic, machine, terminal

Row = Mapping[str, Any]

RESULTS = Path(__file__).parent / "results"


@contextlib.contextmanager
def one_line_errors(argv: Sequence[str], out: str | None = None) -> Iterator[None]:
    """Wraps a binary's work, so that a user's mistake ends it with a message, and early."""
    for name in "jax", "absl":  # They would log every back end tried and every array read.
        logging.getLogger(name).setLevel(logging.WARNING)
    with terminal.command_line("Choose a smaller size.", also=(ArithmeticError,)):
        if argv[1:]:
            raise ValueError(f"Unexpected argument {argv[1]!r}. Use flags; --help lists them.")
        if out is not None:
            Path(out).parent.mkdir(parents=True, exist_ok=True)
            if Path(out).is_dir() or Path(out).suffix != ".json":
                raise ValueError(f"Got --out={out!r}. Name a file that ends in .json.")
        yield


def publish(rows: Sequence[Row], out: str | None) -> None:
    print(", ".join(f"{key}: {value}" for key, value in machine().items()))
    print_table(rows)
    if out is not None:
        write_json(out, rows)


def print_table(rows: Sequence[Row]) -> None:
    """Prints `rows` as a table, with their keys as its headings."""
    keys = list(dict.fromkeys(key for row in rows for key in row))
    terminal.print_table([keys, *([row.get(key) for key in keys] for row in rows)])


def as_line(row: Row) -> str:
    """Returns one row by itself: its texts, and then each number with its key."""
    cells = (
        value if isinstance(value, str) else f"{key}={terminal.format_cell(value)}"
        for key, value in row.items()
        if value is not None
    )
    return terminal.printable(" | ".join(cells))


def write_json(path: str | os.PathLike[str], rows: Sequence[Row]) -> None:
    """Writes the rows one to a line, which keeps differences between runs readable."""
    header = json.dumps(machine()).removesuffix("}")
    lines = ",\n".join(json.dumps({k: _rounded(v) for k, v in row.items()}) for row in rows)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    atomic.write_text(path, f'{header}, "rows": [\n{lines}\n]}}\n')


def _rounded(value: Any) -> Any:
    return float(f"{value:.5g}") if isinstance(value, float) else value
