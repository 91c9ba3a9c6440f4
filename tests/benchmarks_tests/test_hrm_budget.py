"""Accuracy by budget and by seconds of training, and its figure."""

import json

import numpy as np
import pytest

import hrm
from benchmarks import hrm_budget, hrm_budget_plot, report
from hrm import tasks
from tests.hrm_tests import models, oracle
from tests.hrm_tests.models import CONFIG, random_batch, random_weights


@pytest.mark.slow
def test_settings_that_share_work_score_as_each_does_alone():
    weights, batch = random_weights(CONFIG, seed=1), random_batch(CONFIG, 21)
    settings, puzzles = [(2, 5), (6, 1), (2, 1), (4, 3)], (batch["inputs"], [0] * 21)

    def answers(segments, votes):
        symmetries = tasks.find("sudoku").symmetries(votes, CONFIG.seq_len, CONFIG.vocab_size)
        config = models.config(halt_max_steps=segments)
        return oracle.voted(weights, config, *puzzles, symmetries)[0].argmax(-1)

    expected = np.stack([answers(*setting) for setting in settings])
    labels = expected[np.arange(21) % 4, np.arange(21)]  # Each setting gets its own share right.
    params = hrm.from_state_dict(weights, CONFIG)
    rows = hrm_budget.measure(params, CONFIG, batch["inputs"], labels, settings, batch_size=2)
    exact = 100 * (expected == labels).all(-1).mean(1)
    assert len(set(exact)) > 2
    assert [row["exact_percent"] for row in rows] == pytest.approx(exact)
    assert [row["blocks"] for row in rows] == [20, 12, 4, 24]


def test_the_figure_shows_validations_and_budgets(tmp_path):
    scores = {"valid/weights/exact_accuracy": 0.25, "valid/average/exact_accuracy": 0.5}
    log = {"step": 1, "training_seconds": 1}, {"step": 2, "training_seconds": 3, **scores}
    (tmp_path / "metrics.jsonl").write_text("\n".join(map(json.dumps, log)))
    rows = [{"model": "m", **row} for row in hrm_budget.learning_curve(tmp_path)]
    for blocks, votes in (48, 4), (12, 1):
        point = {"blocks": blocks, "votes": votes, "exact_percent": blocks + 1}
        rows.append({"model": "m", "test_set": "t", **point})
    report.write_json(tmp_path / "budget.json", rows)
    figure = hrm_budget_plot.draw(hrm_budget_plot.read(tmp_path / "budget.json"))
    lines = [[line.get_xydata().tolist() for line in axes.lines] for axes in figure.axes]
    assert lines == [[[[3, 50]]], [[[12, 13], [48, 49]], [[48, 49]]]]


@pytest.mark.parametrize("name", ["tiers.json", "missing.json"])
def test_the_figure_asks_for_its_own_results(name):
    with pytest.raises(ValueError, match="has no budgets"):
        hrm_budget_plot.read(report.RESULTS / name)


@pytest.mark.parametrize(
    ("checkpoints", "setting", "message"),
    [(["a"], "64", "as in 64x4"), (["a/best", "b/best"], "1x1", "different names")],
)
def test_mistakes_are_refused(checkpoints, setting, message):
    with pytest.raises(ValueError, match=message):
        hrm_budget.benchmark(checkpoints, ["data"], [setting], 8)
