"""Help texts and checks for the fields of dataclasses whose values come from files and flags."""

import dataclasses
import inspect
import math
import reprlib
from collections.abc import Collection
from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)


def setting(help: str, default: Any = dataclasses.MISSING) -> Any:
    """Returns a dataclass field with a help text, for its flag and for its class's docstring."""
    return dataclasses.field(default=default, metadata={"help": help})


def documented(cls: _Class) -> _Class:
    """Lists the help text of each `setting` in a dataclass's docstring."""
    lines = [f"  {x.name}: {x.metadata['help']}" for x in dataclasses.fields(cls) if x.metadata]
    cls.__doc__ = "\n".join([inspect.getdoc(cls) or "", "", "Attributes:", *lines])
    return cls


def names(cls: Any) -> list[str]:
    """Returns the names of a dataclass's fields."""
    return [field.name for field in dataclasses.fields(cls)]


def flag_type(field: dataclasses.Field[Any]) -> Any:
    """Returns the type that a field's flag is converted to: bool, int, float, or else str."""
    return field.type if field.type in (bool, int, float) else str


def check_integers(owner: Any, *names: str, least: int) -> None:
    """Raises ValueError unless each named field is an int of at least `least`."""
    for name in names:
        value = getattr(owner, name)
        if type(value) is not int or value < least:
            raise ValueError(f"{_got(name, value)} Use a whole number of at least {least}.")


def check_numbers(owner: Any, *names: str, least: float = 0, most: float = math.inf) -> None:
    """Raises ValueError unless each named field is a finite number from `least` to `most`."""
    for name in names:
        value = getattr(owner, name)
        if not (isinstance(value, int | float) and math.isfinite(value) and least <= value <= most):
            limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"{_got(name, value)} Use a finite number {limits}.")


def check_choices(owner: Any, *names: str, among: Collection[Any]) -> None:
    """Raises ValueError unless each named field is one of `among`."""
    for name in names:
        if (value := getattr(owner, name)) not in among:
            raise ValueError(f"{_got(name, value)} Use one of {', '.join(map(str, among))}.")


def _got(name: str, value: Any) -> str:
    return f"Got {name}={reprlib.repr(value)}."  # A few YAML aliases can nest a list of any size.
