"""The training step: on several devices, at a million identifiers, and on a GPU."""

import re
from unittest import mock

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

import flyte_jax as fj
import hrm
from hrm import parallel, tasks
from hrm.model import weights
from hrm.training import step
from hrm.training.presets import PRESETS
from pallas_kernels.transformer.attention import twin as attention_twin
from tests.hrm_tests import models
from tests.hrm_tests.models import CONFIG, RECIPE, by_name, random_batch, random_weights
from tests.products import as_if_on

MILLION = models.config(num_puzzle_identifiers=1_000_000)
IDS = np.int32([0, 999_999, 7, 0, 5, 7, 999_999, 0])  # Each repeat is on another of four devices.
COMPRESSED = models.recipe(moment_format="flyte24")


def train_on_cpus(count, microbatches=1):
    """Returns the states before and after three steps, their sums, and the program."""
    mesh = Mesh(jax.devices("cpu")[:count], ("data",))
    rows = 8 // count // microbatches
    plan = hrm.MemoryTierManager().plan(hrm.workload(MILLION, rows), "split", "xla")
    params = hrm.from_state_dict(random_weights(CONFIG), CONFIG, "flyte24")
    params["puzzle_emb"] = {"weights": np.full((1_000_000, 8), 0.25, np.float32)}
    first = parallel.fetch(hrm.init_training(MILLION, COMPRESSED, params))
    batches = [random_batch(CONFIG, 8, seed) | {"puzzle_identifiers": IDS} for seed in range(3)]
    state, history = parallel.place(first, mesh, step.STATE_SPECS), []
    arguments = state, batches[0], MILLION, COMPRESSED, plan, mesh
    program = hrm.train_step.lower(*arguments, microbatches=microbatches).compile()
    for batch in batches:
        state, sums = program(state, batch)
        history.append(parallel.fetch((state, sums)))
    return first, history, program


@pytest.fixture(scope="module")
def on_one():
    return train_on_cpus(1)


@pytest.fixture(scope="module")
def on_four():
    return train_on_cpus(4)


@pytest.mark.slow
def test_four_devices_match_one(on_one, on_four):
    decode = jax.jit(fj.decode_tree)
    chex.assert_trees_all_close(decode(on_four[1]), decode(on_one[1]), atol=3e-4, rtol=1e-4)
    tables = (run[1][-1][0].params["puzzle_emb"] for run in (on_four, on_one))
    chex.assert_trees_all_equal(*tables)


@pytest.mark.slow
def test_microbatches_give_the_same_updates(on_one):
    _, history, _ = train_on_cpus(2, microbatches=2)
    decode = jax.jit(fj.decode_tree)
    chex.assert_trees_all_close(decode(history), decode(on_one[1]), atol=3e-4, rtol=1e-4)


@pytest.mark.slow
def test_microbatches_need_less_memory():
    recipe = models.recipe(batch_size=512)
    state = hrm.init_training.eval_shape(CONFIG, recipe)

    def temporaries(parts):
        step = hrm.train_step.lower(state, state.carry.batch, CONFIG, recipe, microbatches=parts)
        return step.compile().memory_analysis().temp_size_in_bytes

    assert temporaries(8) < temporaries(1) / 3


@pytest.mark.slow
def test_the_embedding_is_updated_in_place(on_one, on_four):
    for first, history, program in on_one, on_four:
        before, after = (s.params["puzzle_emb"]["weights"] for s in (first, history[-1][0]))
        assert np.flatnonzero((before != after).any(axis=1)).tolist() == [0, 5, 7, 999_999]
        memory = program.memory_analysis()
        assert memory.alias_size_in_bytes > before.nbytes > 10 * memory.temp_size_in_bytes
        makers = re.findall(r"= f32\[1000000,8\]\S* ([\w-]+)\(", program.as_text())
        assert "parameter" in makers
        assert not {"copy", "broadcast", "all-reduce", "add"} & set(makers)


@pytest.mark.slow
def test_the_first_update_follows_the_recipe(on_one):
    first, [(state, _), *_], _ = on_one
    rate = RECIPE.lr / RECIPE.lr_warmup_steps
    before, after, average = (by_name(x) for x in (first.params, state.params, state.average))
    m = by_name(state.optimizer.inner[0].m)
    assert m.keys() == average.keys() == by_name(weights.dense_part(first.params)).keys()
    for name in m:
        # At first m is a tenth of the gradient, and the corrected v is its square.
        change = np.sign(m[name]) * np.arctan(0.1) / 0.1 + before[name]
        chex.assert_trees_all_close(after[name], before[name] - rate * change, atol=5e-5)
        chex.assert_trees_all_close(
            average[name], 0.1 * before[name] + 0.9 * after[name], atol=5e-5
        )
    chex.assert_trees_all_equal(after["H_init"], before["H_init"])
    moves = after["puzzle_emb.weights"][IDS] - 0.25 * (1 - rate)
    chex.assert_trees_all_close(abs(moves), np.full((8, 8), rate), atol=1e-6)
    assert state.optimizer.inner[0].v["lm_head"]["weight"].format == fj.flyte24


@pytest.mark.slow
def test_rows_keep_their_augmented_puzzle_until_they_halt(on_one):
    _, [(one, _), (two, _), _], _ = on_one
    offered, taken = random_batch(CONFIG, 8)["inputs"], one.carry.batch["inputs"]
    assert (offered != taken).any(axis=1).all()
    chex.assert_trees_all_equal((offered == 1).sum(1), (taken == 1).sum(1))
    kept = (taken == two.carry.batch["inputs"]).all(axis=1)
    chex.assert_trees_all_equal(kept, ~one.carry.halted)


def test_extra_clues_come_from_the_labels_and_are_often_few():
    inputs, labels = np.ones((2000, 81), np.int32), np.full((2000, 81), 7, np.int32)
    labels[:, 0] = -100
    batch = step._add_clues(jax.random.key(0), {"inputs": inputs, "labels": labels}, 0.5)
    assert set(np.unique(batch["inputs"])) == {1, 7}
    shares = np.mean(np.asarray(batch["inputs"])[:, 1:] == 7, axis=1)
    assert (shares.mean(), np.median(shares)) == pytest.approx((0.5 / 3, 0.5 / 4), abs=0.015)


@pytest.mark.parametrize("extra_clues", [0, 1])
def test_a_step_trains_on_the_clues_that_the_recipe_adds(extra_clues):
    batch = random_batch(CONFIG, 8) | {"inputs": np.ones((8, 16), np.int32)}
    recipe = models.recipe(extra_clues=extra_clues, augment=False)
    state = step.TrainState(np.int32(0), None, None, None, None)
    with mock.patch.object(step, "_update", lambda *args: args[-3]["inputs"]):
        taken = hrm.train_step.__wrapped__(state, batch, CONFIG, recipe)
    assert ((taken == 1) | (taken == batch["labels"])).all()
    assert np.int32((taken != 1).any()) == extra_clues


def test_a_step_adds_no_clues_to_a_task_that_takes_none():
    state = hrm.init_training.eval_shape(CONFIG, RECIPE)
    recipe = models.recipe(extra_clues=0.5, augment=False)
    with pytest.raises(ValueError, match="the task takes none"):
        hrm.train_step.trace(state, random_batch(CONFIG, 8), CONFIG, recipe, task=tasks.find(None))


@pytest.mark.parametrize(
    ("rows", "devices", "axis", "message"),
    [
        (4, 1, "data", r"\(4, 16\).*\(8, 16\)"),
        (8, 3, "data", "batch_size=8, which 3 devices"),
        (8, 2, "x", 'Mesh.devices, ."data",'),
    ],
)
def test_mismatches_are_refused(rows, devices, axis, message):
    state = hrm.init_training.eval_shape(CONFIG, RECIPE)
    mesh = Mesh(jax.devices("cpu")[:devices], (axis,))
    with pytest.raises(ValueError, match=message):
        hrm.train_step.trace(state, random_batch(CONFIG, rows), CONFIG, RECIPE, mesh=mesh)


def lowered_for_h100(routing, seq_len=81, **changes):
    """Returns the text of a shallow `small` model's step, for two H100s."""
    shallow = {"H_layers": 1, "L_layers": 1, "H_cycles": 1, "L_cycles": 1, "expansion": 1.5}
    config = hrm.Config(seq_len, 11, **PRESETS["small"].config | shallow | changes)
    recipe = hrm.Recipe(**PRESETS["small"].recipe)
    state = hrm.init_training.eval_shape(config, recipe)
    plan = hrm.MemoryTierManager().plan(hrm.workload(config, recipe.batch_size // 2), routing)
    with as_if_on(axis_type=AxisType.Auto, data=2):
        mesh = jax.sharding.get_abstract_mesh()
        traced = hrm.train_step.trace(state, state.carry.batch, config, recipe, plan, mesh)
        return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.lowering
@pytest.mark.slow
def test_the_split_full_precision_step_runs_on_the_kernels():
    text = lowered_for_h100("split", forward_dtype="float32", halt_max_steps=1)
    kernels = re.findall(r"@mosaic_gpu_v2.*?(flyte_\w+?)_mosaic_gpu", text)
    for family in "flyte_gemm", "flyte_rms_norm", "flyte_swiglu", "flyte_transfer":
        assert any(name.startswith(family) for name in kernels), (family, set(kernels))
    assert "cudnn" not in text


@pytest.mark.lowering
def test_unfused_attention_runs_on_cudnn_and_pads_an_odd_length_only_for_a_gradient():
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    with mock.patch.object(cudnn, "check_cudnn_version", return_value=91200):
        text = lowered_for_h100("H", seq_len=16)  # With the prefix, an odd length.
    calls = set(re.findall(r"__cudnn\$(\w+).* : \(tensor<128x(\d+)x", text))
    assert calls == {("fmhaSoftmax", "17"), ("fmhaSoftmax", "18"), ("fmhaSoftmaxBackward", "18")}


def test_the_padding_for_cudnn_changes_neither_result_nor_gradient(monkeypatch):
    attend = jax.nn.dot_product_attention

    def stand_in(*qkv, implementation, **options):
        return attend(*qkv, implementation="xla", **options)

    def with_gradients(attention):
        y, pull_back = jax.vjp(attention, *qkv)
        return attention(*qkv), y, pull_back(g)

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    *qkv, g = np.random.default_rng(0).standard_normal((4, 2, 5, 2, 8), np.float32)
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        padded, plain = map(with_gradients, (attention_twin.in_cudnn, attention_twin.in_xla))
    chex.assert_trees_all_close(padded, plain, atol=1e-5)


@pytest.mark.gpu
def test_the_split_full_precision_mode_trains_on_a_gpu():
    config = models.config(hidden_size=128, puzzle_emb_ndim=128)
    recipe = models.recipe(steps=60, batch_size=32, lr=1e-3, augment=False)
    plan = hrm.MemoryTierManager().plan(hrm.workload(config, 32), "split", "mosaic_gpu")
    batch = random_batch(config, 32)
    batch["labels"] = batch["inputs"]
    state, history = hrm.init_training(config, recipe), []
    lowered = hrm.train_step.lower(state, batch, config, recipe, plan)
    assert "flyte_gemm" in lowered.as_text()
    program = lowered.compile()
    for _ in range(recipe.steps):
        state, sums = program(state, batch)
        history.append(float(sums["lm_loss"]))
    assert history[-1] < history[0] / 2
