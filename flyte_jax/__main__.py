"""Converts safetensors checkpoints to flytes and back."""

import argparse
import math
import os
import sys
from collections.abc import Sequence

import jax

from flyte_jax._convert import Row, convert, inspect, restore
from flyte_jax._formats import FORMATS

_HEADINGS = ("tensor", "shape", "plain", "bytes", "stored", "bytes", "max error", "relative")
_ALIGNMENTS = "<<<><>>>"


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    try:
        print("\n".join(_run(args)), flush=True)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
    except (OSError, ValueError) as error:
        sys.exit(f"error: {_printable(str(error))}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m flyte_jax", description=__doc__)
    add = parser.add_subparsers(dest="command", required=True).add_parser
    convert = add("convert", help="round the floats of an ordinary checkpoint to flytes")
    restore = add("restore", help="write a file of flytes as an ordinary checkpoint")
    inspect = add("inspect", help="verify a file of flytes, or preview the conversion of another")
    for command in convert, restore, inspect:
        command.add_argument("source", metavar="IN", help="a safetensors file; it is only read")
    for command in convert, restore:
        command.add_argument("target", metavar="OUT", help="the file to write")
        command.add_argument("--overwrite", action="store_true", help="replace OUT if it exists")
    for command in convert, inspect:
        command.add_argument(
            "--format", choices=FORMATS, default="flyte24", help="default: %(default)s"
        )
    return parser


def _run(args: argparse.Namespace) -> list[str]:
    if args.command == "convert":
        return _report(convert(args.source, args.target, FORMATS[args.format], args.overwrite))
    if args.command == "restore":
        return _report(restore(args.source, args.target, args.overwrite))
    rows, is_forecast = inspect(args.source, FORMATS[args.format])
    verdict = (
        f"This is an ordinary checkpoint. The table shows it as if converted to {args.format}."
        if is_forecast
        else "All checksums match."
    )
    return [*_report(rows), verdict]


def _report(rows: list[Row]) -> list[str]:
    sizes = [_sizes(row) for row in rows]
    plain, stored = sum(size[0] for size in sizes), sum(size[1] for size in sizes)
    worst = [
        max(errors) for errors in zip(*(row.errors for row in rows if row.errors), strict=True)
    ]
    total = ("total", "", "", f"{plain:,}", f"{stored / (plain or 1):.1%}", f"{stored:,}")
    lines = _table([_HEADINGS, *map(_cells, rows), (*total, *_errors(worst))])
    return lines + [
        f"{_printable(row.name)} stays {row.dtype}: a finite value would round to infinity."
        for row in rows
        if row.overflows
    ]


def _cells(row: Row) -> tuple[str, ...]:
    plain, stored = _sizes(row)
    types_and_sizes = row.dtype.name, f"{plain:,}", row.stored_as.name, f"{stored:,}"
    return _printable(row.name), str(list(row.shape)), *types_and_sizes, *_errors(row.errors)


def _sizes(row: Row) -> tuple[int, int]:
    size = math.prod(row.shape)
    return size * row.dtype.itemsize, size * row.stored_as.itemsize


def _errors(errors: Sequence[float]) -> list[str]:
    return [f"{error:.2e}" for error in errors] or ["-", "-"]


def _table(lines: list[tuple[str, ...]]) -> list[str]:
    widths = [min(max(map(len, column)), 80) for column in zip(*lines, strict=True)]
    specs = [f"{side}{width}" for side, width in zip(_ALIGNMENTS, widths, strict=True)]
    return ["  ".join(map(format, cells, specs)) for cells in lines]


def _printable(text: str) -> str:
    """Escapes what a terminal would obey or could not show. Names come from strangers' files."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")  # A training run may be using the GPU's memory.
    main(sys.argv[1:])
