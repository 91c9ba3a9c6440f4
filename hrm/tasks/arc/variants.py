"""The variants of a task: all its grids under one symmetry of the square and one recolouring."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hrm.tasks.arc.canvas import COLOURS

# In the order of the HRM's authors, whose variants' names hold an index into it.
SYMMETRIES: tuple[Callable[[np.ndarray], np.ndarray], ...] = (
    lambda grid: grid,
    lambda grid: grid.T[::-1],  # A quarter turn anticlockwise.
    lambda grid: grid[::-1, ::-1],
    lambda grid: grid.T[:, ::-1],
    lambda grid: grid[:, ::-1],
    lambda grid: grid[::-1],
    lambda grid: grid.T,
    lambda grid: grid.T[::-1, ::-1],
)
_INVERSES = 0, 3, 2, 1, 4, 5, 6, 7
_DRAWS_PER_VARIANT = 5
_SAME_COLOURS = bytes(range(COLOURS))
_END_OF_ROW, _END_OF_GRID = COLOURS, bytes([COLOURS + 1])

# The TRM's datasets, like ours, join the parts with "|||", and the HRM's with "_".
_NAME = re.compile(r"(.*)(\|\|\||_)t([0-7])\2([0-9]{10})", re.DOTALL)


class Variant(NamedTuple):
    """An index into `SYMMETRIES`, and ten bytes of which byte c is the new colour of c."""

    symmetry: int = 0
    colours: bytes = _SAME_COLOURS

    def name(self, task: str) -> str:
        """Returns the name of this variant of `task`. The original has the task's own."""
        if self == ORIGINAL:
            return task
        return f"{task}|||t{self.symmetry}|||{self.colours.hex()[1::2]}"

    def undo(self, grid: np.ndarray) -> np.ndarray:
        """Returns the grid that this variant turns into `grid`."""
        old_colours = np.argsort(list(self.colours)).astype(np.uint8)
        return old_colours[SYMMETRIES[_INVERSES[self.symmetry]](grid)]


ORIGINAL = Variant()
TURNED = tuple(map(Variant, range(len(SYMMETRIES))))


def parse(name: str) -> tuple[str, Variant]:
    """Returns the task and the variant that a puzzle's name stands for."""
    if not (match := _NAME.fullmatch(name)):
        return name, ORIGINAL
    return match[1], Variant(int(match[3]), bytes(map(int, match[4])))


def draw(
    pairs: Sequence[Sequence[np.ndarray]], count: int, rng: np.random.Generator
) -> list[Variant]:
    """Returns the original and up to `count` random variants, no two with the same pairs.

    Black stays black. A task with few colours or with symmetries may have fewer variants.
    """
    turned = [
        [_END_OF_GRID.join(_as_bytes(symmetry(grid)) for grid in pair) for pair in pairs]
        for symmetry in SYMMETRIES
    ]
    draws = _DRAWS_PER_VARIANT * count
    symmetries = rng.integers(len(SYMMETRIES), size=draws).tolist()
    tables = np.tile(np.arange(COLOURS, dtype=np.uint8), (draws, 1))
    tables[:, 1:] = rng.permuted(tables[:, 1:], axis=1)

    distinct = {tuple(sorted(turned[0])): ORIGINAL}
    for symmetry, table in zip(symmetries, tables, strict=True):
        if len(distinct) > count:
            break
        recolouring = bytes.maketrans(_SAME_COLOURS, colours := table.tobytes())
        content = tuple(sorted(pair.translate(recolouring) for pair in turned[symmetry]))
        distinct.setdefault(content, Variant(symmetry, colours))
    return list(distinct.values())


def sample(
    pairs: Sequence[Sequence[np.ndarray]], count: int, rng: np.random.Generator
) -> list[Variant]:
    """Returns `count` variants in each symmetry, which should all follow the task's own rule.

    Every second one in a symmetry shuffles the incidental colours. The others keep all colours, and
    so outvote the shuffled ones where a colour matters after all.
    """
    tables = np.tile(np.arange(COLOURS, dtype=np.uint8), (count, len(TURNED), 1))
    incidental = _incidental_colours(pairs)
    tables[1::2, :, incidental] = rng.permuted(tables[1::2, :, incidental], axis=2)
    return [Variant(symmetry, bytes(table)) for row in tables for symmetry, table in enumerate(row)]


def _incidental_colours(pairs: Sequence[Sequence[np.ndarray]]) -> list[int]:
    """Returns all colours but black, those in every input, and those that an output adds."""
    colours = [[set(grid.ravel().tolist()) for grid in pair] for pair in pairs]
    everywhere = set.intersection(*(pair[0] for pair in colours))
    added = set().union(*(pair[-1] - pair[0] for pair in colours))
    return sorted(set(range(1, COLOURS)) - everywhere - added)


def _as_bytes(grid: np.ndarray) -> bytes:
    return np.hstack([grid, np.full((len(grid), 1), _END_OF_ROW, np.uint8)]).tobytes()
