"""Builds a dataset from Sudoku files or from generated puzzles."""

from hrm.data._directory import PathLike


def build(
    out: PathLike,
    *,
    input: PathLike | None = None,
    test_input: PathLike | None = None,
    generate: str | None = None,
    count: int | None = None,
    valid_count: int | None = None,
    test_count: int | None = None,
    augment: int = 0,
    seed: int = 0,
    overwrite: bool = False,
) -> str:
    """Writes a dataset to the folder `out`, and returns a summary to print."""
    raise NotImplementedError
