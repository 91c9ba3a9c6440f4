"""Sudoku grids: their rules, their tokens and their picture.

A grid is its 16 or 81 digits, row by row, with 0 for a blank.
"""

import dataclasses
import functools
import math

import numpy as np
from numpy.typing import ArrayLike

Grid = tuple[int, ...]

MIN_CLUES = {16: 4, 81: 17}  # With fewer, a puzzle of that many cells has several solutions.
FIRST_DIGIT = 2  # The token of the digit 1. Blanks, padding and ignored labels lie below it.


@dataclasses.dataclass(frozen=True, slots=True)
class Puzzle:
    """A puzzle as a file gives it. `line` counts from 1, and `solution` is unchecked."""

    line: int
    clues: Grid
    solution: Grid | None = None

    @property
    def side(self) -> int:
        return math.isqrt(len(self.clues))


def box_side(cells: int) -> int:
    if cells not in (16, 81):
        raise ValueError(f"A Sudoku has 16 or 81 cells, but got {cells}. Pass it flat, row by row.")
    return 2 if cells == 16 else 3


@functools.cache
def units(cells: int) -> np.ndarray:
    """The cells of each row, then of each column, then of each box."""
    box = box_side(cells)
    rows = np.arange(cells).reshape(box * box, -1)
    boxes = rows.reshape(box, box, box, box).swapaxes(1, 2).reshape(rows.shape)
    return np.concatenate([rows, rows.T, boxes])


def encode_sudoku(grids: ArrayLike) -> np.ndarray:
    """Turns digits of any shape into int32 tokens: a blank is 1, and digit k is k + 1."""
    return np.asarray(grids, np.int32) + 1


def decode_sudoku(tokens: ArrayLike) -> np.ndarray:
    """Turns tokens into digits. A model may answer with the padding token, which reads as blank."""
    return np.maximum(np.asarray(tokens, np.int32) - 1, 0)


def obeys_rules(grid: ArrayLike) -> bool:
    """Whether every row, column and box of one grid holds every digit."""
    digits = np.ravel(grid)
    held = np.sort(digits[units(digits.size)])
    return bool(np.all(held == np.arange(1, held.shape[1] + 1)))


def keeps_clues(grid: ArrayLike, clues: ArrayLike) -> bool:
    """Whether one grid has every clue in its place."""
    digits, given = np.ravel(grid), np.ravel(clues)
    return digits.size == given.size and bool(np.all((given == 0) | (given == digits)))


def find_clash(clues: ArrayLike) -> str | None:
    """Returns the first digit that one grid repeats, as in "row 2 has 7 twice", or None."""
    digits = np.ravel(clues)
    held = np.sort(digits[units(digits.size)])
    repeats = np.argwhere((held[:, 1:] == held[:, :-1]) & (held[:, 1:] > 0))
    if not len(repeats):
        return None
    unit, place = repeats[0]
    family, number = divmod(unit, held.shape[1])
    return f"{('row', 'column', 'box')[family]} {number + 1} has {held[unit, place]} twice"


def format_grid(grid: ArrayLike) -> str:
    """Draws one grid with its boxes, in a form that `read_sudoku` reads."""
    box = box_side(np.size(grid))

    def draw(row: np.ndarray) -> str:
        return " | ".join(" ".join(str(digit or ".") for digit in part) for part in row)

    rule = "-+-".join(["-" * (2 * box - 1)] * box)
    bands = np.reshape(grid, (box,) * 4)
    return f"\n{rule}\n".join("\n".join(map(draw, band)) for band in bands)
