"""The benchmark of the HRM reports every contender, and times no wrong result."""

import json
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hrm
from benchmarks import hrm_loop, hrm_solving, hrm_steps, timing
from hrm import data
from hrm.checkpoints.checkpoint import Checkpoint
from hrm.config import DATA_FIELDS
from hrm.tiers import memory
from hrm.training.presets import Preset
from tests.benchmarks_tests.binaries import benchmark
from tests.hrm_tests import models
from tests.hrm_tests.models import CONFIG, RECIPE, random_batch, random_weights


@pytest.mark.slow
@pytest.mark.unoptimised
def test_steps_are_timed_beside_plain_xla(tmp_path):
    flags = "--preset=tiny", "--seq_len=16", "--batch_size=2", "--routings=split", "--kernels=2"
    run = benchmark("hrm", *flags, f"--out={tmp_path}/hrm.json")
    assert run.returncode == 0, run.stderr
    plain, split, *kernels = json.loads((tmp_path / "hrm.json").read_text())["rows"]
    assert [row["contender"] for row in kernels] == ["plain XLA"] * 2 + ["split"] * 2
    assert split["step_speedup"] == pytest.approx(plain["step_ms"] / split["step_ms"], rel=1e-3)
    assert split["gradient_error"] < 0.05
    assert split.keys() - plain.keys() == {"first_step_s", "logits_error", "gradient_error"}


@pytest.mark.slow
@pytest.mark.unoptimised
def test_a_step_with_a_wrong_gradient_is_not_timed(monkeypatch):
    swiglu = memory.LevelPlan.swiglu

    def without_gradient(plan, x):
        return swiglu(plan, x if plan.implementation == "xla" else jax.lax.stop_gradient(x))

    monkeypatch.setattr(memory.LevelPlan, "swiglu", without_gradient)
    with pytest.raises(ArithmeticError, match="The H gradient has an error"):
        hrm_steps.benchmark(
            models.config(halt_max_steps=1, puzzle_emb_ndim=0), hrm.Recipe(1, 3), ["H"], 1
        )


@pytest.mark.slow
@pytest.mark.unoptimised
def test_the_training_loop_is_timed_beside_the_bare_step(tmp_path, monkeypatch):
    models.command("data", "--generate=sudoku4", "--count=40", f"--out={tmp_path}/data")
    shape = {k: v for k, v in vars(CONFIG).items() if k not in DATA_FIELDS}
    dataset = data.load(tmp_path / "data", "train")
    read = data.Dataset.training_batch
    monkeypatch.setattr(data.Dataset, "training_batch", lambda *a: time.sleep(0.3) or read(*a))
    preset = Preset(shape, vars(RECIPE), 100)  # The tests of `train` compile this step too.
    (row,) = hrm_loop.benchmark(preset, dataset, RECIPE.batch_size, RECIPE.steps, ["L"])
    assert row["loop_ms"] >= 295  # It waits for its data.
    assert row["loop_over_bare"] == pytest.approx(row["loop_ms"] / row["bare_ms"])


@pytest.mark.unoptimised
def test_solving_is_checked_and_then_timed(monkeypatch):
    eager_to_halt = random_weights(CONFIG) | {"q_head.bias": np.float32([50, 0])}
    checkpoint = Checkpoint(hrm.from_state_dict(eager_to_halt, CONFIG), CONFIG)
    puzzles = random_batch(CONFIG, 12)
    halting, whole = hrm_solving.benchmark(checkpoint, puzzles, 5, ["L"])
    assert (halting["mean_steps"], whole["mean_steps"]) == (1, CONFIG.halt_max_steps)

    predict = hrm.predict
    monkeypatch.setattr(
        hrm, "predict", lambda *args, **kw: predict(*args[:4], False, args[5], **kw)
    )
    with pytest.raises(ArithmeticError, match="L, first halt"):
        hrm_solving.benchmark(checkpoint, puzzles, 5, ["L"])


def test_the_profile_names_kernels_and_not_the_loops_around_them():
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: jnp.sort(x, axis=0).T, x))
    x = loop(jnp.ones((256, 256)))
    names = [name for name, _ in timing.by_kernel(lambda: loop(x))]
    assert any("sort" in name.lower() for name in names), names
    assert "while" not in names


def test_a_mistake_gets_a_message_and_no_traceback():
    run = benchmark("hrm", "--checkpoint=run")
    assert (run.returncode, run.stderr.splitlines()[-1][:6]) == (1, "error:")
    assert "Give --data too" in run.stderr
