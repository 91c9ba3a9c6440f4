"""Training on from a run: more steps, other data, and what the log shows of it."""

import math
import shutil
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import hrm
from hrm import data
from hrm.checkpoints import checkpoint
from hrm.config import sizes_of
from hrm.training import fine_tuning, loop
from hrm.training.presets import PRESETS
from tests.hrm_tests.models import CONFIG, RECIPE, by_name, command, config, random_weights, refusal
from tests.hrm_tests.runs import records, saved_state, training

pytestmark = pytest.mark.usefixtures("no_curve")


def rate(t, steps):
    """The schedule of `RECIPE`: two steps up to 1e-2, and a cosine down to a tenth of it."""
    return 1e-2 * (t / 2 if t < 2 else 0.1 + 0.45 * (1 + math.cos(math.pi * (t - 2) / (steps - 2))))


@pytest.fixture
def jobs(monkeypatch):
    """The jobs that `train` is given, none of which runs."""
    found = []
    monkeypatch.setattr("hrm.commands.train.train", lambda job, _: found.append(job) or 0)
    return found


def test_the_log_has_the_learning_rate(unbroken):
    expected = [rate(t, 6) for t in range(1, 7)]
    np.testing.assert_allclose([record["lr"] for record in records(unbroken)], expected, 1e-5)


@pytest.mark.slow
def test_a_finished_run_goes_on_along_the_longer_schedule(unbroken, dataset, tmp_path, capsys):
    run = shutil.copytree(unbroken, tmp_path / "run")
    command(*training(dataset, run, "--steps=8"))
    shown = capsys.readouterr().out
    assert f"from 6 steps to 8, so its learning rate is now {rate(7, 8):.3g}, after 0.001" in shown
    assert records(run)[:6] == records(unbroken)
    np.testing.assert_allclose([r["lr"] for r in records(run)[6:]], [rate(7, 8), rate(8, 8)], 1e-5)
    assert saved_state(run).step == hrm.load_checkpoint(run / "latest").recipe.steps == 8
    assert "steps=8, not 6" in refusal(*training(dataset, run))


def test_only_a_flag_lengthens_a_run_and_nothing_else_may_change(unbroken, dataset):
    preset_steps = [flag for flag in training(dataset, unbroken) if "--steps" not in flag]
    command(*preset_steps)
    assert saved_state(unbroken).step == 6
    assert "has lr=0.01, not 0.5. To" in refusal(*preset_steps, "--steps=8", "--lr=0.5")


def test_a_maze_run_that_began_without_symmetries_resumes_without(tmp_path, jobs):
    data.build(tmp_path / "data", generate="maze", count=2)
    description, tiny = data.load(tmp_path / "data", "train").description, PRESETS["tiny"]
    model, recipe = hrm.Config(**sizes_of(description), **tiny.config), hrm.Recipe(**tiny.recipe)
    params = jax.tree.map(
        lambda x: np.zeros(x.shape, x.dtype), checkpoint.params_like(model, "flyte24")
    )
    checkpoint.write(
        tmp_path / "old/latest", checkpoint.Checkpoint(params, model, description, recipe)
    )
    for name in "old", "new":
        command("train", "--preset=tiny", f"--data={tmp_path}/data", f"--out={tmp_path / name}")
    assert (jobs[0].recipe, jobs[0].recipe.augment, jobs[1].recipe.augment) == (recipe, False, True)


def test_init_starts_from_the_weights_and_resumes_without_them(
    unbroken, dataset, tmp_path, monkeypatch, capsys
):
    source, run, states = shutil.copytree(unbroken, tmp_path / "source"), tmp_path / "run", []

    def step(state, *args):
        states.append(jax.tree.map(np.array, state))
        return hrm.train_step(state, *args)

    monkeypatch.setattr(loop, "train_step", step)
    argv = training(dataset, run, f"--init={source}", "--time_limit=1e-9")
    command(*argv)
    assert "none started afresh" in capsys.readouterr().out
    chex.assert_trees_all_equal(
        states[0], hrm.init_training(CONFIG, RECIPE, hrm.load_checkpoint(source).params)
    )
    shutil.rmtree(source)
    command(*argv)
    assert saved_state(run).step == 2
    assert f"began from {source}, not" in refusal(*training(dataset, run, f"--init={unbroken}"))
    assert "from fresh weights" in refusal(*training(dataset, unbroken, f"--init={unbroken}"))


def test_init_gives_the_model_and_the_preset_the_recipe(unbroken, tmp_path, jobs):
    data.build(tmp_path / "data", generate="maze", count=2)
    argv = "train", "--preset=tiny", f"--data={tmp_path}/data", f"--out={tmp_path}/run"
    command(*argv, f"--init={unbroken}", "--L_cycles=5")
    assert (jobs[0].config, jobs[0].recipe.steps) == (config(seq_len=900, L_cycles=5), 1200)
    assert "absent is not a folder" in refusal(*argv, "--init=absent")
    assert "--init: the path is empty" in refusal(*argv, "--init=")


def test_what_does_not_fit_starts_afresh_and_is_named(dataset):
    description = data.load(dataset, "train").description
    other = config(vocab_size=9, num_puzzle_identifiers=3, pos_encodings="learned")
    old = random_weights(other)
    source = checkpoint.Checkpoint(hrm.from_state_dict(old, other), other)
    params, notes = fine_tuning.carry_over(source, CONFIG, RECIPE, description)
    assert notes == [
        "Left out: embed_pos.embedding_weight, which this model lacks.",
        "Started afresh: embed_tokens.embedding_weight, which is (6, 8), not (9, 8).",
        "Started afresh: lm_head.weight, which is (6, 8), not (9, 8).",
        "Started afresh: puzzle_emb.weights, for other puzzles, from its old rows' mean.",
        "Its float32 matrices become flyte24, the --weight_format.",
    ]
    fresh = by_name(hrm.init_training(CONFIG, RECIPE).params)
    expected = {name: old[name] if old[name].shape == x.shape else x for name, x in fresh.items()}
    expected["puzzle_emb.weights"] = old["puzzle_emb.weights"].mean(0, np.float64, keepdims=True)
    chex.assert_trees_all_close(by_name(params), expected, rtol=2**-16)
    with pytest.raises(ValueError, match="none of its matrices fits hidden_size=16"):
        fine_tuning.carry_over(source, config(hidden_size=16), RECIPE, description)


def test_a_table_of_the_same_size_is_not_kept_for_other_puzzles(unbroken, dataset):
    source = hrm.load_checkpoint(unbroken)
    renamed = data.Description(**vars(source.description) | {"identifiers_digest": "other"})
    [note] = fine_tuning.carry_over(source, CONFIG, RECIPE, renamed)[1]
    assert "puzzle_emb.weights, for other puzzles" in note


def test_tensorboard_shows_each_record_once(dataset, tmp_path):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    for _ in range(2):
        command(*training(dataset, tmp_path, "--tensorboard", "--time_limit=1e-9"))
    events = EventAccumulator(str(tmp_path / "tensorboard"), size_guidance={"tensors": 0}).Reload()
    assert len(list(Path(tmp_path, "tensorboard").iterdir())) == 1
    for name in "lr", "loss", "valid/average/accuracy":
        found = [(event.step, make_ndarray(event.tensor_proto)) for event in events.Tensors(name)]
        np.testing.assert_allclose(found, [(r["step"], r[name]) for r in records(tmp_path)], 1e-6)
        assert len(found) == 2


def test_without_tensorboard_its_flag_is_refused_at_once(dataset, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    error = refusal(*training(dataset, tmp_path / "run", "--tensorboard"))
    assert "Install flyte-jax[tensorboard]" in error
    assert not (tmp_path / "run").exists()
