"""Builds datasets for the Hierarchical Reasoning Model, trains it, and solves puzzles with it."""

import logging
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType

import jax
from absl import flags

from flyte_jax.internal import terminal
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
    "data": "Use a smaller --count or --augment.",
    "train": "Use --remat, or a smaller --batch_size or model, with a new --out.",
}
_HELP = {"-h", "--help", "help"}


def console_script() -> None:
    """Runs the command that the process's arguments name."""
    if sys.argv[1:2] in (["data"], ["import"], ["export"], ["plan"]):
        jax.config.update("jax_platforms", "cpu")  # A training run may be using the GPU's memory.
    warnings.formatwarning = _format_warning
    _hide_repeats_of_failed_writes()
    main(sys.argv[1:])


def main(argv: Sequence[str]) -> None:
    """Runs a command, given its name and its flags. A user's mistake exits with a message."""
    remedy = _MEMORY_REMEDIES.get(argv[0] if argv else "", "Use a smaller --batch_size or model.")
    with terminal.command_line(remedy, also=(FloatingPointError,)):
        _run(argv)


def _run(argv: Sequence[str]) -> None:
    if not argv or argv[0] in _HELP:
        print(f"{__doc__}\n\nusage: python -m hrm COMMAND [--help] [FLAGS]\n")
        terminal.print_table([("", name, text) for name, (_, text) in _COMMANDS.items()], "<<<")
        return
    if (name := argv[0]) not in _COMMANDS:
        raise ValueError(f"There is no command {name!r}. Use one of {', '.join(_COMMANDS)}.")
    (command, summary), values = _COMMANDS[name], flags.FlagValues()
    command.define_flags(values)
    if {"-h", "--help"} & set(argv):
        print(f"python -m hrm {name}: {summary}\n\n" + "\n".join(map(_help, _flags(values))))
        return
    see_help = f"See `python -m hrm {name} --help`."
    try:
        _, *files = values(list(argv))
    except flags.Error as error:
        raise ValueError(f"{str(error).rstrip('.')}. {see_help}") from None
    if files and command is not solve:
        raise ValueError(f"{name} takes only flags, but got {files[0]!r}. {see_help}")
    command.run(values, *files)


def _flags(values: flags.FlagValues) -> list[flags.Flag]:
    return [values[name] for name in values]


def _help(flag: flags.Flag) -> str:
    default = "" if flag.default is None else f" Default: {flag.default}."
    return f"  --{'[no]' * flag.boolean}{flag.name}\n      {flag.help}{default}"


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
