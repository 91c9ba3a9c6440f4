"""The model that comes with the package, and the command that makes it."""

from pathlib import Path

import jax
import numpy as np
import pytest

import flyte_jax as fj
import hrm
from hrm import data, pretrained
from hrm.pretrained.__main__ import main
from tests.hrm_tests.models import command

PUZZLE = ".3....8.5...82...1.6...53.42...314..1...96.....42..........96....8.........7...58"


def test_it_is_under_four_megabytes():
    assert 0 < sum(f.stat().st_size for f in pretrained.SUDOKU.rglob("*") if f.is_file()) < 4e6


@pytest.mark.slow
def test_solve_needs_no_checkpoint_for_a_sudoku(tmp_path, capsys):
    (path := tmp_path / "puzzle.txt").write_text(PUZZLE)
    command("solve", str(path))
    (answer,) = data.read_sudoku(capsys.readouterr().out.encode(), "output")
    grid = np.reshape(answer.clues, (9, 9))
    boxes = grid.reshape(3, 3, 3, 3).swapaxes(1, 2).reshape(9, 9)
    assert (np.sort([grid, grid.T, boxes]) == np.arange(1, 10)).all()
    assert all(clue in (".", str(digit)) for clue, digit in zip(PUZZLE, grid.flat, strict=True))


def test_a_run_is_shipped_as_flyte16_and_halts_later(tmp_path):
    run = Path(__file__).parent / "checkpoint_v2_quick"
    main([str(run), str(tmp_path / "out")])
    before, after = (hrm.load_checkpoint(path).params for path in (run, tmp_path / "out"))
    assert after["lm_head"]["weight"].format == fj.flyte16
    shift = after["q_head"].pop("bias") - before["q_head"].pop("bias")
    np.testing.assert_allclose(shift, [-4, 0], atol=1e-6)
    for old, new in zip(
        *(jax.tree.leaves(fj.decode_tree(p)) for p in (before, after)), strict=True
    ):
        np.testing.assert_allclose(new, old, rtol=2**-8)
