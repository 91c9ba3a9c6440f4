"""What `data` asks of a task, and the contents of the dataset that it gets back."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

PathLike = str | os.PathLike[str]

BLANK = "<blank>"  # The name of puzzle identifier 0.
IGNORED = -100  # The label of a position that is not scored.

LEFT_OUT = "left_out.txt"  # The file of a dataset that holds `Contents.left_out`.
TEST_PUZZLES = "test_puzzles.json"  # And the one that holds `Contents.test_puzzles`.


class Kind(NamedTuple):
    """One size of a task's puzzles, with a title such as "9x9 Sudoku". A model reads one kind."""

    title: str
    seq_len: int
    vocab_size: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class BuildOptions:
    """The flags of `python -m hrm data` that decide what a dataset holds."""

    inputs: Sequence[PathLike]
    test_inputs: Sequence[PathLike]
    generate: str | None
    count: int | None
    valid_count: int | None
    test_count: int | None
    augment: int
    seed: int
    samples: int = 0

    def __post_init__(self) -> None:
        if self.test_inputs and self.test_count is not None:
            raise ValueError(
                f"--test_input is the whole test set. Leave out --test_count={self.test_count}."
            )
        if self.augment and self.samples:
            raise ValueError(
                f"--samples={self.samples} draws its own variants. Leave out "
                f"--augment={self.augment}."
            )
        for name in "count", "valid_count", "test_count", "augment", "seed", "samples":
            value, low = getattr(self, name), int(name == "count")
            if value is not None and not (isinstance(value, int) and value >= low):
                raise ValueError(f"--{name} must be an integer from {low} up, but got {value!r}.")

    @property
    def input(self) -> PathLike | None:
        """The one `--input`, for a task that cannot join several."""
        return _only(self.inputs, "--input")

    @property
    def test_input(self) -> PathLike | None:
        """The one `--test_input`, likewise."""
        return _only(self.test_inputs, "--test_input")


def _only(paths: Sequence[PathLike], flag: str) -> PathLike | None:
    if len(paths) > 1:
        raise ValueError(f"This task takes one {flag}, but got {len(paths)}. Join the files first.")
    return next(iter(paths), None)


@dataclasses.dataclass(frozen=True)
class Arrays:
    """The examples of one set. A group has puzzles, and a puzzle has examples.

    Attributes:
      inputs: Tokens, (examples, seq_len).
      labels: Tokens, (examples, seq_len).
      puzzle_indices: Each puzzle's first example, and then the number of examples.
      group_indices: Each group's first puzzle, and then the number of puzzles.
      puzzle_identifiers: Each puzzle's identifier, which chooses its embedding.
    """

    inputs: np.ndarray
    labels: np.ndarray
    puzzle_indices: np.ndarray
    group_indices: np.ndarray
    puzzle_identifiers: np.ndarray


@dataclasses.dataclass(frozen=True)
class Contents:
    """A dataset that is ready to be written.

    Attributes:
      kind: Its puzzles' title and sizes.
      splits: Those of "train", "valid" and "test" that have examples. One that is too large for
        memory is an iterable of pieces, each of whole groups and with its own offsets from 0.
      identifiers: The name of each puzzle identifier.
      notes: Lines for the summary that `data` prints.
      left_out: A line for each puzzle of the input that could not be used.
      test_puzzles: The test split's puzzles as JSON, for the evaluator of the TRM's authors.
      ignore_label_id: The label that is not scored. With None, that is -100, and 0 is learned.
      puzzle_emb_variants: How many consecutive identifiers share a row of the puzzle embedding.
    """

    kind: Kind
    splits: Mapping[str, Arrays | Iterable[Arrays]]
    identifiers: Sequence[str] = (BLANK,)
    notes: Sequence[str] = ()
    left_out: Sequence[str] = ()
    test_puzzles: str | None = None
    ignore_label_id: int | None = 0
    puzzle_emb_variants: int = 1
