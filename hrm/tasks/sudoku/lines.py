"""Tells what one line of a Sudoku file holds: a whole puzzle, cells of a grid, or neither.

docs/reference/datasets.md states the grammar. A line that may be a damaged puzzle is an error, and
is never passed over as a title.
"""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from hrm.tasks.sudoku.grids import MIN_CLUES, Grid, box_side, find_clash

BLANKS = "0.-_*?xX·•"
VALUES = {"": 0, **dict.fromkeys(BLANKS, 0), **{str(digit): digit for digit in range(1, 10)}}
MARK_BLANKS = "Mark each blank with . or 0"

_CELLS = "123456789" + BLANKS
_OR_SKIP = "or start the line with # and a space to skip it."
# A source, a puzzle, its solution and a rating. The rest of this module would read it the same way,
# but Sudoku-Extreme has millions.
_BENCHMARK_ROW = re.compile(
    r"(?:\w{1,11},|[a-wyz]{7}[\w+]{0,26},)?([.0-9]{81}),([1-9]{81})(?:,\d{1,8})?"
)
_DIGITS = bytes.maketrans(b".0123456789", bytes([0, *range(10)]))
_FIELD = re.compile(r"[^\s,;:|=\"'`‘’“”()\[\]{}]+")
_DECORATION = re.compile(r"[\s,;:|!/+\"'`‘’“”()\[\]{}\u2500-\u257f]")
_RULE = re.compile(r"[-=_*.~\s,;:|+'\"\u2500-\u257f]*")
_WORD = re.compile(r"(?<![^\W_])([^\W\d_])\1*+[^\W\d_]++\d*+(?![^\W_])")
_COLUMN = re.compile(r"(?:[A-Za-z]\d{0,2}){1,2}")
_NUMBER = re.compile(r"[1-9]\d{0,2}[.):]?")  # Such as that of a grid.
_NAME = re.compile(r"\w{1,6}\s|[^,;|\t]{1,15}[,;|\t]")
_COMMENT = re.compile(r"^\s*\"?(?:#|//|%)|\s(?:#|//)")
_IGNORED_FIELD = re.compile(r'#(?:N/A\b|[A-Z][A-Z/0]{2,10}[!?])|(?<![^\s,;])"[^",;]*(?:#|//)[^"]*"')
# What a spreadsheet makes of a grid that it takes for a number.
_SPACED = re.compile(r"\b\d{3}(?:[ \xa0\u202f]\d{3}){26}\b")
_ROUNDED = re.compile(
    r"\b\d[.,]\d++E\+(?:1[0-5]|[67]\d|80)\b|\b\d{1,3}(?:,\d{3}){5,}\b(?=\")", re.I
)
_SHORT_NUMBER = re.compile(
    r"(?<![\w.-])[1-4](?:[0-4]{8,14}|[0-4]{0,2}(?:,[0-4]{3}){2,4})(?=(?:\.0)?(?![\w.-]))"
)


class LineError(Exception):
    """Says what is wrong and what to do. The reader adds the file and the line."""


class Record(NamedTuple):
    """A puzzle that stands on one line."""

    clues: Grid
    solution: Grid | None = None


class Cells(NamedTuple):
    """The marks of a line, which are empty for empty fields. It may instead number a grid."""

    marks: tuple[str, ...]
    may_be_number: bool = False


def parse_line(line: str) -> Record | Cells | None:
    """Returns None for a comment, title, header or rule."""
    if row := _BENCHMARK_ROW.fullmatch(line):
        return Record(*(tuple(grid.encode().translate(_DIGITS)) for grid in row.groups()))
    line = _SPACED.sub(lambda number: "".join(number[0].split()), _without_comment(line))
    if len(line) == 81 and re.fullmatch("[1-9 ]+", line) and line.count(" ") <= 81 - MIN_CLUES[81]:
        return Record(_grid(line.replace(" ", ".")))
    if record := _find_record(line):
        return record
    fields = _fields(line)
    if _is_text(line):
        if sum(map(str.isdigit, fields)) > 1 and not _puzzles_among(line):
            _check_marks(fields)  # It is a row with a stray word.
        return _among_words(line)
    if fields:
        _check_marks(fields)
        return Cells(fields, may_be_number=bool(re.fullmatch("[1-9]", "".join(fields))))
    marks = tuple(_DECORATION.sub("", line))
    is_number, is_row = bool(_NUMBER.fullmatch("".join(marks))), len(marks) in (4, 9)
    is_rule = _RULE.fullmatch(line) and ("+" in line or not (is_row and _is_cells("".join(marks))))
    if not marks or is_rule or (is_number and not is_row):
        return None
    _check_marks(marks)
    if is_row:
        return Cells(marks, is_number)
    if len(marks) in MIN_CLUES:
        return Record(_grid(marks))
    raise LineError(
        f"it has {len(marks)} cells, but a puzzle has 81 or 16, and a row 9 or 4. "
        f"{MARK_BLANKS}, {_OR_SKIP}"
    )


def _without_comment(line: str) -> str:
    """Returns what precedes a comment. A # may also be part of a name, as in "Puzzle #12"."""
    line = _IGNORED_FIELD.sub("name", line)
    if not (marker := _COMMENT.search(line)):
        return line
    before, after = line[: marker.start()], line[marker.end() :]
    touches = marker[0].endswith("#") and after[:1] not in " \t#"
    if not before.strip():
        if touches and (name := _NAME.match(after)) and _puzzles_among(after[name.end() :]):
            raise LineError(
                f"it starts with # and has a puzzle. Remove the # to use it, {_OR_SKIP}"
            )
        return before
    in_name = _is_text(before) and not _puzzles_among(before)
    return line if in_name and (touches or re.search("[,;|\t]", after)) else before


def _find_record(line: str) -> Record | None:
    """Looks for grids written without separators, among fields such as a name and a rating."""
    if number := _ROUNDED.search(line):
        raise LineError(
            f"a spreadsheet has turned a grid into the number {number[0][:20]}. Import the "
            "original with its columns as text."
        )
    fields = [field for field in _FIELD.findall(line) if len(field) >= 12 and field.strip("-_*~")]
    size = 81 if any(len(field) == 81 and _is_cells(field) for field in fields) else 16
    grids = [_grid(field) for field in fields if len(field) == size and _is_cells(field)]
    if size == 16 and all(map(all, grids)) and (grids or _is_text(line)):
        _check_leading_zeros(line)
    for field in fields:
        if not (len(field) == size and _is_cells(field)) and _resembles_grid(field, size):
            _check_marks(field)
            raise _wrong_length(len(field))
    if not grids:
        return None
    clues, *others = sorted(grids, key=all)  # The solution may come first.
    if len(others) > 1 or not all(map(all, others)):
        raise LineError(
            f"it has {len(grids)} grids, which are not a puzzle and a complete solution. "
            "Put each puzzle on a line of its own."
        )
    return Record(clues, *others)


def _resembles_grid(field: str, size: int) -> bool:
    """A hash or a rating may stand beside a puzzle, but is shorter than a grid."""
    if re.search("[/+!]", field) or sum(map(field.count, _CELLS)) < 0.8 * len(field):
        return False
    if size == 81:
        return len(field) > (24 if _is_cells(field) else 64)
    is_4x4 = len(field) <= 18 and sum(map(field.count, "01234.")) >= len(field) - 1
    return len(field) > 24 or is_4x4


def _check_leading_zeros(line: str) -> None:
    """Refuses a number that would be a 4x4 puzzle with zeros before it."""
    for number in _SHORT_NUMBER.findall(line):
        digits = number.replace(",", "")
        if (
            len(digits) > 8
            and _clues(digits) >= MIN_CLUES[16]
            and not find_clash(_grid(digits.zfill(16)))
        ):
            raise _wrong_length(len(digits))


def _wrong_length(cells: int) -> LineError:
    return LineError(
        f"a grid has {cells} cells, but must have 81 or 16. {MARK_BLANKS}, leading ones too."
    )


def _fields(line: str) -> tuple[str, ...]:
    """Returns the fields of a line that has one cell in each. One field may be a mistake."""
    for delimiter in ",;\t|":
        text = re.sub(r"^\s*\|(.*)\|\s*$", r"\1", line) if delimiter == "|" else line
        fields = tuple(map(_bare, text.split(delimiter)))
        if delimiter == "," and line.rstrip().endswith("],"):  # A row of a list of lists.
            fields = fields[:-1]
        long, filled = (sum(len(field) > size for field in fields) for size in (1, 0))
        if len(fields) >= 4 and (long == 0 or (long == 1 and filled > 1)):
            return fields
    return ()


def _bare(field: str) -> str:
    """Returns a field without its quotes, its brackets, and the .0 that pandas adds."""
    field = field.strip(" \t\"'[](){}")
    return field.removesuffix(".0") or field


def _is_text(line: str) -> bool:
    """Says whether the line has a word, or names columns as A, B or c1, c2."""
    names = _FIELD.findall(line)
    is_header = all(map(_COLUMN.fullmatch, names)) and not all(map(_is_cells, names))
    return bool(_WORD.search(line)) or is_header


def _among_words(line: str) -> Record | None:
    """Returns the puzzle whose cells stand together in a line with words. A title has few cells."""
    if len(puzzles := _puzzles_among(line)) == 1:
        return Record(_grid(puzzles[0]))
    runs = _runs(line)
    has_row = any(len(run) >= 9 and len(run[0]) == 1 and _clues(run) >= 3 for run in runs)
    if puzzles or has_row or sum(map(_clues, runs)) >= MIN_CLUES[81]:
        raise LineError(
            "it has words beside cells that are not one whole puzzle. Write the puzzle as one "
            f"field of 81 or 16 cells, {_OR_SKIP}"
        )
    return None


def _puzzles_among(text: str) -> list[str]:
    runs = map("".join, _runs(text))
    return [cells for cells in runs if len(cells) in MIN_CLUES and _clues(cells) >= MIN_CLUES[16]]


def _runs(text: str) -> list[list[str]]:
    """Returns each series of equally long groups of cells, unless it numbers columns."""
    fields = re.split("[,;\t]", text.rstrip(",;\t ").replace("/", " "))
    tokens = [token for field in fields for token in _FIELD.findall(_bare(field)) or ["."]]
    groups = itertools.groupby(tokens, lambda token: _is_cells(token) and len(token))
    runs = [list(group) for length, group in groups if length]
    return [run for run in runs if not _counts_up(run)]


def _counts_up(run: list[str]) -> bool:
    is_numeric = len(run) > 1 and all(token.isdigit() for token in run)
    return is_numeric and all(int(b) == int(a) + 1 for a, b in itertools.pairwise(run))


def _clues(cells: Sequence[str]) -> int:
    return sum(VALUES[mark] > 0 for mark in "".join(cells))


def _is_cells(text: str) -> bool:
    return not text.strip(_CELLS)


def _check_marks(marks: Sequence[str]) -> None:
    for place, mark in enumerate(marks, 1):
        if mark not in VALUES:
            raise LineError(
                f"cell {place} is {mark[:20]!r}. Write a digit from 1 to 9. {MARK_BLANKS}."
            )


def _grid(marks: Sequence[str]) -> Grid:
    grid = tuple(map(VALUES.__getitem__, marks))
    if max(grid) > (side := box_side(len(grid)) ** 2):
        raise LineError(
            f"its {len(grid)} cells belong to a {side}x{side} grid, but one is {max(grid)}. "
            f"Use the digits 1 to {side}, or add the missing cells."
        )
    return grid
