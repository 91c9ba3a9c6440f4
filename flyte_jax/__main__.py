"""Converts safetensors checkpoints to flytes and back, and checks and tunes the kernels."""

import argparse
import math
import sys
from collections.abc import Sequence

import jax

from flyte_jax import __version__
from flyte_jax._cli.terminal import command_line, print_table, printable
from flyte_jax._files.chunks import TensorSummary
from flyte_jax._files.convert import convert, inspect, restore
from flyte_jax._files.names import Filter
from flyte_jax._formats import FORMATS

_COMMANDS = {
    "convert": "Round the floats of an ordinary checkpoint, and write them as a file of flytes.",
    "restore": "Write a file of flytes as an ordinary checkpoint.",
    "inspect": "Verify a file of flytes, or show what convert would make of an ordinary one.",
}
_CHECK = "Check and time the products on this device, and print a report."
_TUNE = "Find the fastest config of each product on this Hopper GPU, and print it."
_HEADINGS = ("tensor", "shape", "plain", "bytes", "stored", "bytes", "max error", "relative")
_ALIGNMENTS = "<<<><>>>"


def console_script() -> None:
    """Runs `flyte-jax` and `python -m flyte_jax`, on the arguments of this process."""
    if sys.argv[1:2] not in (["check"], ["tune"]):
        jax.config.update("jax_platforms", "cpu")  # A training run may be using the GPU's memory.
    main(sys.argv[1:])


def main(argv: Sequence[str]) -> None:
    args = _parser().parse_args(argv)
    if args.command == "check":
        from flyte_jax._cli.check import check  # The other commands start sooner without these.

        with command_line("Run it when the device is free."):
            if not check():
                sys.exit(1)
        return
    if args.command == "tune":
        from flyte_jax._cli.tune import tune

        with command_line("Tune a smaller product, or use fewer --workers."):
            tune(args.cases.split(","), args.log, args.seconds, args.workers)
        return
    with command_line("Use a machine with room for twice the largest tensor."):
        _run(args)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="flyte-jax", description=__doc__)
    parser.add_argument("--version", action="version", version=f"flyte-jax {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    convert, restore, inspect = (
        commands.add_parser(name, help=summary, description=summary)
        for name, summary in _COMMANDS.items()
    )
    restore.add_argument("source", metavar="IN", help="Read this file of flytes.")
    for command in convert, inspect:
        help = "Read this safetensors file, index of shards, or Hugging Face folder."
        command.add_argument("source", metavar="IN", help=help)
    for command in convert, restore:
        command.add_argument("target", metavar="OUT", help="Write this file.")
        command.add_argument("--overwrite", action="store_true", help="Replace OUT if it exists.")
    for command in convert, inspect:
        command.add_argument(
            "--format",
            choices=FORMATS,
            default="flyte24",
            help="Round to this format. Default: %(default)s.",
        )
        for flag, effect in ("--include", "Take only"), ("--exclude", "Leave out"):
            help = f"{effect} the tensors whose names match, such as 'h.0.*'. It may be repeated."
            command.add_argument(flag, metavar="PATTERN", action="append", help=help)
    commands.add_parser("check", help=_CHECK, description=_CHECK)
    _add_tune_flags(commands.add_parser("tune", help=_TUNE, description=_TUNE))
    return parser


def _add_tune_flags(tune: argparse.ArgumentParser) -> None:
    for flag, kind, default, help in [
        ("--cases", str, "4096x4096x4096", "Tune these [BATCHx]MxKxN[:A@B[.T]], between commas."),
        ("--seconds", float, 60, "Start no trial after this many seconds."),
        ("--log", str, "build/sweep.jsonl", "Log every trial here, and go on from that log."),
    ]:
        tune.add_argument(flag, type=kind, default=default, help=f"{help} Default: {default}.")
    tune.add_argument(
        "--workers", type=int, help="Compile in so many processes. Default: one a core, up to 14."
    )


def _run(args: argparse.Namespace) -> None:
    if args.command == "convert":
        filter = Filter(args.include, args.exclude)
        rows = convert(args.source, args.target, FORMATS[args.format], filter, args.overwrite)
        _report(rows)
        if not any(row.errors for row in rows):
            print(f"Nothing was converted: {_why_nothing(rows, args.format)}")
    elif args.command == "restore":
        _report(restore(args.source, args.target, args.overwrite))
    else:
        filter = Filter(args.include, args.exclude)
        rows, is_forecast = inspect(args.source, FORMATS[args.format], filter)
        _report(rows)
        print(
            f"This is an ordinary checkpoint. The table shows it as if converted to {args.format}."
            if is_forecast
            else "All checksums match."
        )
        if is_forecast and not any(row.errors for row in rows):
            print(f"Nothing would be converted: {_why_nothing(rows, args.format)}")


def _why_nothing(rows: list[TensorSummary], format: str) -> str:
    if any(row.overflows for row in rows):
        return f"every tensor of floats wider than {format} would overflow."
    return f"no tensor holds floats wider than {format}'s {FORMATS[format].itemsize} bytes."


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


if __name__ == "__main__":
    console_script()
