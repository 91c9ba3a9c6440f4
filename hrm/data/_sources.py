"""Where a dataset's examples come from: users' files, or a generator."""

import dataclasses
import functools
import random
from collections.abc import Callable, Container

from tqdm import tqdm

from hrm.data import _solver
from hrm.data._directory import PathLike
from hrm.data._generate import MAZE_SIDE, random_maze, random_sudoku
from hrm.data._reader import read_sudoku
from hrm.data._sudoku import Grid, Puzzle
from hrm.data._text import MAX_BYTES, printable

Examples = dict[bytes, bytes]  # From an input's tokens to its label's, so none can repeat.

# A bar appears only on a terminal, and only for work that takes a while.
_progress = functools.partial(tqdm, unit=" puzzles", disable=None, delay=1, leave=False)


@dataclasses.dataclass(frozen=True)
class Kind:
    """A kind of puzzle. `draw` returns the tokens of a random one and of its solution."""

    title: str
    task: str
    seq_len: int
    vocab_size: int
    draw: Callable[[random.Random], tuple[bytes, bytes]]


def _tokens(grid: Grid) -> bytes:
    return bytes(digit + 1 for digit in grid)


def _sudoku(side: int) -> Kind:
    def draw(rng: random.Random) -> tuple[bytes, bytes]:
        clues, solution = random_sudoku(side * side, rng)
        return _tokens(clues), _tokens(solution)

    return Kind(f"{side}x{side} Sudoku", "sudoku", side * side, side + 2, draw)


KINDS = {
    "sudoku4": _sudoku(4),
    "sudoku9": _sudoku(9),
    "maze": Kind(f"{MAZE_SIDE}x{MAZE_SIDE} mazes", "maze", MAZE_SIDE**2, 6, random_maze),
}


def generate_examples(kind: Kind, count: int, seed: int, avoid: Container[bytes]) -> Examples:
    rng = random.Random(seed)
    examples: Examples = {}
    for _ in _progress(range(count), desc="Generating"):
        puzzle, solution = kind.draw(rng)
        while puzzle in examples or puzzle in avoid:
            puzzle, solution = kind.draw(rng)
        examples[puzzle] = solution
    return examples


@dataclasses.dataclass(frozen=True)
class SudokuFile:
    name: str
    kind: Kind
    puzzles: list[Puzzle]


def read_file(path: PathLike) -> SudokuFile:
    name = printable(path)
    try:
        with open(path, "rb") as stream:
            puzzles = read_sudoku(stream.read(MAX_BYTES + 1), name)
    except OSError as error:
        raise ValueError(f"Cannot read {name}: {error.strerror}. Name a Sudoku file.") from None
    first = puzzles[0]
    if odd := next((puzzle for puzzle in puzzles if puzzle.side != first.side), None):
        raise ValueError(
            f"{name}, line {odd.line}: this puzzle is {odd.side}x{odd.side}, but that of line "
            f"{first.line} is {first.side}x{first.side}. Give each size a file of its own."
        )
    return SudokuFile(name, KINDS[f"sudoku{first.side}"], puzzles)


@dataclasses.dataclass(frozen=True)
class LeftOut:
    """A puzzle that is not in the dataset. `fault` is one of a few, and `detail` is its own."""

    name: str
    line: int
    fault: str
    detail: str

    def __str__(self) -> str:
        return f"{self.name}, line {self.line}: {self.fault}: {self.detail}"


def solve_file(file: SudokuFile, test: Container[bytes]) -> tuple[Examples, list[LeftOut]]:
    """Keeps the puzzles that have exactly one solution, once each, unless they are in `test`."""
    examples: Examples = {}
    lines: dict[bytes, int] = {}
    left_out = []
    for puzzle in _progress(file.puzzles, desc="Solving"):
        tokens = _tokens(puzzle.clues)
        try:
            if tokens in test:
                raise _UnfitError("in the test set", "it is kept there only")
            if tokens in lines:
                raise _UnfitError("repeated", f"it is the puzzle of line {lines[tokens]}")
            examples[tokens], lines[tokens] = _tokens(_only_solution(puzzle)), puzzle.line
        except _UnfitError as unfit:
            left_out.append(LeftOut(file.name, puzzle.line, *unfit.args))
    return examples, left_out


class _UnfitError(Exception):
    """Its arguments are the fault and the detail of a `LeftOut`."""


def _only_solution(puzzle: Puzzle) -> Grid:
    try:
        found = _solver.solve(puzzle.clues)
    except _solver.TooHardError:
        detail = f"the solver gave up after {_solver.MAX_GUESSES:,} guesses"
        raise _UnfitError("undecided", detail) from None
    if not found:
        raise _UnfitError("unsolvable", "no grid fits its clues")
    if len(found) > 1:
        raise _UnfitError("ambiguous", "it has several solutions")
    if all(puzzle.clues):
        raise _UnfitError("already solved", "it has no blanks")
    if puzzle.solution not in (None, found[0]):
        raise _UnfitError("wrongly solved", f"its solution is {''.join(map(str, found[0]))}")
    return found[0]
