"""Reads Sudoku files as people save them: puts lines together into puzzles."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from flyte_jax.internal import printable
from hrm.tasks._text import read_lines
from hrm.tasks.sudoku.grids import Puzzle, find_clash
from hrm.tasks.sudoku.lines import GridRow, Record, parse_line
from hrm.tasks.sudoku.marks import LineError, check_digits
from hrm.tasks.sudoku.padding import unpadded

_NumberedRow = tuple[int, GridRow]
_Lines = list[tuple[int, Record | GridRow]]

_MAX_SPACERS = 3
_IN_DOUBT = (
    "lines such as this may be rows of a grid or stand between grids, and the grids do not show "
    "which. Mark each blank with . or 0."
)


def read_sudoku(text: bytes, name: str) -> list[Puzzle]:
    """Returns the puzzles of a file, at least one. Errors are ValueErrors that cite `name`."""
    name = printable(name)
    puzzles: list[Puzzle] = []
    for puzzle in _assemble(_parse(unpadded(read_lines(text, name)), name), name):
        if puzzles and _answers(puzzle, puzzles[-1]):
            puzzles[-1] = dataclasses.replace(puzzles[-1], solution=puzzle.clues)
        else:
            puzzles.append(puzzle)
    if not puzzles:
        raise ValueError(
            f"{name} holds no Sudoku. Write each as a line of 81 or 16 cells, or as 9 or 4 rows, "
            "with . or 0 for a blank."
        )
    return puzzles


def _error(name: str, line: int, cause: object) -> ValueError:
    return ValueError(f"{name}, line {line}: {cause}")


def _parse(lines: list[str], name: str) -> _Lines:
    parsed = []
    for number, line in enumerate(lines, 1):
        try:
            if item := parse_line(line):
                parsed.append((number, item))
        except LineError as error:
            raise _error(name, number, error) from None
    # A row of dashes or of empty fields is a blank row only where blanks are written that way.
    # The same goes for a grid's number with empty fields after it.
    rows = [item for _, item in parsed if isinstance(item, GridRow)]
    telling = (row for row in rows if any(row.digits) and any(row.marks[1:]))
    in_use = set(".0123456789").union(*(row.marks for row in telling))
    return [
        (number, item)
        for number, item in parsed
        if isinstance(item, Record) or in_use.issuperset(item.marks)
    ]


def _assemble(parsed: _Lines, name: str) -> list[Puzzle]:
    """Takes the lines that may be captions either all for captions or all for rows, as fits."""
    rows = [(n, row) for n, row in parsed if isinstance(row, GridRow)]
    captions = {n for n, row in rows if row.may_be_caption}
    attempts = [parsed, [line for line in parsed if line[0] not in captions]][: 1 + bool(captions)]
    if captions and parsed[0][0] in captions:
        attempts.reverse()
    readings, errors = [], []
    for lines in attempts:
        try:
            readings.append(list(_puzzles(lines, name)))
        except ValueError as error:
            errors.append(error)
    if not readings:
        raise errors[0]
    # Where blanks are empty fields, these may be rows, or spacers and captions.
    doubtful = [n for n, row in rows if not any(row.marks[1:])]
    if not doubtful:
        return readings[0]
    match [puzzles for puzzles in readings if _is_aligned(puzzles, rows)]:
        case [puzzles]:
            return puzzles
    raise _error(name, doubtful[0], _IN_DOUBT)


def _is_aligned(puzzles: list[Puzzle], rows: list[_NumberedRow]) -> bool:
    """Whether the grids show no sign that a spacer or a caption has shifted their rows."""
    numbers = {n for n, _ in rows}
    grids = [puzzle for puzzle in puzzles if puzzle.line in numbers]
    doubtful = sum(not any(row.marks[1:]) for _, row in rows)
    if sum(grid.side for grid in grids) == len(rows) and doubtful < grids[0].side:
        return True  # Every row is in a grid, and too few are in doubt to add up to one.
    clues = sum(digit > 0 for _, row in rows for digit in row.digits)
    captions = clues - sum(digit > 0 for grid in grids for digit in grid.clues)
    has_spacers = not all(any(row.marks) for _, row in rows)
    if has_spacers and captions != (len(grids) if rows[0][1].may_be_caption else 0):
        return False  # A spacer may have made up for a row that was taken for a caption.
    return not any(find_clash(grid.clues) for grid in grids)


def _puzzles(parsed: _Lines, name: str) -> Iterator[Puzzle]:
    rows: list[_NumberedRow] = []
    for number, item in parsed:
        if isinstance(item, GridRow):
            rows.append((number, item))
            continue
        yield from _grids(rows, name)
        yield Puzzle(number, item.clues, item.solution)
        rows = []
    yield from _grids(rows, name)


def _grids(rows: list[_NumberedRow], name: str) -> Iterator[Puzzle]:
    rows, start = _drop_spacers(rows, name), 0
    while start < len(rows):
        first, side = rows[start][0], len(rows[start][1].marks)
        block = rows[start : start + side]
        for number, row in block:
            try:
                _check_row(row, side, first)
            except LineError as error:
                raise _error(name, number, error) from None
        height = _height(block) if len(rows) >= 2 * side - 1 else len(block)
        if height < side:
            cause = f"the grid that starts here has {height} of its {side} rows"
            remedy = (
                "Add the missing rows, or remove stray and empty ones. A row with a word in it, "
                "such as NaN, is taken for a title."
            )
            raise _error(name, first, f"{cause}. {remedy}")
        yield Puzzle(first, tuple(digit for _, row in block for digit in row.digits))
        start += side


def _check_row(row: GridRow, side: int, first_line: int) -> None:
    if len(row.marks) != side:
        raise LineError(
            f"it has {len(row.marks)} cells, but line {first_line} of the same grid has {side}. "
            "Mark each blank with . or 0."
        )
    check_digits(row.digits, side)


def _height(block: list[_NumberedRow]) -> int:
    """Counts rows up to a gap inside a band. A short grid must not borrow from the next one."""
    box = math.isqrt(len(block[0][1].marks))
    steps = [below[0] - above[0] for above, below in itertools.pairwise(block)]
    spacing = min(steps, default=1)
    gaps = (row for row, step in enumerate(steps, 1) if row % box and step > spacing)
    return next(gaps, len(block))


def _drop_spacers(rows: list[_NumberedRow], name: str) -> list[_NumberedRow]:
    """Drops the rows of empty fields that a spreadsheet leaves around its grids."""
    if not (used := _used(rows)):
        return rows
    side = len(rows[used[0]][1].marks)
    if used[-1] - used[0] + 1 == side:
        return rows[used[0] : used[-1] + 1]
    if used[0]:
        return rows  # A spacer above a grid looks the same as a blank first row.
    layouts = []
    for period in range(side + 1, side + _MAX_SPACERS + 1):  # From one grid's top to the next's.
        end = used[-1] // period * period + side
        if period < end <= len(rows) and all(index % period < side for index in used):
            layouts.append([row for index, row in enumerate(rows[:end]) if index % period < side])
    if len(layouts) > 1:
        raise _error(name, rows[side][0], _IN_DOUBT)
    return layouts[0] if layouts else rows[: (used[-1] // side + 1) * side]


def _used(rows: list[_NumberedRow]) -> list[int]:
    return [index for index, (_, row) in enumerate(rows) if any(row.marks)]


def _answers(grid: Puzzle, puzzle: Puzzle) -> bool:
    """Whether a full grid is meant as the solution of the puzzle above it, even if mistyped."""
    if puzzle.solution or grid.solution or grid.side != puzzle.side:
        return False
    if not all(grid.clues) or all(puzzle.clues):
        return False
    kept = [clue == digit for clue, digit in zip(puzzle.clues, grid.clues, strict=True) if clue]
    return 2 * sum(kept) > len(kept)
