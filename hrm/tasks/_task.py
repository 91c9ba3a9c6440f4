"""The record that describes a task, and the values that its functions take and return.

One puzzle's tokens are `bytes`, a token to a byte, so that they can be compared and hashed. Token 0
is padding, and a label of 0 is not scored.
"""

import dataclasses
import random
from collections.abc import Callable, Iterable, Mapping
from typing import BinaryIO, NamedTuple

import jax
import numpy as np

from hrm.tasks._contents import BuildOptions, Contents, Kind
from hrm.tasks._symmetries import Symmetries


@dataclasses.dataclass(frozen=True, slots=True)
class Question:
    """A puzzle of a file: its line, from 1, its input tokens, and the file's unchecked answer.

    Where a task's puzzles have identifiers, `puzzle` is the name of this one's, and `line` counts
    that puzzle's questions. `demonstrations` are the inputs and labels that the file shows for it.
    """

    line: int
    kind: Kind
    inputs: bytes
    answer: bytes | None = None
    puzzle: str | None = None
    demonstrations: tuple[tuple[bytes, bytes], ...] = ()


class Generator(NamedTuple):
    """Random puzzles of one kind. `draw` returns the input and the label tokens of one."""

    kind: Kind
    draw: Callable[[random.Random], tuple[bytes, bytes]]


class Verdict(NamedTuple):
    """Whether an answer solves its puzzle, and a few words on why."""

    solved: bool
    reason: str


class Answer(NamedTuple):
    """A model's answer to one example: that of its last segment, or of its most confident.

    Attributes:
      puzzle: The name of the example's puzzle identifier.
      inputs: The example's tokens, (seq_len,).
      label: Its label, (seq_len,), which is negative where it is not scored.
      tokens: The model's tokens, (seq_len,).
      q_halt: The logit of their being right.
    """

    puzzle: str
    inputs: np.ndarray
    label: np.ndarray
    tokens: np.ndarray
    q_halt: float


class Tally(NamedTuple):
    """The outcome of a vote.

    Attributes:
      scores: Shares from 0 to 1 by name, or None where no label is known.
      counts: By name, how many things were answered or scored.
      submission: The winning answers, as the JSON value that `eval --submission` writes.
    """

    scores: dict[str, float | None]
    counts: dict[str, int]
    submission: object


class UnusableError(Exception):
    """A puzzle cannot be an example. `fault` is a word or two to count by; `detail` is its own."""

    def __init__(self, fault: str, detail: str) -> None:
        super().__init__(fault, detail)
        self.fault, self.detail = fault, detail


def _given_answer(question: Question) -> bytes:
    if question.answer is None:
        raise UnusableError("unanswered", "the file gives no answer")
    return question.answer


def _as_numbers(tokens: bytes) -> str:
    return " ".join(map(str, tokens))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Task:
    """What the commands know about a family of puzzles. A task fills in the parts that it has.

    Attributes:
      read: From a file's bytes and its name to its puzzles, at least one. A mistake in the file is
        a ValueError that names the file and the line.
      stream: As `read`, but from a seekable binary file to its puzzles one by one. `data` prefers
        it, and so takes files that are larger than memory.
      label: From a puzzle of a file to its checked label, or an `UnusableError`. The default takes
        the file's answer as it is.
      confirms: From inputs and a file's answers, (puzzles, seq_len), to which answers `label` would
        return as they are. It is a quicker way for many puzzles.
      unique_label: As `label`, but it also searches for a second answer, which makes the puzzle
        unusable. `data --check_unique` calls it in place of `label`.
      generators: The values of `data --generate`.
      make: From the flags of `data` to a dataset's contents, for a task whose puzzles have
        identifiers or several examples. Without it, the puzzles of `read` or of a generator are
        divided at random between the splits.
      takes_samples: Whether `make` reads `--samples`.
      recognises: From a sample of inputs and labels, (examples, seq_len), and the vocabulary's
        size, to whether a dataset that names no task is of this one.
      augment: From a key, inputs and labels, (batch, seq_len), to inputs and labels under a random
        symmetry for each row. It runs under `jit`, and leaves padding and ignored labels alone.
      why_not_augment: From some of a dataset's inputs and labels, (examples, seq_len), to why
        `augment` would be wrong for that dataset, or None.
      copy: From a NumPy generator, a copy's number from 1, inputs and labels, (puzzles, seq_len),
        to that symmetric copy of them, which `data --augment` stores.
      max_copies: How many copies a puzzle has, if they are few.
      symmetries: From a count, `seq_len` and `vocab_size` to that many different symmetries, under
        which answers vote. They start with the identity, and a higher count only adds to them. Too
        high a count is a ValueError.
      votes_suit: A caution for whoever asks for votes, if they suit only some puzzles.
      symmetry_classes: For each kind that has few puzzles, a function from a puzzle's inputs to a
        key that all its symmetric forms share. `data` keeps such a class within one split.
      takes_extra_clues: Whether a puzzle stays valid when tokens of its label are copied into it.
      coordinates: From `seq_len` to each token's coordinates by name, as whole numbers from 0,
        (seq_len,). A model with the task's `position_tables` learns a table for each.
      auxiliary_loss: From the tokens' probabilities, (batch, seq_len, vocab_size), to a loss for
        each row, which needs no label. It runs under `jit`, in training alone.
      find_flaw: From a puzzle's inputs to why it plainly has no answer, or None.
      is_known: From a question with a `puzzle`, and the inputs and labels that a dataset has under
        that name, (examples, seq_len), to whether both mean the same puzzle.
      is_answer: From a model's tokens to whether they make an answer at all.
      score: From a puzzle's inputs and a model's answer to a verdict, which needs no label.
      vote: From the answers to all of a held-out split's examples, in order, to the task's own
        scores, which `eval` adds to its accuracies.
      show: From an answer to its picture in text. The default lists the tokens.
    """

    read: Callable[[bytes, str], list[Question]] | None = None
    stream: Callable[[BinaryIO, str], Iterable[Question]] | None = None
    label: Callable[[Question], bytes] = _given_answer
    confirms: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None
    unique_label: Callable[[Question], bytes] | None = None
    generators: Mapping[str, Generator] = dataclasses.field(default_factory=dict)
    make: Callable[[BuildOptions], Contents] | None = None
    takes_samples: bool = False
    recognises: Callable[[np.ndarray, np.ndarray, int], bool] | None = None
    augment: Callable[[jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]] | None = None
    why_not_augment: Callable[[np.ndarray, np.ndarray], str | None] | None = None
    copy: (
        Callable[[np.random.Generator, int, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
        | None
    ) = None
    max_copies: int | None = None
    symmetries: Callable[[int, int, int], Symmetries] | None = None
    votes_suit: str | None = None
    symmetry_classes: Mapping[Kind, Callable[[bytes], bytes]] = dataclasses.field(
        default_factory=dict
    )
    takes_extra_clues: bool = False
    coordinates: Callable[[int], dict[str, np.ndarray]] | None = None
    auxiliary_loss: Callable[[jax.Array], jax.Array] | None = None
    find_flaw: Callable[[bytes], str | None] | None = None
    is_known: Callable[[Question, np.ndarray, np.ndarray], bool] | None = None
    is_answer: Callable[[bytes], bool] = bool
    score: Callable[[bytes, bytes], Verdict] | None = None
    vote: Callable[[Iterable[Answer]], Tally] | None = None
    show: Callable[[bytes], str] = _as_numbers
