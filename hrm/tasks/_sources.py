"""Where a dataset's examples come from: users' files, or a generator."""

import collections
import dataclasses
import functools
import itertools
import random
from collections.abc import Callable, Container, Sequence
from typing import TypeVar

from tqdm import tqdm

from flyte_jax.internal import printable
from hrm.tasks._contents import Kind, PathLike
from hrm.tasks._task import Generator, Question, Task, UnusableError
from hrm.tasks._text import MAX_BYTES

T = TypeVar("T")
Examples = dict[bytes, bytes]  # From an input's tokens to its label's, so none can repeat.

MAX_REDRAWS = 1000
_MAX_LISTED = 30
_REPEATED, _IN_TEST_SET = "repeated", "in the test set"

# A bar appears only on a terminal, and only for work that takes a while.
progress = functools.partial(tqdm, unit=" puzzles", disable=None, delay=1, leave=False)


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


@dataclasses.dataclass(frozen=True)
class PuzzleFiles:
    """The puzzles of some files, which are all of one kind, each with its file's printable name."""

    kind: Kind
    questions: list[tuple[str, Question]]

    @property
    def name(self) -> str:
        return " with ".join(dict.fromkeys(name for name, _ in self.questions))


def read_questions(task: Task, path: PathLike) -> list[Question]:
    """Returns the puzzles of a file, at least one."""
    name = printable(path)
    if not task.read:
        raise ValueError(f"Cannot read {name}: this task has no file format. Use another --task.")
    try:
        with open(path, "rb") as stream:
            return task.read(stream.read(MAX_BYTES + 1), name)
    except OSError as error:
        raise ValueError(f"Cannot read {name}: {error.strerror}. Name a file of puzzles.") from None


def read_files(task: Task, paths: Sequence[PathLike]) -> PuzzleFiles:
    questions: list[tuple[str, Question]] = []
    for path in paths:
        questions += zip(itertools.repeat(printable(path)), read_questions(task, path))
    first_name, first = questions[0]
    for name, question in questions:
        if question.kind != first.kind:
            raise ValueError(
                f"{name}, line {question.line}: this puzzle is {question.kind.title}, but that of "
                f"{_line(first_name, first.line, name)} is {first.kind.title}. Give each size a "
                "dataset of its own."
            )
    return PuzzleFiles(first.kind, questions)


def _line(name: str, line: int, current_name: str) -> str:
    return f"line {line}" if name == current_name else f"line {line} of {name}"


@dataclasses.dataclass(frozen=True, order=True)
class LeftOut:
    """A puzzle that is not in the dataset, with the fault and the detail of an `UnusableError`."""

    name: str
    line: int
    fault: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name}, line {self.line}: {self.fault}: {self.detail}"


def examples_of(
    files: PuzzleFiles, label: Callable[[str, Question], T], is_tested: Callable[[bytes], bool]
) -> tuple[dict[bytes, T], list[LeftOut]]:
    """Returns `label(file name, puzzle)` of each distinct, usable puzzle, and those left out."""
    examples: dict[bytes, T] = {}
    places: dict[bytes, tuple[str, int]] = {}
    left_out = []
    for name, question in progress(files.questions, desc="Checking"):
        inputs = question.inputs
        try:
            if is_tested(inputs):
                raise UnusableError(_IN_TEST_SET, "it is kept there only")
            if inputs in places:
                raise UnusableError(
                    _REPEATED, f"it is the puzzle of {_line(*places[inputs], name)}"
                )
            examples[inputs], places[inputs] = label(name, question), (name, question.line)
        except UnusableError as error:
            left_out.append(LeftOut(name, question.line, error.fault, error.detail))
    if not examples:
        head = f"{files.name} has no puzzle to use: {tally(left_out)}. Correct it, or name another."
        raise ValueError("\n".join([head, *listing(left_out)]))
    return examples, left_out


def tally(left_out: list[LeftOut]) -> str:
    """Counts the puzzles by fault, as in "2 ambiguous, 1 repeated"."""
    faults = collections.Counter(item.fault for item in left_out)
    return ", ".join(f"{count:,} {fault}" for fault, count in faults.items())


def listing(left_out: list[LeftOut]) -> list[str]:
    """Returns a line for each of the first few puzzles that someone may want to correct."""
    lines = [f"  {item}" for item in left_out if item.fault not in (_REPEATED, _IN_TEST_SET)]
    hidden = len(lines) - _MAX_LISTED
    return lines if hidden <= 0 else [*lines[:_MAX_LISTED], f"  and {hidden:,} more"]
