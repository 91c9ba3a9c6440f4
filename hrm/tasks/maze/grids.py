"""A square maze as tokens, row by row: its picture, its shortest path, and whether a path holds."""

import collections
import math
from collections.abc import Container

from hrm.tasks._contents import Kind
from hrm.tasks._task import Verdict

WALL, OPEN, START, GOAL, PATH = range(1, 6)

_PICTURE = "?# SGo"  # By token. Only a model's answer can hold token 0.


def kind_of(side: int) -> Kind:
    return Kind(f"{side}x{side} mazes", side * side, PATH + 1)


def draw(maze: bytes) -> str:
    """Returns a line for each row, in the characters of the authors' files."""
    side, cells = math.isqrt(len(maze)), "".join(_PICTURE[token] for token in maze)
    return "\n".join(cells[start : start + side] for start in range(0, len(cells), side))


def without_path(maze: bytes) -> bytes:
    return maze.replace(bytes([PATH]), bytes([OPEN]))


def shortest_path(maze: bytes, through: Container[int] = (OPEN,)) -> list[int] | None:
    """Returns the cells between the start and the goal, or None if no way joins them.

    A way steps over the cells whose token is in `through`. The search is breadth-first, and tries
    down, left, right and up in that order. Of several shortest paths, that is the rule by which
    the labels of Maze-Hard choose one.
    """
    side, start, goal = math.isqrt(len(maze)), maze.index(START), maze.index(GOAL)
    parents, frontier = {start: start}, collections.deque([start])
    while frontier and goal not in parents:
        row, column = divmod(cell := frontier.popleft(), side)
        steps = (side, row < side - 1), (-1, column > 0), (1, column < side - 1), (-side, row > 0)
        for beside in (cell + step for step, is_inside in steps if is_inside):
            if beside not in parents and (beside == goal or maze[beside] in through):
                parents[beside] = cell
                frontier.append(beside)
    if goal not in parents:
        return None
    path, cell = [], goal
    while (cell := parents[cell]) != start:
        path.append(cell)
    return path[::-1]


def solved(maze: bytes) -> bytes | None:
    """Returns `maze` with its `shortest_path` drawn, or None if it has none."""
    if (path := shortest_path(maze)) is None:
        return None
    between = set(path)
    return bytes(PATH if cell in between else token for cell, token in enumerate(maze))


def judge(maze: bytes, answer: bytes) -> Verdict:
    """Returns whether `answer` is `maze` with one of its shortest paths drawn, and nothing else."""
    if without_path(answer) != maze:
        return Verdict(False, "CHANGES the maze")
    if shortest_path(answer, through=(PATH,)) is None:
        return Verdict(False, "does NOT join the start and the goal")
    drawn, needed = answer.count(PATH), len(shortest_path(maze) or ())
    if drawn > needed:
        return Verdict(False, f"is NOT a shortest path: {drawn} cells, where {needed} would do")
    return Verdict(True, f"is a shortest path, of {drawn} cell{'s' * (drawn != 1)}")
