"""What makes a Sudoku file of millions of rows quick to read changes no result."""

import io
import re

import numpy as np
import pytest

from hrm import data
from hrm.tasks import _text
from hrm.tasks.sudoku import lines as line_parser
from hrm.tasks.sudoku import reader


@pytest.mark.parametrize(
    "source", ["", "01_file1,", "puzzles5_forum_hardest_1905_11+,", "puzzles2_17_clue,"]
)
def test_the_short_cut_for_a_benchmarks_rows_changes_nothing(monkeypatch, source):
    clues, solution = (np.random.default_rng(0).integers(low, 10, 81) for low in (0, 1))
    row = f"{source}{''.join(map(str, clues)).replace('0', '.')},{''.join(map(str, solution))},22"
    assert line_parser._BENCHMARK_ROW.fullmatch(row)
    quick = line_parser.parse_line(row)
    monkeypatch.setattr(line_parser, "_BENCHMARK_ROW", re.compile("never"))
    assert quick == line_parser.parse_line(row) == (tuple(clues), tuple(solution))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_that_is_longer_than_its_inspected_start_is_read_whole(monkeypatch, encoding):
    text = ("Rätsel\r\n1·3··4·22·4··3·1\r\n" * 40).encode(encoding)
    expected = data.read_sudoku(text, "long.txt")
    monkeypatch.setattr(_text, "MAX_BYTES", 104)
    assert list(reader.each_sudoku(io.BytesIO(text), "long.txt")) == expected
    with pytest.raises(ValueError, match="over the limit"):
        next(reader.each_sudoku(io.BytesIO(text), "long.txt", max_bytes=1000))
