"""Checks for the fields of frozen dataclasses, whose values come from files and flags."""

import math
from collections.abc import Collection
from typing import Any


def check_integers(owner: Any, *names: str, least: int) -> None:
    for name in names:
        value = getattr(owner, name)
        if type(value) is not int or value < least:
            raise ValueError(f"Got {name}={value!r}. Use a whole number of at least {least}.")


def check_numbers(owner: Any, *names: str, least: float = 0, most: float = math.inf) -> None:
    for name in names:
        value = getattr(owner, name)
        if not (isinstance(value, int | float) and math.isfinite(value) and least <= value <= most):
            limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
            raise ValueError(f"Got {name}={value!r}. Use a finite number {limits}.")


def check_choices(owner: Any, *names: str, among: Collection[Any]) -> None:
    for name in names:
        if (value := getattr(owner, name)) not in among:
            raise ValueError(f"Got {name}={value!r}. Use one of {', '.join(map(str, among))}.")
