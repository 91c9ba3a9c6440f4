"""The Tiny Recursive Model and the options of the preset `quick`, against a float64 oracle."""

import dataclasses
import functools
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import safetensors.numpy
import yaml

import flyte_jax as fj
import hrm
from hrm.model import forward, weights
from hrm.training import act
from hrm.training.presets import PRESETS
from tests.hrm_tests import oracle
from tests.hrm_tests.models import (
    CONFIG,
    QUICK,
    by_name,
    command,
    random_batch,
    random_weights,
    shapes_of,
)

pytestmark = pytest.mark.unoptimised

# As the authors' training writes it.
THEIR_CONFIG = """
arch:
  H_cycles: 3
  H_layers: 0
  L_cycles: 6
  L_layers: 2
  expansion: 4
  forward_dtype: bfloat16
  halt_exploration_prob: 0.1
  halt_max_steps: 16
  hidden_size: 512
  loss:
    loss_type: stablemax_cross_entropy
    name: losses@ACTLossHead
  mlp_t: true
  name: recursive_reasoning.trm@TinyRecursiveReasoningModel_ACTV1
  no_ACT_continue: true
  num_heads: 8
  pos_encodings: none
  puzzle_emb_len: 16
  puzzle_emb_ndim: 512
ema: true
"""
SIZES = {"seq_len": 81, "vocab_size": 11}


def quick(**changes):
    return dataclasses.replace(QUICK, **changes)


def test_the_authors_config_is_our_preset():
    theirs = hrm.Config.from_reference(yaml.safe_load(THEIR_CONFIG)["arch"] | SIZES)
    assert theirs == hrm.Config(**SIZES, **PRESETS["trm-sudoku"].config)


@pytest.mark.parametrize(
    ("fields", "architecture", "prefix"),
    [
        ({"name": "trm@TinyRecursiveReasoningModel_ACTV1", "H_layers": 4}, "trm", 16),
        ({"H_layers": 0, "puzzle_emb_len": 0}, "trm", 1),
        ({"name": "hrm@HierarchicalReasoningModel_ACTV1", "mlp_t": False}, "hrm", 1),
        ({"name": "mine", "H_layers": 0, "architecture": "mine"}, "mine", 1),  # As it is exported.
    ],
)
def test_a_config_is_a_trm_by_its_name_or_its_layers(fields, architecture, prefix):
    config = hrm.Config.from_reference(SIZES | {"puzzle_emb_ndim": 512} | fields)
    assert (config.architecture, config.prefix_len) == (architecture, prefix)


def test_the_authors_checkpoint_imports_and_exports(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    text = THEIR_CONFIG.replace("512", "16")
    config = hrm.Config.from_reference(yaml.safe_load(text)["arch"] | SIZES)
    theirs = {f"_orig_mod.model.inner.{k}": x for k, x in random_weights(config).items()}
    safetensors.numpy.save_file(theirs, "step_10")
    Path("all_config.yaml").write_text(text)
    command("import", "--input=step_10", "--seq_len=81", "--weight_format=float32", "--out=ours")
    assert hrm.load_checkpoint("ours").config == config

    command("export", "--checkpoint=ours", "--out=back/model.safetensors")
    assert "lacks" not in capsys.readouterr().out
    theirs |= {k: x.astype(jax.numpy.bfloat16) for k, x in theirs.items() if k.endswith("_init")}
    chex.assert_trees_all_equal(safetensors.numpy.load_file("back/model.safetensors"), theirs)
    exported = yaml.safe_load(Path("back/all_config.yaml").read_bytes())["arch"]
    assert yaml.safe_load(text)["arch"].items() <= exported.items()


@pytest.mark.parametrize(
    "config",
    [
        quick(L_cycles=2),
        quick(mlp_t=True, qk_norm=False, puzzle_emb_len=3),
        quick(local_mixing=True, pos_encodings="rope", rope_theta=9.0, puzzle_emb_len=2),
        quick(
            puzzle_emb_broadcast=True,
            puzzle_emb_ndim=11,
            num_puzzle_identifiers=12,
            puzzle_emb_variants=3,
        ),
    ],
    ids=["attention", "mixer", "local", "broadcast"],
)
def test_two_segments_with_every_option_match_the_oracle(config):
    params = hrm.from_state_dict(random_weights(config), config, "flyte24")
    batch, plan = random_batch(config, 4), forward.default_plan(config, 4)
    puzzles = batch["inputs"], batch["puzzle_identifiers"]
    noise = np.where(batch["labels"] > 3, batch["labels"], -1)

    @jax.jit
    def segment(params, latents):
        x = forward.embed(params, config, *puzzles)
        return forward.segment(params, config, plan, latents, x, noise)

    latents, states, answer = forward.initial_latents(params, config, 4), None, None
    for _ in range(2):  # The first has no answer to read, and so no noise.
        latents, outputs = segment(params, latents)
        states, logits, q = oracle.segment(by_name(params), config, *puzzles, states, answer)
        chex.assert_trees_all_close((*latents, *outputs), (*states, logits, *q.T), atol=2e-4)
        answer = np.where(noise < 0, logits.argmax(-1), noise)


def test_a_fresh_bfloat16_state_reads_no_answer():
    config = quick(forward_dtype="bfloat16")
    params = hrm.from_state_dict(random_weights(config), config)

    def answer(params):
        z_H = forward.initial_latents(params, config, 2).z_H
        return forward._last_answer(params, config, z_H.at[1, 0, 0].add(1), None)

    assert (jax.jit(answer)(params) < 0).tolist() == [[True] * 16, [False] * 16]


def losses(config, params, batch):
    carry = act.admit(params, config, act.initial_carry(params, config, 4), batch)
    rows = forward.puzzle_rows(params, config, batch["puzzle_identifiers"])
    plan = forward.default_plan(config, 4)
    return act.step(params, config, plan, carry, rows, np.zeros(4, np.int32)).sums


@pytest.mark.parametrize("config", [quick(L_cycles=9), quick(architecture="hrm", H_layers=1)])
def test_rematerialisation_keeps_a_third_for_the_gradient(config):
    def kept_bytes(config):
        params = shapes_of(config, None)
        loss = functools.partial(losses, config, batch=random_batch(config, 4))
        pullback = jax.eval_shape(lambda params: jax.vjp(loss, params)[1], params)
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(pullback))

    assert 3 * kept_bytes(dataclasses.replace(config, remat=True)) < kept_bytes(config)


@pytest.mark.slow
def test_rematerialisation_changes_no_gradient():
    params = hrm.from_state_dict(random_weights(QUICK), QUICK, "flyte24")

    def gradient(config, params):
        batch = random_batch(config, 4)
        loss = fj.grad(lambda dense: losses(config, params | dense, batch)["loss"])
        return loss(weights.dense_part(params))

    plain, remat = (
        jax.jit(gradient, static_argnums=0)(quick(L_cycles=2, remat=remat), params)
        for remat in (False, True)
    )
    assert np.any(plain["embed_coordinates"]["box"])
    chex.assert_trees_all_close(remat, plain, atol=1e-5, rtol=1e-4)


def test_a_trm_can_learn_to_halt_as_the_hrm_does():
    def names(config):
        params = shapes_of(config)
        return jax.eval_shape(functools.partial(losses, config), params, random_batch(config, 4))

    assert names(quick(no_ACT_continue=False)).keys() - names(QUICK) == {"q_continue_loss"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"position_tables": "tokens"}, "that task has no coordinates"),
        ({"position_tables": "maze", "seq_len": 15}, "15 cells, which make no square"),
        ({"position_tables": "chess"}, "no task 'chess'"),
    ],
)
def test_position_tables_need_a_task_that_has_them(changes, message):
    with pytest.raises(ValueError, match=message):
        hrm.init(jax.random.key(0), quick(**changes))


@pytest.mark.parametrize("function", [hrm.apply, hrm.predict])
@pytest.mark.parametrize(
    ("larger", "smaller", "part"),
    [
        (quick(architecture="hrm", H_layers=1), QUICK, "H_level"),
        (QUICK, quick(position_tables=""), "embed_coordinates"),
        (QUICK, quick(position_tables="maze"), "embed_coordinates.box"),
        (QUICK, quick(answer_feedback=False), "embed_answer"),
    ],
)
def test_a_config_must_read_the_parts_that_the_weights_have(function, larger, smaller, part):
    batch = random_batch(QUICK, 2)
    for trained, given, says in (larger, smaller, "has no place for"), (smaller, larger, "lack"):
        with pytest.raises(ValueError, match=f"{says} {part}.*config that the weights were"):
            function(shapes_of(trained), given, batch["inputs"], batch["puzzle_identifiers"])


def test_the_weights_of_attention_are_refused_by_a_mixer():
    batch, mixer = random_batch(QUICK, 2), quick(mlp_t=True, qk_norm=False)
    with pytest.raises(ValueError, match=r"lack L_level\.layers\.0\.mlp_t"):
        hrm.apply(shapes_of(QUICK), mixer, batch["inputs"], batch["puzzle_identifiers"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"H_layers": 2}, "no place for H_level.layers.1"),
        ({"L_layers": 2}, "no place for L_level.layers.1"),
        ({"pos_encodings": "learned"}, "no place for embed_pos"),
    ],
)
def test_a_config_may_not_ignore_weights(changes, message):
    params, batch = shapes_of(dataclasses.replace(CONFIG, **changes)), random_batch(CONFIG, 2)
    with pytest.raises(ValueError, match=message):
        hrm.predict(params, CONFIG, batch["inputs"], batch["puzzle_identifiers"])


def test_weights_may_have_spare_arrays():
    config, batch = CONFIG, random_batch(CONFIG, 2)
    params = shapes_of(config) | {"probe": np.zeros(3)}
    _, outputs = jax.eval_shape(
        lambda params: hrm.apply(params, config, batch["inputs"], batch["puzzle_identifiers"]),
        params,
    )
    assert outputs.logits.shape == (2, config.seq_len, config.vocab_size)
