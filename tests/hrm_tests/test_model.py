"""The config, the weights, a segment and its answers, against a float64 oracle."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flyte_jax as fj
import hrm
from hrm.model import weights
from hrm.training.presets import PRESETS
from tests.hrm_tests import models, oracle
from tests.hrm_tests.models import CONFIG, by_name, random_batch, random_weights

pytestmark = pytest.mark.unoptimised

apply = jax.jit(hrm.apply, static_argnames=("config", "plan"))


def puzzles(config, size=4):
    batch = random_batch(config, size)
    return batch["inputs"], batch["puzzle_identifiers"]


def error(found, exact):
    return np.linalg.norm(np.asarray(found, np.float64) - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize(
    "changes",
    [
        {"pos_encodings": "learned", "puzzle_emb_ndim": 11, "num_puzzle_identifiers": 5},
        {"puzzle_emb_ndim": 0, "H_cycles": 3, "L_cycles": 3, "rope_theta": 50.0},
    ],
    ids=["learned positions, padded prefix", "no prefix, long cycles"],
)
def test_a_segment_on_flytes_matches_the_oracle(changes):
    config = models.config(**changes)
    params = hrm.from_state_dict(random_weights(config), config, "flyte24")
    latents, outputs = apply(params, config, *puzzles(config))
    states, logits, q = oracle.segment(by_name(params), config, *puzzles(config))
    chex.assert_trees_all_close((*latents, *outputs), (*states, logits, *q.T), atol=1e-4)


@pytest.mark.parametrize("level", ["L", "H"])
def test_a_level_in_bfloat16_reads_only_the_first_plane(level):
    config = models.config(**{f"{level}_dtype": "bfloat16"})
    params = hrm.from_state_dict(random_weights(config), config, "flyte24")
    other = "H" if level == "L" else "L"

    def run_without_low_bytes(name):
        blocks = jax.tree.map(lambda x: 0 * x if x.dtype == np.int8 else x, params[f"{name}_level"])
        return apply(params | {f"{name}_level": blocks}, config, *puzzles(config))[1].logits

    latents, outputs = apply(params, config, *puzzles(config))
    chex.assert_type(getattr(latents, f"z_{level}"), jnp.bfloat16)
    chex.assert_type(getattr(latents, f"z_{other}"), jnp.float32)
    assert (
        error(outputs.logits, oracle.segment(by_name(params), config, *puzzles(config))[1]) < 0.03
    )
    chex.assert_trees_all_equal(run_without_low_bytes(level), outputs.logits)
    assert error(run_without_low_bytes(other), np.asarray(outputs.logits)) > 1e-4


@pytest.mark.parametrize(("routing", "scopes"), [("split", "sd"), ("L", "s"), ("H", "d")])
def test_the_plan_routes_the_levels(routing, scopes):
    plan = hrm.MemoryTierManager().plan(hrm.workload(CONFIG, 4), routing)
    params = models.shapes_of(CONFIG)
    text = apply.lower(params, CONFIG, *puzzles(CONFIG), plan=plan).as_text(debug_info=True)
    assert ("sram/" in text, "dram/" in text) == ("s" in scopes, "d" in scopes)


def test_fresh_weights_have_the_published_distribution():
    config = models.config(hidden_size=64)
    params = hrm.init(jax.random.key(0), config)
    assert params["lm_head"]["weight"].format == fj.flyte24
    chex.assert_type([params["H_init"], params["puzzle_emb"]["weights"]], jnp.float32)
    arrays = by_name(params)
    for name in (name for name in arrays if "proj" in name):
        scaled = arrays[name] * np.sqrt(arrays[name].shape[1])
        assert scaled.std() == pytest.approx(1, abs=0.04)
        assert 2.2 < abs(scaled).max() < 2.274
    assert arrays["q_head.bias"].tolist() == [-5, -5]
    assert not arrays["q_head.weight"].any()
    assert not arrays["puzzle_emb.weights"].any()
    assert not np.array_equal(arrays["H_init"], arrays["L_init"])


@pytest.mark.parametrize(
    ("preset", "size"),
    [("published", 27_275_266), ("trm-sudoku", 5_028_866), ("trm-maze", 6_828_034)],
)
def test_the_published_models_have_the_published_sizes_on_sudoku(preset, size):
    config = hrm.Config(81, 11, **PRESETS[preset].config)
    params = models.shapes_of(config, None)
    assert sum(x.size for x in jax.tree.leaves(weights.dense_part(params))) == size


@pytest.mark.parametrize("prefix", ["", "inner.", "model.inner.", "_orig_mod.model.inner."])
def test_state_dictionaries_may_have_any_prefix(prefix):
    arrays = random_weights(CONFIG)
    params = hrm.from_state_dict({prefix + name: x for name, x in arrays.items()}, CONFIG)
    chex.assert_trees_all_equal(by_name(params), arrays)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"H_init": None}, "lack H_init"),
        ({"extra": np.ones(1)}, "no place for extra"),
        ({"inner.H_init": np.ones(8)}, "second value for H_init"),
        ({"H_init": np.ones(9)}, r"shape \(9,\).*shape \(8,\)"),
        ({"H_init": np.ones(8, np.int8)}, "H_init is int8"),
    ],
)
def test_other_models_weights_are_refused(changes, message):
    arrays = {name: x for name, x in (random_weights(CONFIG) | changes).items() if x is not None}
    with pytest.raises(ValueError, match=message):
        hrm.from_state_dict(arrays, CONFIG)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hiden_size": 8}, "unknown fields.*hiden_size"),
        ({"num_heads": 7}, "num_heads=7.*divides"),
        ({"hidden_size": 24}, "even width"),
        ({"H_cycles": 0}, "H_cycles=0.*at least 1"),
        ({"L_layers": "4"}, "L_layers='4'"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps=nan"),
        ({"forward_dtype": "float16"}, "'float16'.*bfloat16, float32"),
        ({"loss": {"loss_type": "hinge"}}, "'hinge'"),
        ({"H_layers": 0}, "puzzle_emb_ndim=0 and puzzle_emb_len=16"),
        ({"puzzle_emb_ndim": 513, "puzzle_emb_len": 1}, "from 1 to 512"),
        ({"H_layers": 0, "architecture": "hrm"}, "H_layers=0.*blocks of its own.*at least 1"),
        ({"H_layers": -1}, "H_layers=-1"),
        ({"H_layers": 0, "mlp_t": True, "qk_norm": True}, "a mixer has no queries"),
        ({"position_tables": True}, "a task's name"),
    ],
)
def test_bad_configs_are_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        hrm.workload(hrm.Config.from_reference({"seq_len": 81, "vocab_size": 11, **changes}), 1)


def test_wide_flytes_are_refused_as_weights():
    with pytest.raises(ValueError, match=r"flyte40.*flyte16, flyte24"):
        hrm.init(jax.random.key(0), CONFIG, fj.flyte40)
