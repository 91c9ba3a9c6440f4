"""Local mixing in training and in the plan. test_trm.py holds it to the oracle."""

import dataclasses

import jax
import numpy as np
import pytest

import flyte_jax as fj
import hrm
from hrm.model import forward
from hrm.training import updates
from hrm.training.presets import PRESETS
from tests.hrm_tests.models import QUICK, QUICK_RECIPE, random_batch

MAZE = hrm.Config(900, 6, **PRESETS["quick"].for_task("maze").config_for("maze"))


def test_adam_trains_the_taps_as_flytes():
    config = dataclasses.replace(QUICK, local_mixing=True)
    state = hrm.init_training(config, QUICK_RECIPE)
    before = np.asarray(fj.decode(state.params["L_level"]["layers"]["0"]["local"]["taps"]))
    assert updates._trainers(fj.decode_tree(state.params))["L_level"]["layers"]["0"]["local"] == {
        "taps": "adam"
    }
    state, _ = hrm.train_step(state, random_batch(config, 8), config, QUICK_RECIPE)
    after = state.params["L_level"]["layers"]["0"]["local"]["taps"]
    assert after.format == fj.flyte24
    assert (np.asarray(fj.decode(after)) != before).all()


def test_the_plan_fuses_what_lies_on_either_side_of_the_convolution():
    plan = forward.default_plan(MAZE, 32)
    assert [part for part, setting in plan.L.fusion._asdict().items() if setting] == [
        "attention",
        "swiglu",
        "norm",
        "qkv",
    ]
    (event,) = (event for event in plan.manager.get_events() if event.name == "L.local")
    assert (event.kind, event.nbytes) == ("alloc_dram", 2 * 32 * 900 * 128 * 2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"seq_len": 899}, "no square"), ({"num_heads": 64}, "multiple of 4")],
)
def test_refusals(changes, message):
    with pytest.raises(ValueError, match=message):
        dataclasses.replace(MAZE, **changes)


@pytest.mark.gpu
def test_the_fused_block_agrees_with_its_twins():
    config = dataclasses.replace(MAZE, L_cycles=1)
    params, batch = hrm.init(jax.random.key(0), config), random_batch(config, 4)

    def logits(implementation):
        plan = hrm.MemoryTierManager().plan(hrm.workload(config, 4), "L", implementation)
        apply = jax.jit(hrm.apply, static_argnames=("config", "plan"))
        return apply(params, config, batch["inputs"], batch["puzzle_identifiers"], plan=plan)[
            1
        ].logits

    fused, twins = logits("mosaic_gpu"), logits("xla")
    assert np.linalg.norm(fused - twins) < 0.03 * np.linalg.norm(twins)
