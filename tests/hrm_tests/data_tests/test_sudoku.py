"""The rules, the solver, the generators and the symmetries."""

import random

import jax
import numpy as np
import pytest

from hrm import data
from hrm.tasks.maze import random_maze
from hrm.tasks.sudoku import solver
from hrm.tasks.sudoku.symmetries import augment_sudoku_on_host
from tests.hrm_tests.data_tests.samples import sudokus

pytestmark = pytest.mark.unoptimised

ALL_4X4 = np.array(list(solver.solutions((0,) * 16)))


def test_rules_and_clues():
    grid = [1, 2, 3, 4, 3, 4, 1, 2, 2, 1, 4, 3, 4, 3, 2, 1]
    latin_square = [1, 2, 3, 4, 2, 3, 4, 1, 3, 4, 1, 2, 4, 1, 2, 3]
    assert data.obeys_rules(grid)
    assert not any(map(data.obeys_rules, [latin_square, [0, *grid[1:]], np.add(grid, 1)]))
    assert data.keeps_clues(grid, [1] + [0] * 15)
    assert not data.keeps_clues(grid, [2] + [0] * 15)
    with pytest.raises(ValueError, match="16 or 81 cells, but got 15"):
        data.obeys_rules(grid[1:])


def test_tokens_and_picture():
    assert data.encode_sudoku([0, 1, 9]).tolist() == [1, 2, 10]
    assert data.decode_sudoku([0, 1, 2, 10]).tolist() == [0, 0, 1, 9]
    picture = "1 . | . .\n. . | . .\n----+----\n. . | . .\n. . | . 4"
    assert data.format_grid([1, *[0] * 14, 4]) == picture


def test_the_solver_finds_the_288_small_grids():
    assert len(np.unique(ALL_4X4, axis=0)) == len(ALL_4X4) == 288
    assert all(map(data.obeys_rules, ALL_4X4))


def test_the_solver_agrees_with_a_search_of_all_small_grids():
    rng = np.random.default_rng(0)
    counts = set()
    for clues in rng.integers(1, 5, (500, 16)) * (rng.random((500, 16)) < 0.3):
        fitting = ALL_4X4[np.all((clues == 0) | (clues == ALL_4X4), axis=1)]
        found = list(solver.solutions(tuple(clues.tolist())))
        assert sorted(found) == sorted(map(tuple, fitting.tolist()))
        counts.add(min(len(found), 2))
    assert counts == {0, 1, 2}


def test_the_solver_stops_early(monkeypatch):
    assert len(solver.solve((0,) * 81)) == 2
    monkeypatch.setattr(solver, "MAX_GUESSES", 10)
    with pytest.raises(solver.TooHardError):
        solver.solve((0,) * 81)


@pytest.mark.parametrize("cells", [16, 81])
def test_generated_sudoku_have_one_solution(cells):
    for clues, solution in sudokus(20, cells):
        assert solver.solve(clues) == [solution]
        assert data.obeys_rules(solution)
        assert clues.count(0) > cells / 3


@pytest.mark.parametrize("seed", range(5))
def test_a_maze_has_one_long_path(seed):
    maze, label = (np.reshape(list(x), (30, 30)) for x in random_maze(random.Random(seed)))

    def neighbours(mask):
        wide = np.pad(mask, 1).astype(int)
        return wide[:-2, 1:-1] + wide[2:, 1:-1] + wide[1:-1, :-2] + wide[1:-1, 2:]

    np.testing.assert_array_equal(maze, np.where(label == 5, 2, label))
    assert neighbours(maze > 1)[maze > 1].sum() == 2 * ((maze > 1).sum() - 1)  # It is a tree.
    on_path = neighbours(label > 2)
    assert on_path[label == 3].tolist() == on_path[label == 4].tolist() == [1]
    assert set(on_path[label == 5]) == {2}
    assert (label > 2).sum() >= 110


def on_device(inputs, labels):
    return map(np.asarray, jax.jit(data.augment_sudoku)(jax.random.key(0), inputs, labels))


def on_host(inputs, labels):
    return augment_sudoku_on_host(np.random.default_rng(0), inputs, labels)


@pytest.mark.parametrize("augment", [on_device, on_host])
@pytest.mark.parametrize("cells", [16, 81])
def test_a_symmetry_keeps_puzzle_and_solution_together(augment, cells):
    [(clues, solution)] = sudokus(1, cells)
    inputs, labels = (np.tile(data.encode_sudoku(grid), (32, 1)) for grid in (clues, solution))
    inputs[-1], labels[-1] = 0, -100
    inputs, labels = augment(inputs, labels)
    assert inputs.dtype == labels.dtype == np.int32
    assert (set(inputs[-1]), set(labels[-1])) == ({0}, {-100})
    assert len(np.unique(inputs, axis=0)) > 28
    for puzzle, answer in data.decode_sudoku([inputs[:-1], labels[:-1]]).swapaxes(0, 1).tolist():
        assert solver.solve(tuple(puzzle)) == [tuple(answer)]
        assert puzzle.count(0) == clues.count(0)


def test_symmetries_reach_every_cell_digit_and_orientation():
    tokens = np.ones((4000, 81), np.int32)
    tokens[:, :2] = 2, 3
    moved, _ = on_device(tokens, tokens)
    first, second = np.nonzero(moved > 1)[1].reshape(-1, 2).T
    assert np.all((moved > 1).mean(axis=0) > 1 / 81)
    assert set(moved.ravel()) == set(range(1, 11))
    assert np.mean(first // 9 == second // 9) == pytest.approx(0.5, abs=0.03)


def test_augmenting_other_shapes_is_refused():
    with pytest.raises(ValueError, match="16 or 81 cells, but got 900"):
        on_host(*np.ones((2, 3, 900), np.int32))
    with pytest.raises(ValueError, match=r"got \(81,\) and \(81,\)"):
        on_host(*np.ones((2, 81), np.int32))
