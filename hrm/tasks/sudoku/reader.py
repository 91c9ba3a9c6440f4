"""Reads Sudoku files as people save them: puts lines together into puzzles."""

import dataclasses
import itertools
from collections.abc import Iterator

from flyte_jax.internal import printable
from hrm.tasks._text import describe_start, read_lines
from hrm.tasks.sudoku import rows
from hrm.tasks.sudoku.grids import Puzzle
from hrm.tasks.sudoku.lines import VALUES, Cells, LineError, Record, parse_line
from hrm.tasks.sudoku.rows import RowError


def read_sudoku(text: bytes, name: str) -> list[Puzzle]:
    """Returns the puzzles of a file, at least one. Errors are ValueErrors that cite `name`."""
    name = printable(name)
    puzzles: list[Puzzle] = []
    try:
        for puzzle in _puzzles(read_lines(text, name)):
            if puzzles and _answers(puzzle, puzzles[-1]):
                puzzles[-1] = dataclasses.replace(puzzles[-1], solution=puzzle.clues)
            else:
                puzzles.append(puzzle)
    except RowError as error:
        raise ValueError(f"{name}, line {error.args[0]}: {error.args[1]}") from None
    if not puzzles:
        raise ValueError(
            f"{name} holds no Sudoku. Write each as a line of 81 or 16 cells, or as 9 or 4 rows, "
            f"with . or 0 for a blank. {describe_start(text)}"
        )
    return puzzles


def _puzzles(lines: list[str]) -> Iterator[Puzzle]:
    for _, group in itertools.groupby(_parsed(lines), lambda item: type(item[1])):
        items = list(group)
        yield from (Puzzle(line, *x) for line, x in items if isinstance(x, Record))
        yield from rows.grids(_without_rules([(n, x) for n, x in items if isinstance(x, Cells)]))


def _parsed(lines: list[str]) -> Iterator[tuple[int, Record | Cells]]:
    for number, line in enumerate(lines, 1):
        try:
            if item := parse_line(line):
                yield number, item
        except LineError as error:
            raise RowError(number, error) from None


def _without_rules(lines: list[rows.Row]) -> list[rows.Row]:
    """A line of dashes or of empty fields is a row only where blanks are written that way."""
    telling = [cells.marks for _, cells in lines if any(map(VALUES.get, cells.marks))]
    in_use = set(".0123456789").union(*telling) - {""}
    marks_blanks = any(mark and not VALUES[mark] for marks in telling for mark in marks)
    if not marks_blanks or any(",," in ",".join(marks).strip(",") for marks in telling):
        in_use.add("")
    return [row for row in lines if in_use.issuperset(set(row[1].marks) - {""} or {""})]


def _answers(grid: Puzzle, puzzle: Puzzle) -> bool:
    """Whether a full grid is meant as the solution of the puzzle above it, even if mistyped."""
    if puzzle.solution or grid.solution or grid.side != puzzle.side:
        return False
    if not all(grid.clues) or all(puzzle.clues):
        return False
    kept = [clue == digit for clue, digit in zip(puzzle.clues, grid.clues, strict=True) if clue]
    return 2 * sum(kept) > len(kept)
