"""Divides consecutive lines of cells into grids.

Where blanks are empty fields, an empty row may belong to a grid or stand between two, a lone digit
may be a row or a grid's number, and an empty column may be a margin. So every way to divide the
lines is considered. The one with the fewest flawed grids is taken, and a tie is an error.
"""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hrm.tasks.sudoku import solver
from hrm.tasks.sudoku.grids import MIN_CLUES, Grid, Puzzle, find_clash
from hrm.tasks.sudoku.lines import MARK_BLANKS, VALUES, Cells

_SHAPES = (9, 9), (4, 4), (1, 81), (1, 16)  # The rows and columns in which a puzzle is written.

Row = tuple[int, Cells]  # With its line.


class RowError(Exception):
    """Its arguments are a line, and what is wrong there."""


class _Reading(NamedTuple):
    """The best way to read the first few rows, as its last step and the reading before that."""

    flaws: int
    puzzle: Puzzle | None = None  # None if the last step passes over a row.
    before: "_Reading | None" = None
    doubt: int | None = None  # A line at which another reading, with as few flaws, differs.


def grids(rows: Sequence[Row]) -> list[Puzzle]:
    """Returns the puzzles that `rows` hold, or raises a RowError."""
    try:
        return _best_reading(rows, may_skip=True)
    except RowError:
        # Proper puzzles that take every row are no accident, whatever else would fit.
        with contextlib.suppress(RowError, solver.TooHardError):
            whole = _best_reading(rows, may_skip=False)
            if all(len(solver.solve(puzzle.clues)) == 1 for puzzle in whole):
                return whole
        raise


def _best_reading(rows: Sequence[Row], may_skip: bool) -> list[Puzzle]:
    best = {0: _Reading(0)}
    for start, (line, cells) in enumerate(rows):
        if not (before := best.get(start)):
            continue
        skips = [(1, None, 0)] if may_skip and (cells.may_be_number or not any(cells.marks)) else []
        for height, puzzle, flaws in [*_grids_at(rows, start), *skips]:
            new = _Reading(before.flaws + flaws, puzzle, before, before.doubt)
            old = best.get(start + height)
            if not old or new.flaws < old.flaws:
                best[start + height] = new
            elif new.flaws == old.flaws:
                first = (old.puzzle or puzzle or Puzzle(line, ())).line
                best[start + height] = old._replace(doubt=old.doubt or first)
    if not (reading := best.get(len(rows))):
        raise _why_no_grid(rows[max(best) :])
    if reading.doubt:
        raise RowError(
            reading.doubt,
            f"the rows and empty fields around here fit grids in two ways. {MARK_BLANKS}.",
        )
    puzzles: list[Puzzle] = []
    while reading:
        puzzles += filter(None, [reading.puzzle])
        reading = reading.before
    return puzzles[::-1]


def _grids_at(rows: Sequence[Row], start: int) -> Iterator[tuple[int, Puzzle | None, int]]:
    """Yields each puzzle that could start at a row, with its height and a count of its flaws."""
    for height, width in _SHAPES:
        block = rows[start : start + height]
        if (room := min(len(cells.marks) for _, cells in block)) < width or _height(block) < height:
            continue
        used = [i for _, cells in block for i, mark in enumerate(cells.marks) if mark]
        if not used:
            continue
        for left in range(max(max(used) + 1 - width, 0), min(*used, room - width) + 1):
            marks = (mark for _, cells in block for mark in cells.marks[left : left + width])
            grid = tuple(map(VALUES.__getitem__, marks))
            if max(grid) ** 2 <= len(grid):
                # Only a sound grid makes up for having to ignore a margin.
                yield height, Puzzle(block[0][0], grid), _is_flawed(grid) * (1 + (room > width))


def _is_flawed(grid: Grid) -> bool:
    return len(grid) - grid.count(0) < MIN_CLUES[len(grid)] or bool(find_clash(grid))


def _height(block: Sequence[Row]) -> int:
    """Counts rows up to a gap inside a band. A short grid must not borrow from the next one."""
    box = 2 if len(block) <= 4 else 3
    steps = [below - above for (above, _), (below, _) in itertools.pairwise(block)]
    spacing = min(steps, default=1)
    gaps = (row for row, step in enumerate(steps, 1) if row % box and step > spacing)
    return next(gaps, len(block))


def _why_no_grid(rows: Sequence[Row]) -> RowError:
    def width(cells: Cells) -> int:
        """Empty fields after a row's last mark are cells, unless the row is whole without them."""
        used = max((i for i, mark in enumerate(cells.marks, 1) if mark), default=0)
        return used if all(cells.marks[:used]) and used >= 4 else len(cells.marks)

    first, side = rows[0][0], width(rows[0][1])
    if side not in (4, 9):
        cause = f"it has {side} cells, but a puzzle has 81 or 16, and a row 9 or 4"
        return RowError(first, f"{cause}. {MARK_BLANKS}.")
    for line, cells in rows[: _height(rows[:side])]:
        if side not in (width(cells), len(cells.marks)):
            cause = f"it has {width(cells)} cells, but line {first} of the same grid has {side}"
            return RowError(line, f"{cause}. {MARK_BLANKS}.")
        if (digit := max(map(VALUES.__getitem__, cells.marks))) > side:
            cause = f"its cells belong to a 4x4 grid, but one is {digit}"
            return RowError(line, f"{cause}. Use the digits 1 to 4, or add the missing cells.")
    return RowError(
        first,
        f"the grid that starts here has {_height(rows[:side])} of its {side} rows. Add the missing "
        f"rows, and remove any gap between them. {MARK_BLANKS}.",
    )
