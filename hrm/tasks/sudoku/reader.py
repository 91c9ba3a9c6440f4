"""Reads Sudoku files as people save them: puts lines together into puzzles."""

import dataclasses
import io
import itertools
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from flyte_jax.internal import printable
from hrm.tasks._text import MAX_BYTES, describe_start, each_line
from hrm.tasks.sudoku import rows
from hrm.tasks.sudoku.grids import Puzzle
from hrm.tasks.sudoku.lines import VALUES, Cells, LineError, Record, parse_line
from hrm.tasks.sudoku.rows import RowError

_MAX_BYTES = 2**30


def read_sudoku(text: bytes, name: str) -> list[Puzzle]:
    """Returns the puzzles of a file, at least one. Errors are ValueErrors that cite `name`."""
    return list(each_sudoku(io.BytesIO(text), name, MAX_BYTES))


def each_sudoku(stream: BinaryIO, name: str, max_bytes: int = _MAX_BYTES) -> Iterator[Puzzle]:
    """Yields what `read_sudoku` returns, from a seekable file that need not fit in memory."""
    name, start = printable(name), stream.read(64)
    last: Puzzle | None = None
    try:
        for puzzle in _puzzles(each_line(stream, name, max_bytes)):
            if last and _answers(puzzle, last):
                last = dataclasses.replace(last, solution=puzzle.clues)
                continue
            if last:
                yield last
            last = puzzle
    except RowError as error:
        raise ValueError(f"{name}, line {error.args[0]}: {error.args[1]}") from None
    if not last:
        raise ValueError(
            f"{name} holds no Sudoku. Write each as a line of 81 or 16 cells, or as 9 or 4 rows, "
            f"with . or 0 for a blank. {describe_start(start)}"
        )
    yield last


def _puzzles(lines: Iterable[str]) -> Iterator[Puzzle]:
    for _, group in itertools.groupby(_parsed(lines), lambda item: type(item[1])):
        cells = []
        for line, item in group:
            if isinstance(item, Record):
                yield Puzzle(line, *item)
            else:
                cells.append((line, item))
        yield from rows.grids(_without_rules(cells))


def _parsed(lines: Iterable[str]) -> Iterator[tuple[int, Record | Cells]]:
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
