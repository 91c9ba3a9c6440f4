"""Builds datasets of puzzles, trains recursive reasoners on them, and solves puzzles."""

import logging
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

import jax

from flyte_jax.internal import Parser, terminal
from hrm.commands import data, evaluate, exporting, importing, plan, solve, train

_COMMANDS: dict[str, tuple[ModuleType, str]] = {
    "data": (data, "Build a dataset from files of puzzles, or generate one."),
    "train": (train, "Train a model, or resume a run."),
    "eval": (evaluate, "Score a checkpoint on a dataset."),
    "solve": (solve, "Answer the puzzles in each FILE, or on standard input."),
    "import": (importing, "Convert a checkpoint of the authors' implementation."),
    "export": (exporting, "Write a checkpoint for the authors' implementation."),
    "plan": (plan, "Print the tier manager's plan."),
}
_MEMORY_REMEDIES = {
    "data": "Use a smaller --count, --augment or --samples.",
    "train": "Use --remat, or a smaller --batch_size or model, with a new --out.",
}


def console_script() -> None:
    """Runs the command that the process's arguments name."""
    if sys.argv[1:2] in (["data"], ["import"], ["export"], ["plan"]):
        jax.config.update("jax_platforms", "cpu")  # A training run may be using the GPU's memory.
    warnings.formatwarning = _format_warning
    _hide_repeats_of_failed_writes()
    main(sys.argv[1:])


def main(argv: Sequence[str]) -> None:
    """Runs a command, given its name and its flags. A user's mistake exits with a message."""
    parser = Parser(prog="hrm", description=__doc__)
    for name, (command, summary) in _COMMANDS.items():
        command.define_flags(parser.add_command(name, summary))
    args = parser.parse(["--help"] if not argv or argv[0] == "help" else argv)
    remedy = _MEMORY_REMEDIES.get(args.command, "Use a smaller --batch_size or model.")
    with terminal.command_line(remedy, also=(FloatingPointError,)):
        _COMMANDS[args.command][0].run(args)


def _format_warning(message: Warning | str, *_: object, **__: object) -> str:
    """Leaves out the source line, which means nothing to the user of a command."""
    return f"warning: {terminal.printable(message)}\n"


def _hide_repeats_of_failed_writes() -> None:
    """Leaves a failed save to the one message of `main`.

    Orbax logs the error that it goes on to raise, with a traceback. Each of TensorStore's pending
    writes then prints one more, from its own thread, on finding Orbax's event loop closed.
    """
    logging.getLogger("absl").addFilter(lambda record: not record.exc_info)
    show = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            show(unraisable)

    sys.unraisablehook = hook


if __name__ == "__main__":
    console_script()
