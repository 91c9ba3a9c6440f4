"""The trained models that come with the package. Each is an ordinary checkpoint."""

from pathlib import Path

SUDOKU = Path(__file__).parent / "sudoku"
