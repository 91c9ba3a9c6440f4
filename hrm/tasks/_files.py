"""The puzzles of users' files. They are held in arrays, because there may be millions."""

import array
import bisect
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from flyte_jax.internal import printable
from hrm.tasks._contents import Kind, PathLike
from hrm.tasks._task import Question, Task
from hrm.tasks._text import MAX_BYTES

# A bar appears only on a terminal, and only for work that takes a while.
progress = functools.partial(tqdm, unit=" puzzles", disable=None, delay=1, leave=False)


class Place(NamedTuple):
    """A file's printable name, and a line of it."""

    name: str
    line: int

    def seen_from(self, name: str) -> str:
        return f"line {self.line}" if self.name == name else f"line {self.line} of {self.name}"


@dataclasses.dataclass(frozen=True)
class PuzzleFiles:
    """The puzzles of some files, which are all of one kind. Each has a row in every array.

    Attributes:
      kind: Their kind.
      names: The files' printable names.
      ends: For each file, the row that follows its last puzzle.
      lines: Each puzzle's line.
      inputs: Its tokens, (puzzles, seq_len).
      answers: The file's unchecked answer, or zeros.
      is_answered: Whether that is an answer.
      irregular: The puzzles that the arrays do not hold in full, by row.
    """

    kind: Kind
    names: list[str]
    ends: list[int]
    lines: Sequence[int]
    inputs: np.ndarray
    answers: np.ndarray
    is_answered: np.ndarray
    irregular: dict[int, Question]

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def name(self) -> str:
        return " with ".join(dict.fromkeys(self.names))

    def place(self, row: int) -> Place:
        return Place(self.names[bisect.bisect(self.ends, row)], self.lines[row])

    def question(self, row: int) -> Question:
        answer = self.answers[row].tobytes() if self.is_answered[row] else None
        regular = Question(self.lines[row], self.kind, self.inputs[row].tobytes(), answer)
        return self.irregular.get(row, regular)


def each_question(task: Task, path: PathLike) -> Iterator[Question]:
    """Yields the puzzles of a file, at least one."""
    name = printable(path)
    if not task.read:
        raise ValueError(f"Cannot read {name}: this task has no file format. Use another --task.")
    try:
        with open(path, "rb") as file:
            if task.stream and file.seekable():
                yield from task.stream(file, name)
            else:
                yield from task.read(file.read(MAX_BYTES + 1), name)
    except OSError as error:
        raise ValueError(f"Cannot read {name}: {error.strerror}. Name a file of puzzles.") from None


def read_files(task: Task, paths: Sequence[PathLike]) -> PuzzleFiles:
    names, ends, irregular, kind = list(map(printable, paths)), [], {}, None
    lines, inputs, answers, is_answered = array.array("i"), bytearray(), bytearray(), bytearray()
    for path, name in zip(paths, names, strict=True):
        for question in progress(each_question(task, path), desc="Reading"):
            if question.kind != (kind := kind or question.kind):
                raise ValueError(
                    f"{name}, line {question.line}: this puzzle is {question.kind.title}, but that "
                    f"of {Place(names[0], lines[0]).seen_from(name)} is {kind.title}. Give each "
                    "size a dataset of its own."
                )
            check_length(kind, question.inputs)
            answer = question.answer or b""
            fits = len(answer) == kind.seq_len
            if question.puzzle or question.demonstrations or (question.answer is not None) != fits:
                irregular[len(lines)] = question
            lines.append(question.line)
            inputs += question.inputs
            answers += answer if fits else bytes(kind.seq_len)
            is_answered.append(fits)
        ends.append(len(lines))
    assert kind
    tokens = (np.frombuffer(x, np.uint8).reshape(len(lines), -1) for x in (inputs, answers))
    flags = np.frombuffer(is_answered, bool)
    return PuzzleFiles(kind, names, ends, lines, next(tokens), next(tokens), flags, irregular)


def check_length(kind: Kind, tokens: bytes) -> None:
    if len(tokens) != kind.seq_len:
        raise ValueError(
            f"{kind.title} have {kind.seq_len} tokens, but the task made some of {len(tokens)}. "
            "Correct the task."
        )
