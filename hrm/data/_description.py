"""What a model must know about the data that it was trained on."""

import dataclasses
import json
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from hrm.tasks._lookup import is_name


def _at_least(low: int) -> tuple[Callable[[Any], bool], str]:
    return lambda value: type(value) is int and low <= value < 2**31, f"an integer from {low} up"


def _are_set_names(names: Any) -> bool:
    """A set's name becomes part of a file's name, so it must not lead out of the folder."""
    return (
        isinstance(names, list | tuple)
        and all(isinstance(name, str) and name.isprintable() for name in names)
        and not set("".join(names)) & set("/\\")
        and len(set(names)) == len(names) > 0
    )


_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "pad_id": _at_least(0),
    "ignore_label_id": (
        lambda value: value is None or (type(value) is int and abs(value) < 2**31),
        "an integer or null",
    ),
    "blank_identifier_id": _at_least(0),
    "vocab_size": _at_least(1),
    "seq_len": _at_least(1),
    "num_puzzle_identifiers": _at_least(1),
    "puzzle_emb_variants": _at_least(1),
    "total_groups": _at_least(1),
    "mean_puzzle_examples": (
        lambda value: type(value) in (int, float) and 0 < value < 2**31,
        "a positive number",
    ),
    "sets": (_are_set_names, "a list of distinct names without slashes"),
    "task": (lambda value: value is None or is_name(value), 'a name such as "sudoku", or null'),
    "identifiers_digest": (lambda value: isinstance(value, str), "a string"),
}

_DEFAULTS = {"puzzle_emb_variants": 1}  # These are not stored.


@dataclasses.dataclass(frozen=True)
class Description:
    """The fields of a split's `dataset.json`, its task, and a hash of `identifiers.json`."""

    pad_id: int
    ignore_label_id: int | None
    blank_identifier_id: int
    vocab_size: int
    seq_len: int
    num_puzzle_identifiers: int
    total_groups: int
    mean_puzzle_examples: float
    sets: tuple[str, ...]
    task: str | None
    identifiers_digest: str
    puzzle_emb_variants: int = 1

    def to_json(self) -> str:
        fields = dataclasses.asdict(self).items()
        return json.dumps(dict(field for field in fields if field not in _DEFAULTS.items()))

    @classmethod
    def from_json(cls, text: str) -> "Description":
        return describe(json.loads(text))

    def check_compatible(self, other: "Description") -> None:
        """Raises ValueError unless a model trained on this data can read `other`."""
        if self._interface() != other._interface():
            raise ValueError(
                f"The model was trained on data with {self._summary()}, but this dataset has "
                f"{other._summary()}. Use a dataset like the first, or train a model on this one."
            )

    def _interface(self) -> tuple[int, int, int, str]:
        return self.vocab_size, self.seq_len, self.num_puzzle_identifiers, self.identifiers_digest

    def _summary(self) -> str:
        return (
            f"vocabulary {self.vocab_size}, sequence length {self.seq_len} and identifier table "
            f"{self.identifiers_digest[:12]!r} of size {self.num_puzzle_identifiers}"
        )


def describe(fields: Any) -> Description:
    """Checks the fields of a description, and ignores any others."""
    if not isinstance(fields, Mapping):
        raise ValueError(f"a description must be a JSON object, but got {reprlib.repr(fields)}")
    fields = {**_DEFAULTS, **fields}
    for name, (holds, rule) in _RULES.items():
        if name not in fields:
            raise ValueError(f"the field {name} is missing")
        if not holds(fields[name]):
            raise ValueError(f"{name} must be {rule}, but got {reprlib.repr(fields[name])}")
    for name, limit in ("pad_id", "vocab_size"), ("blank_identifier_id", "num_puzzle_identifiers"):
        if fields[name] >= fields[limit]:
            raise ValueError(f"{name} must be below {limit} {fields[limit]}, but is {fields[name]}")
    if (count := fields["num_puzzle_identifiers"]) % (variants := fields["puzzle_emb_variants"]):
        raise ValueError(
            f"puzzle_emb_variants must divide num_puzzle_identifiers {count}, but is {variants}"
        )
    known = {name: fields[name] for name in _RULES}
    return Description(**{**known, "sets": tuple(known["sets"])})
