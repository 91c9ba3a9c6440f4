"""The `solve` command, around a model whose answer is fixed."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

import hrm
from hrm import data, tasks
from hrm.checkpoints import checkpoint
from hrm.commands import solve
from hrm.model.segments import Prediction
from tests.hrm_tests.models import command, refusal

CHECKPOINT = Path(__file__).parents[1] / "checkpoint_v1"  # Of 4x4 Sudoku.
PUZZLE, SOLUTION = "1.3..4.22.4..3.1", "1234341221434321"


@pytest.fixture(autouse=True)
def asked(tmp_path, monkeypatch):
    """The puzzles that reach the model, which answers SOLUTION to each."""
    puzzles = []

    def predict(params, config, inputs, ids, **_):
        puzzles.extend("".join(map(str, grid)) for grid in data.decode_sudoku(inputs))
        logits = np.eye(6)[data.encode_sudoku([list(map(int, SOLUTION))] * len(inputs))]
        return Prediction(logits, ids, ids + 1)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(solve, "predict", predict)
    return puzzles


def captions(capsys):
    return [line for line in capsys.readouterr().out.splitlines() if line.startswith("#")]


def test_clashing_clues_are_reported_and_the_others_answered(asked, capsys):
    lines = "1..1", "....2.......2...", PUZZLE, "..........3....3", "4"
    Path("p").write_text("\n".join(line.ljust(16, ".") for line in lines))
    command("solve", f"--checkpoint={CHECKPOINT}", "p")
    assert captions(capsys) == [
        "# p, line 1: its clues clash (row 1 has 1 twice), so it has no answer",
        "# p, line 2: its clues clash (column 1 has 2 twice), so it has no answer",
        "# p, line 3: 1 step, obeys the rules, keeps the clues",
        "# p, line 4: its clues clash (box 4 has 3 twice), so it has no answer",
        "# p, line 5: 1 step, obeys the rules, CHANGES the clues",
        "# Solved 1 of 5.",
    ]
    assert asked == [PUZZLE.replace(".", "0"), "4".ljust(16, "0")]


def test_the_output_is_a_sudoku_file_with_escaped_paths(capsys):
    Path(name := "a\x1b[2J\nb").write_text(f"{PUZZLE}\n{'11':.<16}")
    command("solve", f"--checkpoint={CHECKPOINT}", name)
    shown = capsys.readouterr().out
    assert shown.count("# a\\x1b[2J\\nb, line ") == 2
    assert "\x1b" not in shown
    assert [p.clues for p in data.read_sudoku(shown.encode(), "out")] == [tuple(map(int, SOLUTION))]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"{PUZZLE}\n{'1':.<81}", "p, line 2 holds 9x9 Sudoku of 81 cells, but the model reads 16"),
        (PUZZLE[1:], "p, line 1: a grid has 15 cells"),
        (PUZZLE, "damaged"),
    ],
)
def test_puzzles_are_checked_before_the_weights_are_read(content, message):
    shutil.copytree(CHECKPOINT, "run", ignore=shutil.ignore_patterns("params"))
    Path("p").write_text(content)
    assert message in refusal("solve", "--checkpoint=run", "p")


def test_a_model_of_a_task_without_files_is_refused(monkeypatch):
    monkeypatch.setattr("hrm.tasks.maze.TASK", tasks.Task())
    saved = hrm.load_checkpoint(CHECKPOINT)
    description = dataclasses.replace(saved.description, task="maze")
    checkpoint.write(Path("run"), dataclasses.replace(saved, description=description))
    Path("p").write_text(PUZZLE)
    assert "trained on the task maze" in refusal("solve", "--checkpoint=run", "p")
