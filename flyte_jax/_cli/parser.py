"""The argument parser of both commands, `flyte-jax` and `hrm`."""

import argparse
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from flyte_jax._cli.terminal import printable

_TRUTH = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


class Parser(argparse.ArgumentParser):
    """An `ArgumentParser` that takes no abbreviation, and knows which flags were given.

    Add flags with `add_flag` or `add_argument`, add commands with `add_command`, and call `parse`.
    A mistake prints one line and exits with status 2.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self.register("action", None, _Store)
        self._commands: argparse._SubParsersAction[Parser] | None = None
        self._switches: set[str] = set()
        self._needed: dict[str, str] = {}

    def add_command(self, name: str, summary: str) -> "Parser":
        """Returns the parser of a new command. `parse` stores the command's name as `command`."""
        if not self._commands:
            self._commands = self.add_subparsers(dest="command", required=True)
        return self._commands.add_parser(name, help=summary, description=summary)

    def add_flag(
        self,
        name: str,
        kind: Callable[[str], Any],
        help: str,
        default: Any = None,
        *,
        required: bool = False,
        repeated: bool = False,
        once: bool = False,
        **options: Any,
    ) -> None:
        """Adds `--name`, whose value `kind` converts from a string.

        A `bool` is a switch: `--name`, `--noname`, `--name=true` or `--name=false`. A `repeated`
        flag collects its values in a list. One that names a single input is given `once`. Of any
        other flag, the last value counts. Other `options` go to `add_argument`.
        """
        if required:
            self._needed[name] = help
        if kind is bool:
            self._switches.add(name)
            flags, options = [f"--{name}", f"--no{name}"], {"nargs": 0, **options}
        else:
            flags, options = [f"--{name}"], {"type": kind, **options}
            help += "" if default is None else f" Default: {default}."
        action = _Append if repeated else _StoreOnce if once else _Store
        help = help.replace("%", "%%")
        self.add_argument(*flags, action=action, default=default, help=help, **options)

    def parse(self, argv: Sequence[str]) -> argparse.Namespace:
        """Returns the arguments. Their `given` maps each flag that `argv` sets to its value.

        Flags and positional arguments may come in any order.
        """
        if self._commands:
            # Without a command first, this prints the help, the version or an error, and exits.
            if not argv:
                self.error(f"Name a command: {','.join(self._commands.choices)}")
            is_command = argv[0] in self._commands.choices
            name = argv[0] if is_command else self.parse_args(argv).command
            args = self._commands.choices[name].parse(argv[1:])
            return argparse.Namespace(command=name, **vars(args))
        args = argparse.Namespace(given={})
        self.parse_intermixed_args([self._as_switch(word) for word in argv], args)
        for name, help in self._needed.items():
            if not args.given.get(name):
                self.error(f"--{name} is missing. {help}")
        return args

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"error: {printable(message).rstrip('.')}. See `{self.prog} --help`.\n")

    def _as_switch(self, word: str) -> str:
        """Rewrites `--name=true` as `--name`, and `--name=false` as `--noname`."""
        flag, has_value, value = word.partition("=")
        if not (has_value and flag.startswith("--") and flag[2:] in self._switches):
            return word
        if value.lower() not in _TRUTH:
            self.error(f"Got {word}. Use {flag} or --no{flag[2:]}.")
        return flag if _TRUTH[value.lower()] else f"--no{flag[2:]}"


class _Store(argparse.Action):
    """Stores a flag's value, and notes that it was given."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if flag:
            value = flag == self.option_strings[0] if self.nargs == 0 else value
            vars(args).setdefault("given", {})[self.dest] = value
        setattr(args, self.dest, value)


class _StoreOnce(_Store):
    """Refuses a second value, which would replace the first."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        if (first := args.given.get(self.dest, value)) != value:
            parser.error(f"{flag} is given twice, as {first} and as {value}. Give one")
        super().__call__(parser, args, value, flag)


class _Append(argparse.Action):
    """Adds a flag's value to the list of its earlier values."""

    def __call__(self, parser: Any, args: Any, value: Any, flag: str | None = None) -> None:
        args.given.setdefault(self.dest, []).append(value)
        setattr(args, self.dest, args.given[self.dest])
