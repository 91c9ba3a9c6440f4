"""Converts safetensors checkpoints to flytes and back, and checks and tunes the kernels."""

import argparse
import sys
from collections.abc import Sequence

import jax

from flyte_jax import __version__
from flyte_jax._cli import files
from flyte_jax._cli.parser import Parser
from flyte_jax._cli.terminal import command_line
from flyte_jax._files.names import Filter
from flyte_jax._formats import FORMATS

_COMMANDS = {
    "convert": "Round the floats of an ordinary checkpoint, and write them as a file of flytes.",
    "restore": "Write a file of flytes as an ordinary checkpoint.",
    "inspect": "Verify a file of flytes, or show what convert would make of an ordinary one.",
    "check": "Check and time the products on this device, and print a report.",
    "tune": "Find the fastest config of each product on this Hopper GPU, and print it.",
}
_CASE = "4096x4096x4096"
_MEMORY_REMEDIES = {
    "check": "Run it when the device is free.",
    "tune": "Tune a smaller product, or use fewer --workers.",
}


def console_script() -> None:
    """Runs `flyte-jax` and `python -m flyte_jax`, on the arguments of this process."""
    if sys.argv[1:2] not in (["check"], ["tune"]):
        jax.config.update("jax_platforms", "cpu")  # A training run may be using the GPU's memory.
    main(sys.argv[1:])


def main(argv: Sequence[str]) -> None:
    args = _parser().parse(argv)
    remedy = "Use a machine with room for twice the largest tensor."
    with command_line(_MEMORY_REMEDIES.get(args.command, remedy)):
        _run(args)


def _parser() -> Parser:
    parser = Parser(prog="flyte-jax", description=__doc__)
    parser.add_argument("--version", action="version", version=f"flyte-jax {__version__}")
    convert, restore, inspect, _, tune = map(parser.add_command, _COMMANDS, _COMMANDS.values())
    restore.add_argument("source", metavar="IN", help="Read this file of flytes.")
    for command in convert, inspect:
        help = "Read this safetensors file, index of shards, or Hugging Face folder."
        command.add_argument("source", metavar="IN", help=help)
        command.add_flag("format", str, "Round to this format.", "flyte24", choices=FORMATS)
        for flag, effect in ("include", "Take only"), ("exclude", "Leave out"):
            help = f"{effect} the tensors whose names match, such as 'h.0.*'. It may be repeated."
            command.add_flag(flag, str, help, repeated=True, metavar="PATTERN")
    for command in convert, restore:
        command.add_argument("target", metavar="OUT", help="Write this file.")
        command.add_flag("overwrite", bool, "Replace OUT if it exists.", False)
    help = f"Tune these [BATCHx]MxKxN[:A@B[.T]][:PRECISION], between commas. Default: {_CASE}."
    tune.add_flag("cases", str, help, repeated=True)
    tune.add_flag("seconds", float, "Start no trial after this many seconds.", 60)
    tune.add_flag("log", str, "Log every trial here, and go on from that log.", "build/sweep.jsonl")
    tune.add_flag("workers", int, "Compile in so many processes. Default: one a core, up to 14.")
    return parser


def _run(args: argparse.Namespace) -> None:
    match args.command:
        case "convert":
            filter = Filter(args.include, args.exclude)
            files.convert(args.source, args.target, FORMATS[args.format], filter, args.overwrite)
        case "restore":
            files.restore(args.source, args.target, args.overwrite)
        case "inspect":
            files.inspect(args.source, FORMATS[args.format], Filter(args.include, args.exclude))
        case "check":
            from flyte_jax._cli.check import check  # The other commands start sooner without these.

            if not check():
                sys.exit(1)
        case "tune":
            from flyte_jax._cli.tune import tune

            tune(",".join(args.cases or [_CASE]).split(","), args.log, args.seconds, args.workers)


if __name__ == "__main__":
    console_script()
