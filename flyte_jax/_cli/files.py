"""`flyte-jax convert`, `restore` and `inspect`: each does its work, and prints a table."""

import math
import os
from collections.abc import Sequence

from flyte_jax._cli.terminal import print_table, printable
from flyte_jax._files import convert as conversion
from flyte_jax._files.atomic import check_outside
from flyte_jax._files.checkpoint import ChosenTensors, is_ordinary, open_checkpoint
from flyte_jax._files.chunks import TensorSummary
from flyte_jax._files.names import Filter
from flyte_jax._formats import Format

_HEADINGS = ("tensor", "shape", "plain", "bytes", "stored", "bytes", "max error", "relative")
_ALIGNMENTS = "<<<><>>>"


def convert(source: str, target: str, format: Format, filter: Filter, overwrite: bool) -> None:
    checkpoint = open_checkpoint(source, filter)
    check_outside(target, [source] if os.path.isdir(source) else [])
    rows = conversion.convert(checkpoint, target, format, overwrite)
    _report(rows)
    _report_left_out(checkpoint)
    if not any(row.errors for row in rows):
        print(f"Nothing was converted: {_why_nothing(rows, format)}")


def restore(source: str, target: str, overwrite: bool) -> None:
    _report(conversion.restore(source, target, overwrite))


def inspect(source: str, format: Format, filter: Filter) -> None:
    if not is_ordinary(source):
        _report(conversion.verify(source, filter))
        print("All checksums match.")
        return
    checkpoint = open_checkpoint(source, filter)
    rows = conversion.forecast(checkpoint, format)
    _report(rows)
    _report_left_out(checkpoint)
    print(f"This is an ordinary checkpoint. The table shows it as if converted to {format}.")
    if not any(row.errors for row in rows):
        print(f"Nothing would be converted: {_why_nothing(rows, format)}")


def _report_left_out(checkpoint: ChosenTensors) -> None:
    if count := checkpoint.excluded:
        total = count + len(checkpoint.shards)
        print(f"Left out {count} of {total} tensors, as --include or --exclude asks.")
    for sentence in checkpoint.skipped:
        print(printable(sentence))


def _why_nothing(rows: list[TensorSummary], format: Format) -> str:
    if any(row.overflows for row in rows):
        return f"every tensor of floats wider than {format} would overflow."
    return f"no tensor holds floats wider than {format}'s {format.itemsize} bytes."


def _report(rows: list[TensorSummary]) -> None:
    sizes = [_sizes(row) for row in rows]
    plain, stored = sum(size[0] for size in sizes), sum(size[1] for size in sizes)
    worst = [
        max(errors) for errors in zip(*(row.errors for row in rows if row.errors), strict=True)
    ]
    total = ("total", "", "", f"{plain:,}", f"{stored / (plain or 1):.1%}", f"{stored:,}")
    print_table([_HEADINGS, *map(_cells, rows), (*total, *_errors(worst))], _ALIGNMENTS)
    for row in rows:
        if row.overflows:
            name = printable(row.name)
            print(f"{name} stays {row.dtype}: a finite value would round to infinity.")


def _cells(row: TensorSummary) -> tuple[str, ...]:
    plain, stored = _sizes(row)
    types_and_sizes = row.dtype.name, f"{plain:,}", row.stored_as.name, f"{stored:,}"
    return row.name, str(list(row.shape)), *types_and_sizes, *_errors(row.errors)


def _sizes(row: TensorSummary) -> tuple[int, int]:
    size = math.prod(row.shape)
    return size * row.dtype.itemsize, size * row.stored_as.itemsize


def _errors(errors: Sequence[float]) -> list[str]:
    return [f"{error:.2e}" for error in errors] or ["-", "-"]
