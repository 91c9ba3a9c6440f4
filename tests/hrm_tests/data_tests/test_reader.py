"""Sudoku files in the forms that people save, and the messages for damaged ones."""

import collections
import json
import random
import re

import pytest

from hrm import data
from hrm.tasks import _text
from hrm.tasks.sudoku import solver
from tests.hrm_tests.data_tests.samples import rows, sudokus, text

(A, SOLVED_A), (B, SOLVED_B) = sudokus(2)
[(SMALL, SOLVED_SMALL)] = sudokus(1, cells=16)
GAPPED = (*A[:27], *[0] * 9, *A[36:])  # Its fourth row is blank.


def read(*lines):
    return data.read_sudoku("\n".join(lines).encode(), "p.txt")


def clues(*lines):
    return [puzzle.clues for puzzle in read(*lines)]


PUBLIC_FILES = {  # Puzzles, and how many of them come with a solution.
    "17-clue-3000.txt": (3000, 0),
    "4x4.csv": (500, 500),
    "alternating-lines.txt": (110, 110),
    "exchange-diabolical-8000.txt": (8000, 0),
    "exchange-mixed-1000.txt": (1000, 0),
    "forum-hardest-375.txt": (375, 0),
    "kaggle-5000.csv": (5000, 5000),
    "norvig-easy50.txt": (50, 0),
    "norvig-hardest.txt": (11, 0),
    "norvig-mixed-5000.txt": (5000, 0),
    "norvig-top95.txt": (95, 0),
    "tdoku-test-puzzles.txt": (43, 18),
}
PUBLIC_SOLUTION_COUNTS = {  # Among the first 43 puzzles, where some have not exactly one.
    "comma-grid-multiple-solutions.txt": {2: 1},
    "comma-grid-unsolvable.txt": {0: 1},
    "tdoku-test-puzzles.txt": {1: 18, 2: 15, 0: 10},
}


def test_public_files(shared):
    paths = [path for path in (shared / "hrm/sudoku").iterdir() if not path.stem.isupper()]
    assert len(paths) == 22
    for path in paths:
        puzzles = data.read_sudoku(path.read_bytes(), path.name)
        solved = [puzzle for puzzle in puzzles if puzzle.solution]
        assert (len(puzzles), len(solved)) == PUBLIC_FILES.get(path.name, (1, 0)), path
        assert all(puzzle.solution in solver.solutions(puzzle.clues) for puzzle in solved[:43])
        if puzzles[0].side == 9:
            counts = collections.Counter(len(solver.solve(p.clues)) for p in puzzles[:43])
            assert counts == PUBLIC_SOLUTION_COUNTS.get(path.name, {1: counts.total()}), path


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_encodings_and_line_ends(encoding, newline):
    content = newline.join(["Mes grilles préférées", "", text(A), text(B), ""]).encode(encoding)
    assert data.read_sudoku(content, "p") == [data.Puzzle(3, A), data.Puzzle(4, B)]


UNICODE = ["utf-8", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_short_files_of_middle_dots_in_each_encoding(encoding):
    """So little text, with so few letters, is the hardest to tell the encoding of."""
    for grid, _ in sudokus(12, cells=16) + sudokus(3):
        for blank in "·•":
            for lines in [text(grid, blank)], rows(grid, "", blank), rows(grid, " ", blank):
                for end in "", "\n", "\r\n":
                    content = ((end or "\n").join(lines) + end).encode(encoding)
                    assert data.read_sudoku(content, "p") == [data.Puzzle(1, grid)]


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("bar", "│║")
def test_drawn_boxes_in_each_encoding(encoding, bar):
    """Byte by byte, a bar in big-endian UTF-16 starts with the % of a comment."""
    lines = ["Sudoku of the day", *(f"{bar}{row}{bar}" for row in rows(A, " ", "·")), text(B)]
    content = "\n".join(lines).encode(encoding)
    assert data.read_sudoku(content, "p") == [data.Puzzle(2, A), data.Puzzle(11, B)]


@pytest.mark.parametrize(("title", "encoding"), [("数独ゲーム", "sjis"), ("Судоку", "cp1251")])
def test_a_title_may_be_in_any_old_encoding(title, encoding):
    assert data.read_sudoku(f"{title}\n{text(A)}".encode(encoding), "p") == [data.Puzzle(2, A)]


@pytest.mark.parametrize("blank", ".0-_*?xX·")
def test_blank_marks(blank):
    assert clues(text(A, blank), *rows(GAPPED, blank=blank)) == [A, GAPPED]


@pytest.mark.parametrize("separator", [",", ";", "\t", " ", "|", ", ", " | ", "\u00a0"])
def test_separators(separator):
    assert read(f"{text(A)}{separator}{text(SOLVED_A)}") == [data.Puzzle(1, A, SOLVED_A)]
    assert clues(*rows(A, separator), *rows(SMALL, separator)) == [A, SMALL]
    assert clues(separator.join(text(A))) == [A]


@pytest.mark.parametrize("separator", ",;\t")
def test_empty_fields_are_blanks_and_empty_rows_may_be_spacers(separator):
    gapped, other, spacer = rows(GAPPED, separator, ""), rows(B, separator, ""), separator * 8
    assert clues(*gapped, *other) == [GAPPED, B]
    assert clues(*other, spacer, *other[1:]) == [B, (0,) * 9 + B[9:]]
    assert clues(*gapped, spacer, *other, spacer, spacer) == [GAPPED, B]
    assert clues(f"Title{spacer}", spacer, *gapped) == [GAPPED]
    assert clues(*[row + separator for row in gapped]) == [GAPPED]
    assert clues(spacer, *rows(GAPPED, separator, "0"), spacer) == [GAPPED]


def sheet(layout):
    """Returns the tab-separated rows of a layout such as "12../..3.", with empty blanks."""
    return ["\t".join(mark.strip(".") for mark in row) for row in layout.split("/")]


def generated_sheet(rng, grids):
    """Returns lines with empty fields for blanks, and any of spacers, numbers and margins."""
    side, left, right = round(len(grids[0]) ** 0.5), rng.choice([0, 0, 1]), rng.choice([0, 0, 2])
    is_numbered, spacers = rng.random() < 0.5, rng.randrange(3)
    empty = "," * (left + side + right - 1)
    lines = [empty] * rng.randrange(2)
    for number, grid in enumerate(grids, 1):
        lines += [f"{number}{empty}"] * is_numbered
        lines += ["," * left + row + "," * right for row in rows(grid, ",", "")]
        lines += [empty] * rng.choice([spacers] * 5 + [spacers + 1])
    return lines


@pytest.mark.parametrize(("cells", "least_read"), [(16, 0.3), (81, 0.95)])
def test_a_sheet_is_read_as_it_was_written_or_refused(cells, least_read):
    rng, pool, outcomes = random.Random(0), [grid for grid, _ in sudokus(60, cells)], []
    for _ in range(2500):
        grids = rng.sample(pool, rng.randint(1, 5))
        assert clues(*(row for grid in grids for row in rows(grid, ",", ""))) == grids
        try:
            outcomes.append(clues(*generated_sheet(rng, grids)) == grids)
        except ValueError as error:
            outcomes.append(bool(re.search(r"line \d+: .*two ways. Mark", str(error))) and None)
    assert False not in outcomes
    assert outcomes.count(True) > least_read * len(outcomes)


@pytest.mark.parametrize(
    "layout",
    [
        "1.../.4.2/3.../2.4./....",
        "4.../..2./21../...1/..../..1./.1.3/43../12..",
        "...1/21.3/3.../.2.4/..../..../.3../..31/2.4./....",
        "1.../..../2..3/..../3.21/..../..../2.../..../314./132./24.3",
    ],
    ids=["caption or row", "row or caption", "one spacer or two", "a spacer for a row"],
)
def test_a_sheet_that_reads_in_two_ways_is_refused(layout):
    with pytest.raises(ValueError, match=r"line \d: .* Mark each blank"):
        read(*sheet(layout))


def test_a_clash_is_no_sign_of_a_shift_where_every_row_is_needed():
    clashing = (*GAPPED[:72], *[1] * 9)
    assert clues(*rows(clashing, ",", ""), *rows(B, ",", "")) == [clashing, B]


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("grid", [A, GAPPED, SMALL], ids=["9x9", "gapped", "4x4"])
@pytest.mark.parametrize("blank", ["0", ""])
def test_padding_of_any_width(delimiter, grid, blank):
    forms = [rows(grid, delimiter, blank), [delimiter.join(rows(grid, delimiter, blank))]]
    if blank:
        forms += [rows(grid), rows(grid, " "), data.format_grid(grid).splitlines(), [text(grid)]]
    for lines in forms:
        for width in *range(1, 14), 72, 77, 200:
            padded = [line + delimiter * width for line in ["Title", *lines]]
            assert clues(*padded) == [grid], padded
            assert clues(*padded, *padded) == [grid, grid], padded
        assert clues(*(line + delimiter * 2 * n for n, line in enumerate(lines))) == [grid]


def test_a_long_row_among_padded_ones_is_the_one_named():
    lines = [row + ",1" * (number == 4) + "," * 20 for number, row in enumerate(rows(A, ","), 1)]
    with pytest.raises(ValueError, match="line 4: "):
        read(*lines)


@pytest.mark.parametrize(("separator", "blank"), [("", "."), ("\t", ""), (",", "")])
def test_a_row_that_looks_like_a_grids_number(separator, blank):
    grid = (2, 4, 1, 0, 3, 0, 0, 0, 0, 0, 2, 0, 0, 2, 0, 1)
    assert clues(*rows(grid, separator, blank) * 4) == [grid] * 4


@pytest.mark.parametrize("caption", ["241.", "1\t\t\t", "1,,,,,,,,", "1" + "," * 80])
def test_a_grids_number_that_looks_like_a_row(caption):
    assert clues(*[caption, *rows(A, ",")] * 9) == [A] * 9


SEPARATED, BY_ROWS = ",".join(text(B, "0")), " ".join(rows(B, blank="0"))
BESIDE_WORDS = {
    "quoted number sign": f'"Times #12",{text(B)}',
    "quoted comment marker": f'"# of clues: 30",{text(B)}',
    "number sign": f"Times #12,{text(B)}",
    "number sign and spaces": f"Puzzle #12 {text(B)}",
    "number sign and a code": f"Puzzle #A7 {text(B)}",
    "one digit before the cells": f"Times #7,{SEPARATED}",
    "slashes in a field": f"Times // Sunday;{text(B)}",
    "missing value": f"#N/A,{text(B)}",
    "spreadsheet errors": f"#REF!\t#DIV/0!\t{text(B)}",
    "separated": f"hard,Anna,{SEPARATED}",
    "separated, with a number sign": f'"Times #12",{SEPARATED}',
    "separated and padded": f"hard,Anna,{SEPARATED},,,,",
    "separated, one word": f"{SEPARATED},hard",
    "empty blanks": f"hard,Anna,{SEPARATED.replace('0', '')},2024",
    "by rows": f"{BY_ROWS} hard",
    "by rows, with slashes": f"hard: {BY_ROWS.replace(' ', '/')}",
}


@pytest.mark.parametrize("form", BESIDE_WORDS)
def test_a_puzzle_beside_words_is_read(form):
    assert clues(text(A), BESIDE_WORDS[form]) == [A, B]


def test_a_small_puzzle_beside_words_is_read():
    lines = f"easy,Anna,{','.join(text(SMALL))}", f"{' '.join(rows(SMALL))} easy"
    assert clues(*lines, f"#N/A,{text(SMALL)}") == [SMALL] * 3


def test_a_solution_is_read_beyond_a_quoted_number_sign():
    assert read(f'{text(A)},"Times #12",{text(SOLVED_A)}') == [data.Puzzle(1, A, SOLVED_A)]


DOUBTFUL = {
    "lost zeros": ("40220400301,easy", "a grid has 11 cells"),
    "lost zeros, as a float": ("easy,40220400301.0", "a grid has 11 cells"),
    "lost zeros, in thousands": ('"40,220,400,301",easy', "a grid has 11 cells"),
    "lost zeros, with a solution": ("40220400301,3214143221434321", "a grid has 11 cells"),
    "lost zeros, after a number sign": ("Times #12,40220400301", "a grid has 11 cells"),
    "numbered cells or commented": (f"#7,{SEPARATED}", "it starts with #"),
    "numbered or commented": (f"#12 {text(B)}", "it starts with #"),
    "named or commented": (f"#hard,{text(B)}", "it starts with #"),
    "short after an error": (f"#N/A,{text(B)[1:]}", "a grid has 80 cells"),
    "a cell short": (f"hard,Anna,{SEPARATED[2:]}", "it has words beside cells"),
    "a number beside the cells": (f"hard,Anna,7,{SEPARATED}", "it has words beside cells"),
    "unequal groups": (f"{BY_ROWS[1:]} hard", "it has words beside cells"),
    "words as blanks": (SEPARATED.replace("0", "NaN"), "it has words beside cells"),
    "spaces as blanks": (f"hard,{text(B, ' ')}", "it has words beside cells"),
    "labelled row": ("Row one: 5 3 . . 7 . . . .", "it has words beside cells"),
}


@pytest.mark.parametrize("form", DOUBTFUL)
def test_a_doubtful_line_never_vanishes(form):
    line, message = DOUBTFUL[form]
    with pytest.raises(ValueError, match=f"^p.txt, line 2: {message}"):
        read(text(A), line)


@pytest.mark.parametrize(
    "line",
    [
        *(form.format(text(B)) for form in ("# {}", "#{},hard", '"# {}"', "# 12,{}", "//a,{}")),
        *(form.format(text(B)) for form in ("#0000183b305c {} 7.2", "Easy # like {}", "%{}")),
        f"#{SEPARATED}",
        "#N/A,#N/A",
        "Times #12",
        "Saved 2024-01-12 10:30:00",
        "Seed 2024011210, 1,000,000 puzzles rated 11.9/1.2/1.2",
        "Puzzle,Date,1,5,7,,,,,,,,,,,,,",
        "name,level," + ",".join(map(str, range(1, 82))),
        f"{'-' * 40} Puzzle 12 of 2024-01-15 {'-' * 40}",
    ],
    ids=lambda line: line[:14],
)
def test_comments_and_titles_with_numbers_are_passed_over(line):
    assert clues(line, text(A)) == [A]


FORMS = {
    "comments": ["# 12345", "// note", f"{text(A)}  # hard", f"#{text(B)}"],
    "count": ["1", text(A)],
    "numbered": [f"1. {text(A)}"],
    "hash and rating": [f"123456789012 {text(A)} 7.2"],
    "underlined title": ["Grid 01", "=" * 81, "-" * 9, *rows(A)],
    "column names": [",".join(f"c{n}" for n in range(9)), *rows(A, ",")],
    "letters as names": [",".join("ABCDEFGHI"), *rows(A, ",")],
    "drawn": data.format_grid(A).splitlines(),
    "table": [part for row in rows(A, " | ", " ") for part in ("+---" * 9 + "+", f"| {row} |")],
    "markdown": ["```", *rows(A), "```"],
    "rows on one line": [" ".join(rows(A, blank="0"))],
    "slashes": ["/".join(rows(A))],
    "spaces as blanks": [text(A, " ")],
    "json": json.dumps({"puzzle": text(A)}, indent=2).splitlines(),
    "lists": ["[", *(f"  [{row}]," for row in rows(A, ", ", "0")), "]"],
    "floats": [",".join(f"{d}.0" if d else "" for d in A[i : i + 9]) for i in range(0, 81, 9)],
    "full width": [text(A).translate({ord(d): ord(d) + 0xFEE0 for d in "123456789"})],
    "joined files": ["", f"\ufeff{text(A)}\x1a"],
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(form):
    assert clues(*FORMS[form]) == [A]


@pytest.mark.parametrize(
    "lines",
    [
        ["source,question,answer,rating", f"forum_1905,{text(A)},{text(SOLVED_A)},18"],
        [f'"{text(SOLVED_A)}","{text(A)}"'],
        [text(A), text(SOLVED_A)],
        [*rows(A), "", "Solution:", *rows(SOLVED_A)],
    ],
)
def test_given_solutions(lines):
    assert [(puzzle.clues, puzzle.solution) for puzzle in read(*lines)] == [(A, SOLVED_A)]


def test_an_unrelated_full_grid_is_not_taken_for_a_solution():
    assert read(text(A), text(SOLVED_B)) == [data.Puzzle(1, A), data.Puzzle(2, SOLVED_B)]


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([text(A), text(B)[1:]], "line 2: a grid has 80 cells"),
        ([text(A), text(B)[:7]], "line 2: it has 7 cells"),
        ([f"easy,{text(A)[1:]},{text(SOLVED_A)}"], "line 1: a grid has 80 cells"),
        ([f"{text(SMALL)[1:]},{text(SOLVED_SMALL)}"], "line 1: a grid has 15 cells"),
        (["Title", f"{text(A)[:40]}oops{text(A)[44:]}"], "line 2: cell 41 is 'o'"),
        ([f"{text(A)[:80]}\x07"], r"line 1: cell 81 is '\\x07'"),
        ([f"5{text(SMALL)[1:]}"], "line 1: .* 4x4 grid, but one is 5"),
        ([f"{text(A)} {text(B)}"], "line 1: it has 2 grids"),
        (["4.30021E+77,8.64371E+80"], "line 1: a spreadsheet .* as text"),
        ([f'"{int(text(SOLVED_B)):,}",{text(SOLVED_A)}'], "line 1: a spreadsheet"),
        (["", *rows(A)[:8]], "line 2: .* 8 of its 9 rows"),
        ([*rows(A)[:8], "", *rows(B)], "line 1: .* 8 of its 9 rows"),
        ([*rows(A)[:3], "12.4", *rows(A)[4:]], "line 4: it has 4 cells, but line 1"),
        ([*rows(A, ",")[:8], "1,2,3,NaN,5,6,7,8,9"], "line 9: cell 4 is 'NaN'"),
        ([*rows(A, ",", "")[:8], "10,,,,5,6,7,8,9"], "line 9: cell 1 is '10'"),
        (["NaN,,,,,,8,,5", *rows(A, ",", "")[1:]], "line 1: cell 1 is 'NaN'"),
        (["1,1,,,,,,"], "line 1: it has 8 cells"),
        (["1" * 10_001], "line 1: it has 10,001 characters"),
    ],
)
def test_damage_is_named_with_its_line(lines, message):
    with pytest.raises(ValueError, match=f"^p.txt, {message}"):
        read(*lines)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no Sudoku"),
        (b"puzzle,solution\n", "holds no Sudoku"),
        (b"PK\x03\x04", "starts with b'PK.*Save a workbook as CSV"),
        (b"\x1f\x8b\x08\0\0\0\0\0\0\x03", "unpack an archive"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\x93NUMPY\x01\x00", "starts with .*NUMPY"),
        pytest.param(b"\n" * (_text.MAX_LINES + 1), "over the limit", id="long"),
    ],
)
def test_other_files_are_refused(content, message):
    with pytest.raises(ValueError, match=rf"^a\\x1bb .*{message}"):
        data.read_sudoku(content, "a\x1bb")


def test_a_solution_with_spaces_between_its_thousands_is_read():
    [(clues, solution)] = sudokus(1)
    spaced = "\xa0".join(text(solution)[i : i + 3] for i in range(0, 81, 3))
    [puzzle] = data.read_sudoku(f"one;{text(clues)};{spaced}".encode(), "f")
    assert (puzzle.clues, puzzle.solution) == (tuple(clues), tuple(solution))
