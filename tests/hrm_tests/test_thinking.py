"""`eval` and `solve` with more segments, the most confident of them, and votes."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest

import hrm
from hrm import data, tasks
from hrm.commands import evaluate
from hrm.training import evaluation
from tests.hrm_tests import models, oracle
from tests.hrm_tests.models import CONFIG, command, random_weights, refusal

pytestmark = pytest.mark.unoptimised

FLAGS = "--halt_max_steps=5", "--most_confident", "--votes=6"
WEIGHTS = random_weights(CONFIG, seed=1)
SUDOKU = tasks.find("sudoku")


@pytest.fixture(scope="module")
def model(dataset, tmp_path_factory):
    path, description = tmp_path_factory.mktemp("model"), data.load(dataset, "test").description
    hrm.save_checkpoint(path, hrm.from_state_dict(WEIGHTS, CONFIG), CONFIG, description)
    return f"--checkpoint={path}"


@pytest.fixture(scope="module")
def puzzles(dataset):
    return next(data.load(dataset, "test").test_batches(11))


@pytest.fixture(scope="module")
def expected(puzzles):
    """The oracle's tokens, q_halt and segment under FLAGS."""
    arrays = puzzles["inputs"], puzzles["puzzle_identifiers"]
    config, symmetries = models.config(halt_max_steps=5), SUDOKU.symmetries(6, 16, 6)
    logits, q_halt, steps = oracle.voted(WEIGHTS, config, *arrays, symmetries)
    return logits.argmax(-1), q_halt, steps


@pytest.fixture
def evaluated(model, dataset, tmp_path, monkeypatch, capsys):
    """Runs `eval`, and returns what it prints and its predictions."""
    monkeypatch.chdir(tmp_path)

    def run(*flags):
        command("eval", model, f"--data={dataset}", "--batch_size=8", "--predictions=p", *flags)
        return capsys.readouterr().out, list(map(json.loads, Path("p").read_text().splitlines()))

    return run


@pytest.mark.slow
def test_eval_answers_as_the_oracle_does(evaluated, expected, puzzles, monkeypatch):
    count = 10
    monkeypatch.setattr(evaluate, "_HELD_BATCHES", 3)  # Four puzzles vote at a time.
    printed, lines = evaluated(*FLAGS, "--json", f"--limit={count}")
    tokens, q_halt, steps = (x[:count] for x in expected)
    assert [line["most_confident"]["tokens"] for line in lines] == tokens.tolist()
    assert [line["most_confident"]["steps"] for line in lines] == steps.tolist()
    assert [line["most_confident"]["q_halt"] for line in lines] == pytest.approx(q_halt, abs=1e-3)
    report, accuracy = json.loads(printed), np.mean(tokens == puzzles["labels"][:count])
    assert report["most_confident"]["accuracy"] == pytest.approx(accuracy)
    assert (report["count"], report["all_steps"]["steps"]) == (count, 5)
    assert report["budget"] == {"blocks": 60, "segments": 5, "votes": 6}


@pytest.mark.slow
def test_neither_labels_nor_rules_choose_an_answer(evaluated, expected, monkeypatch):
    """Labels and a judge that favour other answers of the model do not make those win."""
    plain = np.int32([line["all_steps"]["tokens"] for line in evaluated("--votes=2")[1]])
    batches = data.Dataset.test_batches

    def relabelled(dataset, size, limit):
        for number, batch in enumerate(batches(dataset, size, limit)):
            yield batch | {"labels": plain[number * size :][:size]}

    def consulted(*_):
        pytest.fail("The rules were consulted.")

    def judge(_, answer):
        return tasks.Verdict(list(answer) in plain.tolist(), "")

    blind = dataclasses.replace(SUDOKU, score=judge, find_flaw=consulted, label=consulted)
    monkeypatch.setattr("hrm.tasks.sudoku.TASK", blind)
    monkeypatch.setattr(data.Dataset, "test_batches", relabelled)
    assert all(line["all_steps"]["exact"] for line in evaluated("--votes=2")[1])
    answers = [line["most_confident"] for line in evaluated(*FLAGS)[1]]
    assert [answer["tokens"] for answer in answers] == expected[0].tolist()
    assert not all(answer["exact"] or answer["solved"] for answer in answers)


@pytest.mark.slow
def test_the_text_states_the_budget_when_a_flag_sets_it(evaluated):
    printed, _ = evaluated(*FLAGS)
    assert "60 block evaluations a puzzle (6 votes × 5 segments × 2 blocks)\n" in printed
    assert re.search(r"after all 5 steps, \S+ at the most confident\n", printed)
    assert "after 1 step\n" in evaluated("--halt_max_steps=1")[0]
    printed, lines = evaluated()
    assert not re.search("Budget|confident", printed + str(lines))


@pytest.mark.slow
def test_another_number_of_segments_compiles_nothing(evaluated):
    evaluated()
    programs = evaluation._run._cache_size()
    _, lines = evaluated("--halt_max_steps=200")
    assert {line["all_steps"]["steps"] for line in lines} == {200}
    assert evaluation._run._cache_size() == programs


@pytest.mark.slow
def test_solve_prints_the_oracles_answers(model, puzzles, expected, tmp_path, capsys):
    grids = data.decode_sudoku(puzzles["inputs"])
    (path := tmp_path / "p").write_text("\n".join("".join(map(str, grid)) for grid in grids))
    command("solve", model, *FLAGS, path)
    pattern = r"segment (\d) of 5, chosen by 6 votes, .*\n((?:.+\n)+)"
    assert re.findall(pattern, capsys.readouterr().out) == [
        (str(steps), SUDOKU.show(bytes(tokens.tolist())) + "\n")
        for tokens, _, steps in zip(*expected, strict=True)
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("eval --halt_max_steps=0", "--halt_max_steps=0. Use from 1 to 100,000"),
        ("eval --votes=1025", "votes=1025"),
        ("solve --halt_max_steps=99999999999", "Use from 1 to 100,000"),
        ("solve --votes=-1", "votes=-1"),
        ("solve --trace --votes=2", "Leave out --votes=2"),
        ("solve --trace --most_confident", "Leave out --most_confident"),
    ],
)
def test_mistakes_are_refused_before_any_puzzle_is_read(model, dataset, flags, message):
    assert message in refusal(*flags.split(), model, f"--data={dataset}")
