"""The dotted names of a tree's leaves, and choosing tensors by name with shell patterns."""

import dataclasses
import fnmatch
from collections.abc import Callable, Collection, Iterable
from typing import Any

import jax

Patterns = str | Iterable[str] | None


def dotted_name(path: jax.tree_util.KeyPath) -> str:
    """Returns the keys of `path` joined with dots, such as "layers.0.weight"."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[tuple[str, Any]]:
    """Returns each leaf of `tree` with its dotted name, in the order of `jax.tree.leaves`."""
    return [(dotted_name(path), leaf) for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)]


@dataclasses.dataclass(frozen=True)
class Filter:
    """Takes the names that match one of `include`, or all if it is None, less `exclude`'s."""

    include: Patterns = None
    exclude: Patterns = None

    def select(self, names: Collection[str]) -> set[str]:
        """Raises if a pattern matches none of `names`, which is usually a typing mistake."""
        if self.include is None and self.exclude is None:
            return set(names)
        included = set(names) if self.include is None else _matching(names, self.include, "include")
        excluded = set() if self.exclude is None else _matching(names, self.exclude, "exclude")
        if not included - excluded:
            raise ValueError(
                f"No tensor is left by include={self.include!r} and exclude={self.exclude!r}. "
                "Include more, or exclude less."
            )
        return included - excluded


def _matching(names: Collection[str], patterns: str | Iterable[str], option: str) -> set[str]:
    found: set[str] = set()
    is_one = isinstance(patterns, str) or not isinstance(patterns, Iterable)
    for pattern in [patterns] if is_one else patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"Got {option}={patterns!r}. Give a string, such as 'h.*', or a list.")
        matches = {name for name in names if name == pattern or fnmatch.fnmatchcase(name, pattern)}
        if not matches:
            raise ValueError(
                f"The {option} pattern {pattern!r} matches no tensor. A pattern covers a whole "
                f"name, and * stands for any text. The first names are {sorted(names)[:4]}."
            )
        found |= matches
    return found
