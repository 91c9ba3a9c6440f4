"""The flags that several commands share."""

import dataclasses
import re
from collections.abc import Callable, Collection
from typing import Any

from absl import flags

from hrm.config import Config
from hrm.model import forward
from hrm.tiers.memory import MemoryTierManager, Plan
from hrm.training.presets import PRESETS

Table = dict[str, tuple[type, str, object]]  # The kind, help and default of each flag, by its name.

_DEFINERS: dict[Any, Callable[..., Any]] = {
    bool: flags.DEFINE_bool,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
}


def define(values: flags.FlagValues, name: str, kind: Any, help: str, default: Any = None) -> None:
    """Defines a flag of the type `kind`: bool, int, float, or else a string."""
    _DEFINERS.get(kind, flags.DEFINE_string)(name, default, help, flag_values=values)


def define_all(values: flags.FlagValues, table: Table) -> None:
    for name, (kind, help, default) in table.items():
        define(values, name, kind, help, default)


def required(values: flags.FlagValues, name: str) -> str:
    """Returns a flag's value, or raises ValueError with its help."""
    if not values[name].value:
        raise ValueError(f"--{name} is missing. {values[name].help}")
    return str(values[name].value)


def define_fields(values: flags.FlagValues, cls: Any, names: Collection[str]) -> None:
    """Defines a flag for each named field of a dataclass, with the help in its docstring."""
    helps = dict(re.findall(r"^ +(\w+): (.*)$", cls.__doc__ or "", re.MULTILINE))
    for field in dataclasses.fields(cls):
        if field.name in names:
            define(values, field.name, field.type, helps.get(field.name, ""))


def field_names(cls: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(cls)]


def given(values: flags.FlagValues, names: Collection[str]) -> dict[str, Any]:
    """Returns the values of those of the flags that were set."""
    return {name: values[name].value for name in names if name in values and values[name].present}


def define_preset(values: flags.FlagValues) -> None:
    help = "Start from this model and recipe, which other flags override."
    flags.DEFINE_enum("preset", "small", list(PRESETS), help, flag_values=values)


def define_plan(values: flags.FlagValues) -> None:
    routing = (
        "Run both levels of the model in memory tier L (on chip) or H (global memory). With split, "
        "each level runs in the tier of its own letter."
    )
    define(values, "routing", str, routing, "L")
    help = "Run the tiers' kernels on this back end. Default: the fastest that applies."
    define(values, "implementation", str, help)
    help = "A kernel may use this many bytes of on-chip memory. Default: all that Hopper has."
    define(values, "sram_bytes", int, help)


def plan(values: flags.FlagValues, config: Config, rows: int) -> Plan:
    """Returns the plan that the flags of `define_plan` ask for, with `rows` on each device."""
    manager = MemoryTierManager(**given(values, ["sram_bytes"]))
    return manager.plan(forward.workload(config, rows), values.routing, values.implementation)
