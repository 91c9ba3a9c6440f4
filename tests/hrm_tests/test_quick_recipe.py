"""The parts of the preset `quick` that act in training: Muon, clipping, its loss and its noise."""

import dataclasses

import chex
import jax
import numpy as np
import pytest

import flyte_jax as fj
import hrm
from hrm import tasks
from hrm.model import forward
from hrm.training import step, updates
from hrm.training.muon import muon
from hrm.training.presets import PRESETS
from tests.hrm_tests import models, oracle
from tests.hrm_tests.models import (
    QUICK,
    QUICK_RECIPE,
    by_name,
    command,
    random_batch,
    random_weights,
    refusal,
)


def by_singular_values(matrix):
    """Returns what three Newton–Schulz steps make of a matrix, in float64."""
    u, s, vt = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(3):
        s = 3.4445 * s - 4.775 * s**3 + 2.0315 * s**5
    return u * s @ vt


def test_muon_follows_its_equation():
    rng, shapes = np.random.default_rng(0), [(24, 8), (8, 8), (8, 40), (16, 12)]
    w, *grads = ([np.float32(rng.standard_normal(s)) for s in shapes] for _ in range(3))
    optimizer, m = muon(0.1, 0.6, 0.5), [0.0] * 4
    state, update = optimizer.init(w), jax.jit(optimizer.update)
    for g in grads:
        changes, state = update(g, state, w)
        for i, (outputs, inputs) in enumerate(shapes):
            m[i] = 0.6 * m[i] + np.float64(g[i])
            exact = max(1, outputs / inputs) ** 0.5 * by_singular_values(g[i] + 0.6 * m[i])
            found = changes[i] / -0.1 - 0.5 * w[i]
            assert np.linalg.norm(found - exact) < 0.06 * np.linalg.norm(exact)  # In bfloat16.


@pytest.mark.parametrize(("norm", "kept"), [(0.5, 1), (4, 0.25)])
def test_muon_takes_the_blocks_and_both_optimisers_see_the_clipped_gradient(norm, kept):
    grads = {"L_level": {"weight": 0.6 * norm * np.eye(1)}, "lm_head": 0.8 * norm * np.eye(1)}
    grads = jax.tree.map(np.float32, grads)
    optimizer = updates.optimizer(QUICK_RECIPE, jax.random.key(0))
    _, (_, state) = jax.jit(optimizer.update)(grads, optimizer.init(grads), grads)
    (m,) = jax.tree.leaves(state.inner_states["adam"].inner_state[0].m)
    (momentum,) = jax.tree.leaves(state.inner_states["muon"].inner_state[0])
    assert (m.item(), momentum.item()) == pytest.approx((0.08 * norm * kept, 0.6 * norm * kept))


def test_muon_needs_blocks():
    with pytest.raises(ValueError, match="no blocks for Muon"):
        updates.optimizer(QUICK_RECIPE, jax.random.key(0)).init({"lm_head": np.eye(2)})


@pytest.mark.parametrize(("warmup", "share"), [(True, 0.9), (False, 0.001)])
def test_the_average_may_do_without_its_warm_up(warmup, share):
    recipe = models.recipe(average_decay=0.999, average_warmup=warmup)
    zero, one = np.zeros(1, np.float32), np.ones(1, np.float32)
    moved = updates.move_average(recipe, zero, one, np.int32(1), jax.random.key(0))
    assert moved.item() == pytest.approx(share, 1e-4)


def test_sudokus_own_loss_counts_each_digit_in_each_unit():
    p = np.random.default_rng(0).dirichlet(np.ones(11) / 5, (2, 81))
    grid = p[..., 2:].reshape(2, 3, 3, 3, 3, 9)
    counts = np.stack([grid.sum(axes) for axes in ((3, 4), (1, 2), (2, 4))], axis=1)
    exact = np.mean((counts - 1) ** 2, axis=(1, 2, 3, 4))
    found = jax.jit(tasks.find("sudoku").auxiliary_loss)(np.float32(p))
    chex.assert_trees_all_close(found, exact, rtol=2e-3)  # A GPU sums in TF32.


def test_half_of_the_rows_get_feedback_noise():
    recipe = dataclasses.replace(QUICK_RECIPE, batch_size=1000)
    config = dataclasses.replace(QUICK, seq_len=81)
    noise = np.asarray(
        jax.jit(step._feedback_noise, static_argnums=(1, 2))(jax.random.key(0), config, recipe)
    )
    noisy = noise[(noise >= 0).any(axis=1)]
    assert len(noisy) == pytest.approx(500, abs=50)
    shares = [np.mean(noisy == token) for token in (-1, *range(1, 6))]
    assert shares == pytest.approx([0.85] + [0.03] * 5, abs=0.005)


@pytest.mark.parametrize("name", ["quick", "thorough"])
@pytest.mark.parametrize(
    ("task", "cells", "tables", "encodings", "parts"),
    [
        ("sudoku", 81, "sudoku", "none", {"auxiliary_loss", "puzzle_emb_ndim"}),
        ("maze", 900, "", "rope", {"local_mixing"}),
        ("arc", 900, "", "rope", {"local_mixing", "puzzle_emb_ndim"}),
        (None, 50, "", "rope", {"puzzle_emb_ndim"}),
    ],
)
def test_a_preset_suits_each_task_and_is_fused(name, task, cells, tables, encodings, parts):
    preset = PRESETS[name].for_task(task)
    config = hrm.Config(cells, 12, **preset.config_for(task))
    recipe = hrm.Recipe(**preset.recipe_for(task))
    step.check_recipe(recipe, config, tasks.find(task))
    assert (config.position_tables, config.pos_encodings) == (tables, encodings)
    settings = vars(config) | vars(recipe)
    optional = "auxiliary_loss", "local_mixing", "puzzle_emb_ndim"
    assert {part for part in optional if settings[part]} == parts
    fusion = forward.default_plan(config, recipe.batch_size).L.fusion
    assert all(map(fusion.covers, ["qkv", "attention", "swiglu", "norm"]))


def test_position_tables_are_those_of_the_task():
    config = hrm.Config(81, 11, **PRESETS["quick"].config_for("maze"))
    assert (config.position_tables, config.pos_encodings) == ("maze", "none")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--position_tables=maze"], "the task of .* is sudoku"),
        (["--noanswer_feedback", "--feedback_noise=0.1"], "but no answer_feedback"),
        (["--halt_max_steps=3000000000"], "halt_max_steps=3000000000. Use a number that fits"),
    ],
)
def test_train_refuses_settings_that_cannot_act(flags, message, dataset, tmp_path):
    argv = "train", "--preset=quick", f"--data={dataset}", f"--out={tmp_path / 'run'}"
    with pytest.raises(SystemExit, match=message):
        command(*argv, *flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("preset", "flag"), [("quick", "--position_tables="), ("trm-sudoku", "--nomlp_t")]
)
@pytest.mark.filterwarnings("error")
def test_train_warns_of_attention_without_positions(preset, flag, dataset, tmp_path, monkeypatch):
    monkeypatch.setattr("hrm.commands.train.train", lambda job, _: job.recipe.steps)
    argv = "train", f"--preset={preset}", f"--data={dataset}", f"--out={tmp_path}"
    command(*argv)
    with pytest.warns(UserWarning, match="Add --pos_encodings=rope"):
        command(*argv, flag)


@pytest.mark.parametrize(
    ("preset", "flag", "needed"),
    [
        ("quick", "--H_layers=3", "--architecture=trm"),
        ("quick", "--rope_theta=335.0", "--pos_encodings=rope"),
        ("trm-sudoku", "--pos_encodings=rope", "--nomlp_t"),
        ("tiny", "--muon_momentum=0.9", "--muon_lr"),
    ],
)
def test_a_flag_without_effect_is_refused(preset, flag, needed, dataset, tmp_path):
    error = refusal("train", f"--preset={preset}", f"--data={dataset}", f"--out={tmp_path}", flag)
    assert f"{flag} has no effect with" in error
    assert needed in error


def test_a_step_takes_its_task_by_name():
    state = jax.eval_shape(lambda: hrm.init_training(QUICK, QUICK_RECIPE))
    batch = random_batch(QUICK, QUICK_RECIPE.batch_size)
    with pytest.raises(ValueError, match="auxiliary_loss"):  # Mazes have none.
        hrm.train_step.trace(state, batch, QUICK, QUICK_RECIPE, task="maze")


@pytest.mark.slow
@pytest.mark.unoptimised
def test_a_step_with_every_part():
    weights, batch = random_weights(QUICK), random_batch(QUICK, 8)
    recipe = dataclasses.replace(QUICK_RECIPE, augment=False, lr=0.0)
    state = hrm.init_training(QUICK, recipe, hrm.from_state_dict(weights, QUICK, "flyte24"))
    before = by_name(state.params)
    state, sums = hrm.train_step(state, batch, QUICK, recipe)

    _, logits, _ = oracle.segment(before, QUICK, batch["inputs"], batch["puzzle_identifiers"])
    p = np.float32(np.exp(logits) / np.exp(logits).sum(-1, keepdims=True))
    own = tasks.find("sudoku").auxiliary_loss(p).sum()
    total = sums["lm_loss"] + 0.05 * sums["q_halt_loss"] + 0.3 * own
    chex.assert_trees_all_close((sums["auxiliary_loss"], sums["loss"]), (own, total), rtol=2e-3)
    # Adam's rate is 0, so only Muon and SignSGD move weights.
    moved = {name for name, x in by_name(state.params).items() if (x != before[name]).any()}
    assert moved == {name for name in before if name.startswith(("L_level", "puzzle_emb"))}
    assert state.params["L_level"]["layers"]["0"]["mlp"]["down_proj"]["weight"].format == fj.flyte24
