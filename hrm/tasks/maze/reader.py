"""Reads mazes: the authors' CSV, with a maze to a field, or pictures, with a row to a line."""

import csv
import math
import re
import textwrap
from collections.abc import Iterator

from hrm.tasks._task import Question
from hrm.tasks._text import describe_start, read_lines
from hrm.tasks.maze.grids import GOAL, OPEN, PATH, START, WALL, kind_of, without_path

MAX_SIDE = 64  # A line then has room for a question and its answer.

_SPELLINGS = {WALL: "#█", OPEN: " .", START: "Ss", GOAL: "GgEe", PATH: "oO*"}
_TOKENS = {ord(char): token for token, chars in _SPELLINGS.items() for char in chars}
_STRAY = re.compile(f"[^{re.escape(''.join(_SPELLINGS.values()))}]")
_HEADER = re.compile(r'(?:^|([,;\t]))[" ]*question[" ]*(?:([,;\t])|$)', re.IGNORECASE)
_WORD = re.compile(r"[^\W\d]{3}|\d")
_LEGEND = "Use # for a wall, a space or . for an open cell, S, G, and o for the path."


def read_mazes(data: bytes, name: str) -> list[Question]:
    """Returns the mazes in a file's bytes, at least one. Errors cite `name`."""
    lines = read_lines(data, name)
    header = next(filter(None, map(_HEADER.search, lines)), None)
    try:
        mazes = list(_table(lines, header[1] or header[2] or ",") if header else _pictures(lines))
    except _MistakeError as error:
        raise ValueError(f"{name}, line {error.line}: {error}") from None
    if not mazes:
        raise ValueError(f"{name} holds no maze. {_LEGEND} {describe_start(data)}")
    return mazes


class _MistakeError(Exception):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def _table(lines: list[str], delimiter: str) -> Iterator[Question]:
    """Yields the mazes of the columns `question` and, if it is filled in, `answer`."""
    columns: list[str] = []
    gaps: list[str] = []  # The spaces that the header has before a name are no cells below it.
    for number, line in enumerate(lines, 1):
        fields = next(csv.reader([line], delimiter=delimiter), [])
        if _HEADER.search(line):
            columns = [field.strip('" ').lower() for field in fields]
            gaps = [field.removesuffix(field.lstrip()) for field in fields]
        elif line.count("#") > 1 and not columns:
            raise _MistakeError(number, "it stands above the header. Put the header first.")
        elif columns and "".join(fields).strip():
            row = dict(zip(columns, map(str.removeprefix, fields, gaps), strict=False))
            question, answer = row.get("question", ""), row.get("answer", "")
            maze = _field(number, "question", question)
            solved = _field(number, "answer", answer) if answer.strip() else None
            if solved and len(solved) != len(maze):
                sizes = f"the question has {len(maze)} cells, and the answer {len(solved)}"
                raise _MistakeError(number, f"{sizes}. Correct the answer, or leave it empty.")
            yield _question(number, maze, solved)


def _field(line: int, column: str, cells: str) -> bytes:
    if not cells or math.isqrt(len(cells)) ** 2 != len(cells):
        raise _MistakeError(
            line,
            f"the {column} has {len(cells)} cells, which make no square. A space is an open cell, "
            "so none may be added or trimmed.",
        )
    return _tokens(line, cells)


def _pictures(lines: list[str]) -> Iterator[Question]:
    """Yields the maze of each run of rows. Blank lines and titles lie between them."""
    rows: list[str] = []
    for number, (line, is_row) in enumerate(
        zip([*lines, ""], [*_are_rows(lines), False], strict=True), 1
    ):
        if is_row:
            _tokens(number, line.rstrip())
            rows.append(line)
        elif rows:
            yield _question(number - len(rows), _square(number - len(rows), rows), None)
            rows = []


def _are_rows(lines: list[str]) -> list[bool]:
    """Says which lines are rows. A line of spaces is one if it continues a maze of its width."""
    padded = ["", *lines, ""]
    is_row = list(map(_is_marked_row, padded, lines, padded[2:]))
    for step, order in (1, range(1, len(lines))), (-1, range(len(lines) - 2, -1, -1)):
        for i in order:
            beside = lines[i - step]
            if lines[i].isspace() and is_row[i - step] and len(lines[i]) == len(beside):
                # A row of walls closes a maze, unless more of the maze lies beyond the spaces.
                is_closed = not beside.strip(_SPELLINGS[WALL])
                beyond = padded[i + 1 + step]
                is_row[i] |= not is_closed or (_is_clean(beyond) and len(beyond) == len(beside))
    return is_row


def _is_marked_row(above: str, line: str, below: str) -> bool:
    """Says whether a line that is not blank is a row. A mistake must not make it a title."""
    fits = [len(other) == len(line) for other in (above, below) if _is_clean(other)]
    is_title = _WORD.search(line) and not _is_clean(line) and line.count("#") <= 1
    return bool(line.strip()) and (not is_title or fits == [True, True])


def _is_clean(line: str) -> bool:
    return bool(line.strip()) and not _STRAY.search(line.rstrip())


def _square(first: int, rows: list[str]) -> bytes:
    """Returns a picture's tokens, with walls below it or to its right if it is not square."""
    if any(len(row) != len(rows) for row in rows):
        rows = _without_margins(first, rows)
    if (side := max(len(rows), len(rows[0]))) > MAX_SIDE:
        raise _MistakeError(
            first,
            f"this maze is {len(rows):,} by {len(rows[0]):,}, and the limit is {MAX_SIDE} a side. "
            "Put blank lines between mazes, a row on each line, or the header above a CSV.",
        )
    return _tokens(first, "".join(row.ljust(side, "#") for row in rows).ljust(side * side, "#"))


def _without_margins(first: int, lines: list[str]) -> list[str]:
    """Returns equal rows. Spaces at the ends of lines may be cells, or be added or trimmed."""
    rows = textwrap.dedent("\n".join(lines)).split("\n")
    cells = [row.rstrip() for row in rows]
    is_framed = not (cells[0] + cells[-1]).strip(_SPELLINGS[WALL])
    width = len(cells[0]) if is_framed else max(map(len, cells))
    if is_framed or width != len(rows):  # Only in a square is it plain what has been trimmed.
        for number, (row, trimmed) in enumerate(zip(rows, cells, strict=True), first):
            if not len(trimmed) <= width <= len(row):
                raise _MistakeError(
                    number,
                    f"this row has {len(trimmed)} cells, but the maze is {width} wide. Make its "
                    "rows equal, with . for an open cell at the end of one.",
                )
        if not is_framed and min(map(len, lines)) > width:
            raise _MistakeError(
                first,
                "each row of this maze has spaces at one end, which may be cells. Remove them, or "
                "write them as dots.",
            )
    return [row.ljust(width) for row in cells]


def _tokens(line: int, cells: str) -> bytes:
    if stray := _STRAY.search(cells):
        hint = " A CSV needs the header source,question,answer,rating." * ("," in cells)
        raise _MistakeError(line, f"{stray[0]!r} is no cell of a maze. {_LEGEND}{hint}")
    return cells.translate(_TOKENS).encode()


def _question(line: int, maze: bytes, answer: bytes | None) -> Question:
    """A path that is drawn in the maze itself is its answer."""
    if (side := math.isqrt(len(maze))) > MAX_SIDE:
        raise _MistakeError(line, f"this maze has {side} cells a side. Use at most {MAX_SIDE}.")
    if (ends := (maze.count(START), maze.count(GOAL))) != (1, 1):
        raise _MistakeError(
            line,
            f"this maze has {ends[0]} S and {ends[1]} G. Give it one of each, and put blank lines "
            "between mazes but not inside one.",
        )
    drawn = maze if PATH in maze else None
    return Question(line, kind_of(side), without_path(maze), answer or drawn)
