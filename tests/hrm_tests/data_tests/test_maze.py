"""Mazes from file to picture: reading, labelling, judging and turning them."""

import argparse
import dataclasses
import random
from pathlib import Path

import jax
import numpy as np
import pytest

from hrm import data, tasks
from hrm.checkpoints import checkpoint
from hrm.commands import solve, thinking
from hrm.model.segments import Prediction
from hrm.tasks.maze import grids, random_maze
from tests.hrm_tests.models import command, config, refusal

MAZE = tasks.find("maze")
ROWS = ["S #  ", "  # #", "#   #", "# #  ", "  ##G"]
SOLVED = ["So#  ", " o# #", "#ooo#", "# #oo", "  ##G"]
FRAMED = ["#######", "#S#  G#", "#   # #", "#######"]
HEADER = "source,question,answer,rating"


def tokens(rows):
    return bytes(" # SGo".index(cell, 1) for cell in "".join(rows))


def read(text):
    return MAZE.read(text.encode(), "m")


def text(rows, end="\n"):
    return "".join(row + end for row in rows)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "content",
    [
        text(ROWS),
        text(ROWS, "\r\n"),
        text(row.rstrip() for row in ROWS),
        text(ROWS, "   \n"),
        text("    " + row for row in ROWS),
        text(ROWS).replace(" ", ".").replace("#", "█").replace("G", "E"),
        f"\ufeff# Maze 1, an easy one\n{text(ROWS)}\nThe end\n",
        f"source, question, rating\nx, {''.join(ROWS)}, 1\n",
        f"question\n{''.join(ROWS)}\n",
        f"{HEADER}\nx,{''.join(ROWS)},,1\n,,,\n",
        f'My mazes\n"Rating";"Question"\r\n1;"{"".join(ROWS)}"\r\n',
    ],
)
def test_a_maze_as_people_save_it(content):
    [question] = read(content)
    assert (question.inputs, question.answer) == (tokens(ROWS), None)
    assert question.kind == ("5x5 mazes", 25, 6)


def test_pictures_have_their_lines_and_a_drawn_path_is_the_answer():
    first, second = read(f"{text(ROWS)}\nMaze 2\n{text(SOLVED)}")
    assert (first.line, second.line) == (1, 8)
    assert (second.inputs, second.answer) == (tokens(ROWS), tokens(SOLVED))


@pytest.mark.parametrize(
    ("rows", "square"),
    [
        (FRAMED, FRAMED + ["#######"] * 3),
        (["S.", "#.", "G."], ["S #", "# #", "G #"]),
        ([" S ", "   ", " G "], [" S ", "   ", " G "]),
    ],
)
def test_walls_make_a_rectangle_square(rows, square):
    assert read(text(rows))[0].inputs == tokens(square)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "m holds no maze"),
        (HEADER, "m holds no maze"),
        (text([*ROWS, "#x###"]), "line 6: 'x' is no cell"),
        (text([*ROWS[:2], "#xxx ", *ROWS[3:]]), "line 3: 'x' is no cell"),
        ("S \n# \nG ", "line 1: each row of this maze has spaces at one end"),
        (text(ROWS[:4]), "line 1: this maze has 1 S and 0 G"),
        (text(ROWS * 2), "line 1: this maze has 2 S and 2 G"),
        (text([*FRAMED[:2], "#  # #", FRAMED[3]]), "line 3: this row has 6 cells, .* 7 wide"),
        (text([*FRAMED[:2], "#    # #", FRAMED[3]]), "line 3: this row has 8 cells"),
        (f"x,{''.join(ROWS)},,1", "line 1: .* needs the header"),
        (f"{HEADER}\nx,{''.join(ROWS)[1:]},,1", "line 2: the question has 24 cells"),
        (f"{HEADER}\nx,{''.join(ROWS)},SG##,1", "line 2: the question has 25 cells, and .* 4"),
        (f"x,{''.join(ROWS)},,1\n{HEADER}", "line 1: it stands above the header"),
        ("SG" + "#" * 63, "1 by 65, and the limit is 64"),
        ("question\n" + "SG".ljust(65**2), "65 cells a side"),
        ("\n" * 5_000_001, "over the limit"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_mistake_is_named_with_its_line(content, message):
    with pytest.raises(ValueError, match=message):
        read(content)


def test_the_authors_csv_and_bare_pictures_give_the_generators_examples():
    pairs = [random_maze(random.Random(seed)) for seed in range(4)]
    drawn = [[MAZE.show(maze) for maze in pair] for pair in pairs]
    lines = [f"x,{question},{answer},1".replace("\n", "") for question, answer in drawn]
    Path("m.csv").write_text(text([HEADER, *lines]))
    Path("m.txt").write_text(text([question for question, _ in drawn], "\n\n"))
    for name in "m.csv", "m.txt":
        command("data", "--task=maze", f"--input={name}", f"--out={name}.out")
        [batch] = (dataset := data.load(f"{name}.out", "train")).test_batches(4)
        assert dataset.description.task == "maze"
        found = np.stack([batch["inputs"], batch["labels"]], 1)
        np.testing.assert_array_equal(found, [list(map(list, pair)) for pair in pairs])


def test_unusable_mazes_are_left_out():
    blocked, wrong = [*ROWS[:3], "# # #", ROWS[4]], ["Soo##", *ROWS[1:]]
    Path("m").write_text("\n".join(map(text, [ROWS, blocked, wrong, SOLVED])))
    assert "1 unsolvable, 1 wrongly solved, 1 repeated" in data.build("o", task="maze", input="m")


def test_a_label_is_as_short_as_a_flood_finds():
    rng, solvable = np.random.default_rng(0), 0
    for _ in range(40):
        maze = rng.choice(np.uint8([1, 2]), 49, p=[0.3, 0.7])
        maze[rng.choice(49, 2, replace=False)] = 3, 4
        grid, distance = maze.reshape(7, 7), None
        wet = grid == 3
        for steps in range(49):
            p = np.pad(wet, 1)
            wet = (p[:-2, 1:-1] | p[2:, 1:-1] | p[1:-1, :-2] | p[1:-1, 2:] | wet) & (grid != 1)
            if wet[grid == 4].all():
                distance = steps
                break
        assert (MAZE.find_flaw(bytes(maze)) is None) == (distance is not None)
        if distance is not None:
            label = MAZE.label(tasks.Question(1, None, bytes(maze)))
            assert label.count(5) == distance
            solvable += MAZE.score(bytes(maze), label).solved
    assert 20 < solvable < 40


@pytest.mark.parametrize(
    ("row", "cells", "reason"),
    [
        (0, "So#  ", "is a shortest path, of 7 cells"),
        (0, "So   ", "CHANGES the maze"),
        (2, "#o o#", "does NOT join the start and the goal"),
        (3, "#o#oo", "is NOT a shortest path: 8 cells, where 7 would do"),
    ],
)
def test_an_answer_is_judged_without_a_label(row, cells, reason):
    answer = tokens([*SOLVED[:row], cells, *SOLVED[row + 1 :]])
    assert MAZE.score(tokens(ROWS), answer) == (reason.startswith("is a"), reason)


TIED = ["S    ", " # # ", "     ", " #  #", "    G"]


def by_the_rule(maze):
    """Returns the maze with the first of its shortest paths, in the order down, left, right, up."""
    side, paths = round(len(maze) ** 0.5), [[maze.index(3)]]
    while not (done := [path for path in paths if maze[path[-1]] == 4]):
        paths = [
            [*path, side * (row + down) + column + right]
            for path in paths
            for row, column in [divmod(path[-1], side)]
            for down, right in [(1, 0), (0, -1), (0, 1), (-1, 0)]
            if 0 <= row + down < side and 0 <= column + right < side
        ]
        paths = [path for path in paths if maze[path[-1]] != 1 and path[-1] not in path[:-1]]
    return [5 if cell in done[0][1:-1] else token for cell, token in enumerate(maze)]


def orientations(maze):
    rotations = [np.rot90(np.reshape(maze, (5, 5)), k) for k in range(4)]
    return [x.ravel().tolist() for grid in rotations for x in (grid, grid[:, ::-1])]


@pytest.mark.parametrize("rows", [ROWS, TIED])
def test_each_orientation_is_labelled_afresh(rows):
    maze = list(tokens(rows))
    expected = {(*turned, *by_the_rule(turned)) for turned in orientations(maze)}
    inputs, labels = np.repeat(np.int32([[maze], [by_the_rule(maze)]]), 128, axis=1)
    turned = np.hstack(jax.jit(MAZE.augment)(jax.random.key(0), inputs, labels))
    assert set(map(tuple, turned.tolist())) == expected
    Path("m").write_text(text(rows))
    data.build("out", task="maze", input="m", augment=7)
    [batch] = data.load("out", "train").test_batches(8)
    assert set(map(tuple, np.hstack([batch["inputs"], batch["labels"]]).tolist())) == expected


def test_labels_that_break_ties_by_another_rule_are_never_turned(monkeypatch, capsys):
    other = ["Soo  ", " #o# ", "  oo ", " # o#", "   oG"]
    pair = np.repeat(np.int32([[list(tokens(TIED))], [list(tokens(other))]]), 16, axis=1)
    np.testing.assert_array_equal(jax.jit(MAZE.augment)(jax.random.key(0), *pair), pair)
    Path("m").write_text(text(other))
    assert "Leave out --augment" in refusal(
        "data", "--task=maze", "--input=m", "--out=o", "--augment=1"
    )
    data.build("out", task="maze", input="m")
    jobs, argv = [], ("train", "--data=out", "--out=run")
    monkeypatch.setattr("hrm.commands.train.train", lambda job, _: jobs.append(job) or 0)
    command(*argv)
    assert not jobs[0].recipe.augment
    assert "Training without symmetries" in capsys.readouterr().out
    assert "several shortest paths" in refusal(*argv, "--augment")


def test_the_labels_of_maze_hard_follow_our_search(shared):
    [batch] = data.load(shared / "hrm/maze-hard", "train").test_batches(1000)
    assert MAZE.why_not_augment(batch["inputs"], batch["labels"]) is None
    inputs, labels = jax.jit(MAZE.augment)(
        jax.random.key(0), batch["inputs"][:64], batch["labels"][:64]
    )
    assert (inputs != batch["inputs"][:64]).any(1).sum() > 48
    for maze, label in zip(np.uint8(inputs), np.uint8(labels), strict=True):
        assert grids.solved(maze.tobytes()) == label.tobytes()


def test_votes_say_which_mazes_they_suit():
    with pytest.warns(UserWarning, match="only mazes with one shortest path"):
        thinking.symmetries(argparse.Namespace(votes=2), MAZE, config(seq_len=25))


@pytest.mark.parametrize(
    "rows", [["S#G", " # ", "   "], ["   ", " # ", "S#G"], ["S# G", "    ", "    ", "    "]]
)
def test_an_open_row_at_the_edge_is_kept(rows):
    assert [question.inputs for question in read(text(rows))] == [tokens(rows)]


def test_solve_draws_the_path(monkeypatch, capsys):
    Path("m").write_text(f"{text(ROWS)}\n{text([*ROWS[:3], '# # #', ROWS[4]])}")
    data.build("out", task="maze", input="m")
    model = checkpoint.Checkpoint({}, config(seq_len=25), data.load("out", "train").description)
    logits = np.eye(6)[None, list(tokens(SOLVED))]
    monkeypatch.setattr(solve, "locate", lambda _: (None, None))
    monkeypatch.setattr(solve, "read_header", lambda _: model)
    monkeypatch.setattr(solve, "load_checkpoint", lambda _: model)
    monkeypatch.setattr(
        solve, "predict", lambda *args, **_: Prediction(logits, args[3], args[3] + 2)
    )
    command("solve", "--checkpoint=run", "m")
    assert (shown := capsys.readouterr().out) == (
        f"# m, line 1: 2 steps, is a shortest path, of 7 cells\n{text(SOLVED)}\n"
        "# m, line 7: no way leads from its start to its goal, so it has no answer\n\n"
        "# Solved 1 of 2.\n"
    )
    assert [question.answer for question in read(shown)] == [tokens(SOLVED)]

    model = dataclasses.replace(model, config=config(seq_len=900), description=None)  # Imported.
    maze, label = random_maze(random.Random(0))
    Path("m").write_text(MAZE.show(maze))
    logits = np.eye(6)[None, list(label)]
    command("solve", "--checkpoint=run", "m")
    assert capsys.readouterr().out.endswith("# Solved 1 of 1.\n")
