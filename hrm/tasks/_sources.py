"""Where a dataset's examples come from: users' files, or a generator."""

import collections
import dataclasses
import random
from collections.abc import Callable, Container
from typing import NamedTuple

import numpy as np

from hrm.tasks._contents import Kind
from hrm.tasks._files import Place, PuzzleFiles, check_length, progress
from hrm.tasks._task import Generator, Task, UnusableError

Examples = dict[bytes, bytes]  # From an input's tokens to its label's, so none can repeat.

MAX_REDRAWS = 1000
_MAX_LISTED = 30
_REPEATED, _IN_TEST_SET = "repeated", "in the test set"
_CONFIRMED_AT_ONCE = 2**15


def generate(generator: Generator, count: int, seed: int, avoid: Container[bytes]) -> Examples:
    """Returns `count` distinct random examples, none of whose inputs is in `avoid`."""
    rng = random.Random(seed)
    examples: Examples = {}
    for _ in progress(range(count), desc="Generating"):
        for _ in range(MAX_REDRAWS):
            inputs, label = generator.draw(rng)
            if inputs not in examples and inputs not in avoid:
                examples[inputs] = label
                break
        else:
            raise too_few(generator, len(examples), count)
    return examples


def too_few(generator: Generator, found: int, count: int) -> ValueError:
    return ValueError(
        f"The generator of {generator.kind.title} found only {found:,} of {count:,} distinct "
        "puzzles. Lower --count, --valid_count or --test_count."
    )


def as_tokens(kind: Kind, examples: Examples) -> np.ndarray:
    """Returns the inputs and the labels, (2, examples, seq_len)."""
    for tokens in (rows := [*examples, *examples.values()]):
        check_length(kind, tokens)
    return np.frombuffer(b"".join(rows), np.uint8).reshape(2, len(examples), kind.seq_len)


class Pool(NamedTuple):
    """Some `rows` of files. A row's label is its file's answer, unless `labels` has another."""

    files: PuzzleFiles
    rows: np.ndarray
    labels: Examples

    def tokens(self, chosen: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Returns the inputs and the labels of the `chosen` among its rows, as `as_tokens` does."""
        files, rows = self.files, self.rows[chosen]
        tokens = np.empty((2, len(rows), files.kind.seq_len), np.uint8)
        for source, out in zip((files.inputs, files.answers), tokens, strict=True):
            source.take(rows, axis=0, out=out, mode="clip")  # The default mode makes a copy.
        for inputs, out in zip(*tokens, strict=True) if self.labels else ():
            if (label := self.labels.get(inputs.tobytes())) is not None:
                check_length(files.kind, label)
                out[:] = np.frombuffer(label, np.uint8)
        return tokens

    def examples(self) -> Examples:
        return {
            inputs.tobytes(): label.tobytes() for inputs, label in zip(*self.tokens(), strict=True)
        }


@dataclasses.dataclass(frozen=True, order=True)
class LeftOut:
    """A puzzle that is not in the dataset, with the fault and the detail of an `UnusableError`."""

    name: str
    line: int
    fault: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name}, line {self.line}: {self.fault}: {self.detail}"


def usable(
    files: PuzzleFiles, task: Task | None, is_tested: Callable[[bytes], bool]
) -> tuple[Pool, list[LeftOut]]:
    """Returns each distinct, usable puzzle, and those left out. With no task, none is labelled."""
    is_kept = _are_plainly_usable(files, task, is_tested)
    labels: Examples = {}
    places: dict[bytes, Place] = {}
    left_out = []
    for row in progress(np.flatnonzero(~is_kept).tolist(), desc="Checking"):
        question, place = files.question(row), files.place(row)
        try:
            if is_tested(question.inputs):
                raise UnusableError(_IN_TEST_SET, "it is kept there only")
            if first := places.get(question.inputs):
                raise UnusableError(_REPEATED, f"it is the puzzle of {first.seen_from(place.name)}")
            if task:
                labels[question.inputs] = task.label(question)
            is_kept[row], places[question.inputs] = True, place
        except UnusableError as error:
            left_out.append(LeftOut(*place, error.fault, error.detail))
    if not is_kept.any():
        head = f"{files.name} has no puzzle to use: {tally(left_out)}. Correct it, or name another."
        raise ValueError("\n".join([head, *listing(left_out)]))
    return Pool(files, np.flatnonzero(is_kept), labels), left_out


def _are_plainly_usable(
    files: PuzzleFiles, task: Task | None, is_tested: Callable[[bytes], bool]
) -> np.ndarray:
    """Finds, in bulk, the puzzles that stand once, are not tested, and come with their label."""
    if task and not task.confirms:
        return np.zeros(len(files), bool)
    hashes = np.fromiter((hash(row.tobytes()) for row in files.inputs), np.int64, len(files))
    ordered = np.sort(hashes)
    are_plain = ~np.isin(hashes, ordered[1:][ordered[1:] == ordered[:-1]])
    are_plain &= np.fromiter((not is_tested(row.tobytes()) for row in files.inputs), bool)
    if task and task.confirms:
        for start in range(0, len(files), _CONFIRMED_AT_ONCE):
            rows = slice(start, start + _CONFIRMED_AT_ONCE)
            are_plain[rows] &= files.is_answered[rows]
            are_plain[rows] &= task.confirms(files.inputs[rows], files.answers[rows])
    return are_plain


def tally(left_out: list[LeftOut]) -> str:
    """Counts the puzzles by fault, as in "2 ambiguous, 1 repeated"."""
    faults = collections.Counter(item.fault for item in left_out)
    return ", ".join(f"{count:,} {fault}" for fault, count in faults.items())


def listing(left_out: list[LeftOut]) -> list[str]:
    """Returns a line for each of the first few puzzles that someone may want to correct."""
    lines = [f"  {item}" for item in left_out if item.fault not in (_REPEATED, _IN_TEST_SET)]
    hidden = len(lines) - _MAX_LISTED
    return lines if hidden <= 0 else [*lines[:_MAX_LISTED], f"  and {hidden:,} more"]
