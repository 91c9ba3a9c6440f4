"""Sudoku of 9x9 and 4x4 cells. A blank is the token 1, and the digit k is the token k + 1."""

import functools
import math
import random

import numpy as np

from hrm.tasks._contents import Kind
from hrm.tasks._task import Generator, Question, Task, UnusableError, Verdict
from hrm.tasks.sudoku import grids, solver, symmetries, units
from hrm.tasks.sudoku.generator import random_sudoku
from hrm.tasks.sudoku.reader import each_sudoku, read_sudoku
from hrm.tasks.sudoku.symmetries import augment_sudoku, augment_sudoku_on_host

_KINDS = {side: Kind(f"{side}x{side} Sudoku", side * side, side + 2) for side in (4, 9)}
_TOKENS = bytes.maketrans(bytes(range(10)), bytes(range(1, 11)))


def _tokens(grid: grids.Grid) -> bytes:
    return bytes(grid).translate(_TOKENS)


def _digits(tokens: bytes) -> grids.Grid:
    return tuple(grids.decode_sudoku(list(tokens)).tolist())


def _question(puzzle: grids.Puzzle) -> Question:
    answer = _tokens(puzzle.solution or ()) or None
    return Question(puzzle.line, _KINDS[puzzle.side], _tokens(puzzle.clues), answer)


def _confirms(inputs: np.ndarray, answers: np.ndarray) -> np.ndarray:
    """Returns which answers fit the rules and the clues, of puzzles that could have only one."""
    cells, is_clue = inputs.shape[1], inputs >= grids.FIRST_DIGIT
    clues, marks = is_clue.sum(1), np.uint16(1) << answers.astype(np.uint16)
    every_digit = (2 ** math.isqrt(cells) - 1) << grids.FIRST_DIGIT
    obeys = np.bitwise_or.reduce(marks.T[grids.units(cells)], axis=1) == every_digit
    keeps = (inputs == answers) | ~is_clue
    return obeys.all(0) & keeps.all(1) & (grids.MIN_CLUES[cells] <= clues) & (clues < cells)


def _label(question: Question) -> bytes:
    """Returns the file's solution if that fits the rules and the clues, and else searches."""
    if answer := question.answer:
        pair = np.frombuffer(question.inputs + answer, np.uint8).reshape(2, 1, -1)
        if _confirms(*pair).all():
            return answer
    return _unique_label(question)


def _unique_label(question: Question) -> bytes:
    """Returns the puzzle's only solution, which must be the file's if that gives one."""
    clues = _digits(question.inputs)
    try:
        found = solver.solve(clues)
    except solver.TooHardError:
        detail = f"the solver gave up after {solver.MAX_GUESSES:,} guesses"
        raise UnusableError("undecided", detail) from None
    if not found:
        raise UnusableError("unsolvable", grids.find_clash(clues) or "no grid fits its clues")
    if len(found) > 1:
        raise UnusableError("ambiguous", "it has several solutions")
    if all(clues):
        raise UnusableError("already solved", "it has no blanks")
    if question.answer not in (None, label := _tokens(found[0])):
        raise UnusableError("wrongly solved", f"its solution is {''.join(map(str, found[0]))}")
    return label


def _draw(cells: int, rng: random.Random) -> tuple[bytes, bytes]:
    clues, solution = random_sudoku(cells, rng)
    return _tokens(clues), _tokens(solution)


def _recognises(inputs: np.ndarray, labels: np.ndarray, vocab_size: int) -> bool:
    """Whether each label solves its input, at the size of the datasets of the HRM's authors."""
    if (inputs.shape[1], vocab_size) != (_KINDS[9].seq_len, _KINDS[9].vocab_size):
        return False
    pairs = zip(grids.decode_sudoku(inputs), grids.decode_sudoku(labels), strict=True)
    return all(grids.obeys_rules(grid) and grids.keeps_clues(grid, clues) for clues, grid in pairs)


def _find_flaw(inputs: bytes) -> str | None:
    clash = grids.find_clash(_digits(inputs))
    return clash and f"its clues clash ({clash})"


def _score(inputs: bytes, answer: bytes) -> Verdict:
    grid = _digits(answer)
    obeys, keeps = grids.obeys_rules(grid), grids.keeps_clues(grid, _digits(inputs))
    return Verdict(
        obeys and keeps,
        f"{'obeys' if obeys else 'BREAKS'} the rules, {'keeps' if keeps else 'CHANGES'} the clues",
    )


TASK = Task(
    read=lambda data, name: list(map(_question, read_sudoku(data, name))),
    stream=lambda file, name: map(_question, each_sudoku(file, name)),
    confirms=_confirms,
    label=_label,
    unique_label=_unique_label,
    generators={
        f"sudoku{side}": Generator(kind, functools.partial(_draw, kind.seq_len))
        for side, kind in _KINDS.items()
    },
    recognises=_recognises,
    augment=augment_sudoku,
    copy=lambda rng, _, inputs, labels: augment_sudoku_on_host(rng, inputs, labels),
    symmetries=symmetries.first,
    symmetry_classes={_KINDS[4]: symmetries.class_of_4x4},
    takes_extra_clues=True,
    coordinates=units.coordinates,
    auxiliary_loss=units.cardinality_loss,
    find_flaw=_find_flaw,
    score=_score,
    show=lambda answer: grids.format_grid(_digits(answer)),
)
