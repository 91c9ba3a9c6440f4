"""Random Sudoku and mazes, each with exactly one solution."""

import random

from hrm.data._solver import solutions, solve
from hrm.data._sudoku import Grid

MAZE_SIDE = 30
WALL, OPEN, START, GOAL, PATH = range(1, 6)

_CLUE_COUNTS = {16: (5, 10), 81: (24, 40)}
_MIN_PATH_CELLS = 110  # As in the authors' Maze-Hard.


def random_sudoku(cells: int, rng: random.Random) -> tuple[Grid, Grid]:
    """Returns clues and their solution. It stops short of its drawn clue count if none can go."""
    solution = next(solutions((0,) * cells, rng))
    clues, blanks = solution, cells - rng.randint(*_CLUE_COUNTS[cells])
    for cell in rng.sample(range(cells), cells):
        fewer = (*clues[:cell], 0, *clues[cell + 1 :])
        if len(solve(fewer)) == 1:
            clues = fewer
        if clues.count(0) == blanks:
            break
    return clues, solution


def random_maze(rng: random.Random) -> tuple[bytes, bytes]:
    """Returns the tokens of a maze without loops, and the same with its path drawn."""
    path: list[int] = []
    while len(path) < _MIN_PATH_CELLS:
        parents = _carve(rng)
        path = [rng.choice(list(parents))]
        while (parent := parents[path[-1]]) is not None:
            path.append(parent)
    maze = [OPEN if cell in parents else WALL for cell in range(MAZE_SIDE**2)]
    maze[path[-1]], maze[path[0]] = START, GOAL
    between = set(path[1:-1])
    return bytes(maze), bytes(PATH if cell in between else kind for cell, kind in enumerate(maze))


def _carve(rng: random.Random) -> dict[int, int | None]:
    """Joins the rooms, on even rows and columns, depth first. Returns each open cell's parent."""
    root = rng.randrange(0, MAZE_SIDE, 2) * MAZE_SIDE + rng.randrange(0, MAZE_SIDE, 2)
    parents: dict[int, int | None] = {root: None}
    trail = [root]
    while trail:
        if fresh := [room for room in _rooms_beside(trail[-1]) if room not in parents]:
            room = rng.choice(fresh)
            door = (trail[-1] + room) // 2
            parents[door], parents[room] = trail[-1], door
            trail.append(room)
        else:
            trail.pop()
    return parents


def _rooms_beside(room: int) -> list[int]:
    row, column = divmod(room, MAZE_SIDE)
    places = (row - 2, column), (row + 2, column), (row, column - 2), (row, column + 2)
    return [y * MAZE_SIDE + x for y, x in places if 0 <= y < MAZE_SIDE and 0 <= x < MAZE_SIDE]
