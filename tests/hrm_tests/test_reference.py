"""In float32, the models agree with every array that their authors' implementations produced."""

import json

import chex
import jax
import numpy as np
import optax
import pytest

import hrm
from hrm import optim
from hrm.model import forward, weights
from hrm.model.architectures.hrm import continue_target
from hrm.training import act
from hrm.training.sparse_embedding import sign_sgd
from tests.hrm_tests.models import by_name

FORMS = "hrm", "attention", "mlp"  # The HRM, and the TRM's two.
only_the_hrm = pytest.mark.parametrize("reference", ["hrm"], indirect=True)

apply = jax.jit(hrm.apply, static_argnums=1)


def assert_agrees(found, expected):
    found, expected = jax.tree.map(lambda x: np.asarray(x, np.float64), (found, expected))
    chex.assert_trees_all_equal_shapes(found, expected)
    chex.assert_trees_all_close(found, expected, atol=3e-5, rtol=0)


@pytest.fixture(scope="module", params=FORMS)
def reference(shared, request):
    """One model's arrays, grouped by the first part of their names."""
    is_hrm, groups = request.param == "hrm", {}
    prefix = "" if is_hrm else f"{request.param}/"
    with np.load(shared / "hrm" / ("reference.npz" if is_hrm else "trm_reference.npz")) as arrays:
        for name in (name for name in arrays if name.startswith(prefix)):
            group, _, rest = name.removeprefix(prefix).partition("/")
            groups.setdefault(group, {})[rest] = arrays[name]
    checked = {"config", "weights", "grads", "eval"}
    checked |= {f"{kind}{t}" for kind in ("batch", "step") for t in range(4 if is_hrm else 3)}
    assert groups.keys() == checked | ({"signsgd", "adam", "schedule"} if is_hrm else set())
    return groups


@pytest.fixture(scope="module")
def config(reference):
    return hrm.Config.from_reference(json.loads(str(reference["config"][""])))


@pytest.fixture(scope="module")
def params(reference, config):
    return hrm.from_state_dict(reference["weights"], config)


@pytest.fixture(scope="module")
def steps(reference, config, params):
    """The gradients and the result of each step with fixed weights."""
    plan = forward.default_plan(config, 4)

    def loss(dense, rows, params, carry):
        result = act.step(params | dense, config, plan, carry, rows, np.zeros(4, np.int32))
        return result.sums["loss"] / 4, result

    @jax.jit
    def step(params, carry, batch):
        carry = act.admit(params, config, carry, batch)
        rows = forward.puzzle_rows(params, config, carry.batch["puzzle_identifiers"])
        return jax.grad(loss, (0, 1), has_aux=True)(weights.dense_part(params), rows, params, carry)

    steps, carry = [], act.initial_carry(params, config, 4)
    for name in sorted(name for name in reference if name.startswith("batch")):
        steps.append(step(params, carry, reference[name]))
        carry = steps[-1][1].carry
    return steps


def test_training_steps(reference, config, params, steps):
    for t, (_, (carry, outputs, sums)) in enumerate(steps):
        found = {name if "loss" in name else f"metrics/{name}": x for name, x in sums.items()}
        found |= outputs._asdict() | carry.latents._asdict()
        found |= {"halted": carry.halted, "steps": carry.steps}
        if config.architecture == "hrm":
            puzzles = carry.batch["inputs"], carry.batch["puzzle_identifiers"]
            _, following = apply(params, config, *puzzles, carry.latents)
            is_last = carry.steps >= config.halt_max_steps
            found["target_q_continue"] = continue_target(following, is_last)
        assert_agrees(found, reference[f"step{t}"])


def test_gradients(reference, steps):
    dense, rows = steps[0][0]
    found = {f"inner.{name}": x for name, x in by_name(dense).items()}
    assert_agrees(found | {"local_puzzle_emb": rows}, reference["grads"])


@only_the_hrm
def test_sign_sgd(reference, params, steps):
    expected, ids = reference["signsgd"], reference["batch0"]["puzzle_identifiers"]
    rate, decay = float(expected["lr"]), float(expected["weight_decay"])
    table = jax.jit(sign_sgd)(params["puzzle_emb"]["weights"], ids, steps[0][0][1], rate, decay)
    assert_agrees(table, expected["weights_after"])


def test_evaluation(reference, config, params):
    batch = reference["batch0"]["inputs"], reference["batch0"]["puzzle_identifiers"]
    latents = forward.initial_latents(params, config, 4)
    for _ in range(config.halt_max_steps):
        latents, outputs = apply(params, config, *batch, latents)
    assert_agrees(outputs._asdict(), reference["eval"])
    answer = hrm.predict(params, config, *batch, early_exit=False)
    assert_agrees(
        answer, type(answer)(*map(reference["eval"].get, answer._fields[:2]), np.full(4, 3))
    )


@only_the_hrm
def test_adam_atan2(reference):
    optimizer = hrm.adam_atan2(*reference["adam"]["hyper"].tolist())
    history = [reference["adam"]["params"][0]]
    state, update = optimizer.init(history[0]), jax.jit(optimizer.update)
    for grads in reference["adam"]["grads"]:
        updates, state = update(grads, state, history[-1])
        history.append(optax.apply_updates(history[-1], updates))
    assert_agrees(np.stack(history), reference["adam"]["params"])


@only_the_hrm
def test_schedule(reference):
    assert_agrees(optim.warmup_cosine(np.arange(1, 21), 5, 20, 0.1), reference["schedule"]["lr"])
