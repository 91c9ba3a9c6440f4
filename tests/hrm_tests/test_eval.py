"""What `eval` prints and writes, and ARC from its files to its answers."""

import dataclasses
import json
import shutil
import sys

import numpy as np
import pytest

import hrm
from hrm import data, tasks
from hrm.commands import solve
from hrm.model.segments import Prediction
from hrm.tasks.maze.grids import OPEN, PATH
from hrm.training import evaluation
from tests.hrm_tests.data_tests import arc_samples
from tests.hrm_tests.models import command, refusal
from tests.hrm_tests.runs import training

pytestmark = pytest.mark.unoptimised


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.fixture
def evaluating(unbroken, dataset):
    return "eval", f"--checkpoint={unbroken}", f"--data={dataset}"


def test_json_and_predictions_stop_at_the_limit(evaluating, unbroken, dataset, tmp_path, capsys):
    capsys.readouterr()
    command(*evaluating, "--json", "--limit=9", f"--predictions={tmp_path / 'p.jsonl'}")
    report, lines = json.loads(capsys.readouterr().out), lines_of(tmp_path / "p.jsonl")
    assert report["count"] == 9
    assert [line["example"] for line in lines] == list(range(9))
    model, batch = hrm.load_checkpoint(unbroken), next(data.load(dataset, "test").test_batches(9))
    puzzles = batch["inputs"], batch["puzzle_identifiers"]
    for name, early_exit in ("first_halt", True), ("all_steps", False):
        expected = hrm.predict(model.params, model.config, *puzzles, early_exit)
        written = {key: [line[name][key] for line in lines] for key in lines[0][name]}
        right = np.array(written["tokens"]) == batch["labels"]
        assert written["tokens"] == expected.logits.argmax(-1).tolist()
        assert written["steps"] == expected.steps.tolist()
        assert written["exact"] == right.all(1).tolist()
        assert written["q_halt"] == pytest.approx(expected.q_halt.tolist(), abs=1e-4)
        assert report[name]["accuracy"] == pytest.approx(right.mean())


def test_any_shortest_path_is_solved_but_only_the_label_is_exact(
    tmp_path, monkeypatch, capsys, no_curve
):
    monkeypatch.chdir(tmp_path)
    picture = "####\n#S #\n# G#\n####"
    (tmp_path / "train.txt").write_text(picture.replace("S", "g").replace("G", "S").upper())
    (tmp_path / "test.txt").write_text(picture)
    data.build("mazes", task="maze", input="train.txt", test_input="test.txt")
    command(*training("mazes", "run", "--steps=1"))
    label = next(data.load("mazes", "test").test_batches(1))["labels"]
    maze = np.where(label == PATH, OPEN, label)
    other_path = np.where(label == OPEN, PATH, maze)

    def answer(*arguments):
        (choices,) = real_answer(*arguments)
        first, last = (choices.first_halt._replace(tokens=x) for x in (other_path, maze))
        return (choices._replace(first_halt=first, all_steps=last),)

    real_answer = evaluation.answer
    monkeypatch.setattr(evaluation, "answer", answer)
    capsys.readouterr()
    command("eval", "--checkpoint=run", "--data=mazes", "--json", "--predictions=p.jsonl")
    report, (line,) = json.loads(capsys.readouterr().out), lines_of(tmp_path / "p.jsonl")
    for name, solved in ("first_halt", True), ("all_steps", False):
        assert (report[name]["exact_accuracy"], report[name]["solved"]) == (0, solved)
        assert (line[name]["exact"], line[name]["solved"]) == (False, solved)
    command("eval", "--checkpoint=run", "--data=mazes")
    assert "Solved:          100.0% at the first halt, 0.0% after" in capsys.readouterr().out


def test_progress_is_shown_on_a_terminal(evaluating, capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    command(*evaluating, "--limit=100")
    assert "/11 " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--limit=0", "--limit=0. Use at least 1"),
        ("--submission=s.json", "a task that votes"),
        ("--predictions=absent/p.jsonl", "there is no folder"),
        ("--predictions=", "--predictions: the path is empty"),
    ],
)
def test_mistakes_are_refused(evaluating, flag, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in refusal(*evaluating, flag)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_arc_from_files_to_answers(tmp_path, monkeypatch, capsys, no_curve):
    monkeypatch.chdir(tmp_path)
    held_out = arc_samples.random_tasks("c", "d", seed=1)
    arc_samples.write_folder(tmp_path / "in", arc_samples.random_tasks("a"))
    for name, solutions in ("known", True), ("unknown", False):
        path = arc_samples.write_kaggle(tmp_path / f"{name}_in", held_out, solutions)
        command(
            "data",
            "--task=arc",
            "--input=in",
            f"--test_input={path}",
            "--augment=1",
            f"--out={name}",
        )
    command(*training("unknown", "run", "--noaugment", "--steps=2", "--validation_size=8"))
    capsys.readouterr()

    argv = "eval", "--checkpoint=run"
    command(*argv, "--data=known", "--json", "--submission=s.json", "--predictions=p.jsonl")
    report, lines = json.loads(capsys.readouterr().out), lines_of(tmp_path / "p.jsonl")
    tally = tasks.find("arc").vote(
        tasks.Answer(*row, np.array(line["all_steps"]["tokens"]), line["all_steps"]["q_halt"])
        for row, line in zip(arc_samples.rows("known", "test"), lines, strict=True)
    )
    assert report.items() >= (tally.scores | {"scored_tasks": 2, "count": 8}).items()
    assert lines_of(tmp_path / "s.json") == [tally.submission]
    command(*argv, "--data=known")
    assert f"pass@2:          {report['pass@2']:.2%}\n" in capsys.readouterr().out
    command(*argv, "--data=unknown", "--submission=blind.json")
    assert "%" not in capsys.readouterr().out
    assert lines_of(tmp_path / "blind.json") == [tally.submission]
    assert "Leave out --limit" in refusal(*argv, "--data=known", "--submission=s.json", "--limit=1")
    assert "already votes" in refusal(*argv, "--data=known", "--votes=2")
    voters, arc = [], tasks.find("arc")
    with monkeypatch.context() as patch:
        patch.setattr("hrm.tasks.arc.TASK", dataclasses.replace(arc, vote=voters.extend))
        command(*argv, "--data=known", "--most_confident", "--predictions=sure.jsonl")
    surest = [line["most_confident"]["q_halt"] for line in lines_of(tmp_path / "sure.jsonl")]
    assert [answer.q_halt for answer in voters] == surest

    asked, predict = [], solve.predict
    monkeypatch.setattr(solve, "predict", lambda *a, **k: asked.append(a[3]) or predict(*a, **k))
    argv = "solve", "--checkpoint=run", path
    command(*argv, "--data=known")
    line = next(line for line in lines[1::2] if line["puzzle"] == "d")["first_halt"]
    grid = tasks.find("arc").show(bytes(line["tokens"]))
    assert f"task d, question 2: {line['steps']} steps\n{grid}\n" in capsys.readouterr().out
    assert asked[0].tolist() == [3, 3, 5, 5]
    assert "--data is missing" in refusal(*argv)
    stranger = arc_samples.write_folder(tmp_path / "new", arc_samples.random_tasks("e")) / "e.json"
    assert "no task of that name" in refusal(*argv, stranger, "--data=known")
    impostor = stranger.rename(stranger.with_name("d.json"))
    assert "has other demonstrations" in refusal(*argv, impostor, "--data=known")
    blank = Prediction(np.zeros((4, 900, 12)), np.zeros(4), np.ones(4, int))
    monkeypatch.setattr(solve, "predict", lambda *_, **__: blank)
    command(*argv, "--data=known")
    assert capsys.readouterr().out.endswith("(no grid)\n\n# Answered 0 of 4.\n")


def test_no_output_lands_inside_an_input(evaluating, unbroken, dataset):
    for target in dataset / "test/all__labels.npy", unbroken / "metrics.jsonl", unbroken / "new":
        assert "inside the input" in refusal(*evaluating, f"--predictions={target}")
    argv = "eval", f"--checkpoint={unbroken}/best", f"--data={dataset}"
    assert "inside the input" in refusal(*argv, f"--predictions={unbroken}/metrics.jsonl")


def test_eval_says_if_the_run_was_trained_on_another_split(evaluating, unbroken, tmp_path, capsys):
    command(*evaluating)
    assert "another" not in capsys.readouterr().out
    data.build(tmp_path / "new", generate="sudoku4", count=32, valid_count=8, test_count=11, seed=1)
    command("eval", f"--checkpoint={unbroken}", f"--data={tmp_path}/new", "--json")
    assert "training split was another" in json.loads(capsys.readouterr().out)["notice"]


def test_damaged_data_is_neither_scored_nor_trained_on(unbroken, dataset, tmp_path):
    damaged = shutil.copytree(dataset, tmp_path / "damaged")
    for split in "train", "test":
        np.load(damaged / split / "all__labels.npy", "r+")[0] = 0
    assert "has changed" in refusal("eval", f"--checkpoint={unbroken}", f"--data={damaged}")
    assert "has changed" in refusal(*training(damaged, tmp_path / "run"))
