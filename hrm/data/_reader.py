"""Reads Sudoku files as people save them."""

from hrm.data._sudoku import Puzzle


def read_sudoku(text: bytes, name: str) -> list[Puzzle]:
    """Returns the puzzles of a file, at least one. Errors are ValueErrors that cite `name`."""
    raise NotImplementedError
