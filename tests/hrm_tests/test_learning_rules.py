"""The losses, halting and the sparse update, where the reference vectors do not reach."""

import chex
import jax
import numpy as np
import pytest

import hrm
from hrm.model import forward
from hrm.model.architecture import Outputs
from hrm.model.architectures.hrm import ARCHITECTURE
from hrm.training import act, losses
from hrm.training.sparse_embedding import sign_sgd
from tests.hrm_tests import models
from tests.hrm_tests.models import random_batch, random_weights

pytestmark = pytest.mark.unoptimised


def test_stablemax_has_a_gradient_at_its_unused_pole():
    grad = jax.jit(jax.grad(lambda t: losses.log_stablemax(t)[0]))(np.float32([1, 0, -1]))
    slopes, total = np.array([1, 1, 1 / 4]), 2 + 1 + 1 / 2
    chex.assert_trees_all_close(grad, [1 / 2, 0, 0] - slopes / total, atol=1e-6)


def test_softmax_loss_averages_each_row_over_its_labels():
    logits = np.random.default_rng(0).standard_normal((3, 2, 4), np.float32)
    labels = np.int32([[1, 3], [2, -100], [-100, -100]])
    loss = jax.jit(losses.token_loss, static_argnums=0)("softmax_cross_entropy", logits, labels)
    log_p = np.float64(logits) - np.log(np.exp(np.float64(logits)).sum(-1, keepdims=True))
    lm_loss = -(log_p[0, 0, 1] + log_p[0, 1, 3]) / 2 - log_p[1, 0, 2]
    chex.assert_trees_all_close(loss, lm_loss, atol=1e-5)


@pytest.mark.parametrize(("max_steps", "terms"), [(1, 1), (3, 2)])
def test_the_halting_loss_has_a_continue_term_only_if_a_row_can_go_on(max_steps, terms):
    q, flags = np.zeros(3, np.float32), np.array([True, False, True])
    outputs, config = Outputs(None, q, q), models.config(halt_max_steps=max_steps)
    sums = ARCHITECTURE.halting_loss(config, outputs, flags, flags, lambda: outputs)
    expected = {"q_halt_loss": 3 * np.log(2), "q_continue_loss": (terms - 1) * 3 * np.log(2)}
    chex.assert_trees_all_close(sums, expected, atol=1e-5)


def test_exploration_is_uniform_from_two_steps_to_all():
    config = models.config(halt_max_steps=5, halt_exploration_prob=0.2)
    draws = jax.jit(act.draw_min_steps, static_argnums=(1, 2))(jax.random.key(0), config, 40_000)
    shares = np.bincount(draws) / 40_000
    chex.assert_trees_all_close(shares, np.array([0.8, 0, 0.05, 0.05, 0.05, 0.05]), atol=0.006)


@pytest.mark.parametrize(("max_steps", "halted"), [(3, [True, False]), (1, [True, True])])
def test_an_exploring_row_may_not_halt_before_the_last_step(max_steps, halted):
    config = models.config(halt_max_steps=max_steps)
    eager = random_weights(config) | {"q_head.bias": np.float32([50, -50])}

    @jax.jit
    def step(params, batch):
        carry = act.admit(params, config, act.initial_carry(params, config, 2), batch)
        rows = forward.puzzle_rows(params, config, batch["puzzle_identifiers"])
        return act.step(
            params, config, forward.default_plan(config, 2), carry, rows, np.int32([0, 2])
        )

    result = step(hrm.from_state_dict(eager, config), random_batch(config, 2))
    assert result.carry.halted.tolist() == halted
    assert (float(result.sums["q_continue_loss"]) == 0) == (max_steps == 1)


def test_sign_sgd_updates_each_id_present_once_from_its_summed_gradient():
    table = np.arange(10, dtype=np.float32).reshape(5, 2)
    ids = np.int32([3, 0, 3, 0, 3, 4])
    grads = np.float32([[1, 1], [1, -3], [1, 1], [-2, 1], [-5, 1], [0, 2]])
    expected = table.copy()
    expected[[0, 3, 4]] = 0.95 * table[[0, 3, 4]] - 0.1 * np.array([[-1, -1], [-1, 1], [0, 1]])
    updated = np.asarray(jax.jit(sign_sgd)(table, ids, grads, 0.1, 0.5))
    chex.assert_trees_all_close(updated, expected, atol=1e-6)
    chex.assert_trees_all_equal(updated[1:3], table[1:3])
