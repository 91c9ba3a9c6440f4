"""Square mazes, whose label is the same maze with a shortest path drawn."""

import numpy as np

from hrm.tasks._squares import rows_and_columns
from hrm.tasks._task import Generator, Question, Task, UnusableError
from hrm.tasks.maze import grids, symmetries
from hrm.tasks.maze.generator import MAZE_SIDE, random_maze
from hrm.tasks.maze.grids import GOAL, OPEN, PATH, START
from hrm.tasks.maze.reader import read_mazes

_KIND = grids.kind_of(MAZE_SIDE)
_NO_WAY = "no way leads from its start to its goal"


def _label(question: Question) -> bytes:
    """Returns the file's answer, which must be a shortest path, or else draws one."""
    maze = question.inputs
    if (solved := grids.solved(maze)) is None:
        raise UnusableError("unsolvable", _NO_WAY)
    if question.answer is None:
        return solved
    if not (verdict := grids.judge(maze, question.answer)).solved:
        raise UnusableError("wrongly solved", f"its answer {verdict.reason}")
    return question.answer


def _recognises(inputs: np.ndarray, labels: np.ndarray, vocab_size: int) -> bool:
    """Whether each input has one start and one goal, and its label only adds a path."""
    return (
        (inputs.shape[1], vocab_size) == (_KIND.seq_len, _KIND.vocab_size)
        and all(np.all(np.sum(inputs == end, axis=1) == 1) for end in (START, GOAL))
        and np.array_equal(np.where(labels == PATH, OPEN, labels), inputs)
    )


TASK = Task(
    read=read_mazes,
    label=_label,
    generators={"maze": Generator(_KIND, random_maze)},
    recognises=_recognises,
    augment=symmetries.augment,
    why_not_augment=symmetries.why_not_augment,
    copy=symmetries.copy,
    max_copies=symmetries.ORIENTATIONS - 1,
    symmetries=symmetries.first,
    votes_suit=symmetries.VOTES_SUIT,
    coordinates=rows_and_columns,
    find_flaw=lambda maze: _NO_WAY if grids.shortest_path(maze) is None else None,
    score=grids.judge,
    show=grids.draw,
)
