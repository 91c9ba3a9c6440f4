"""Answers at the first halt and after all steps, against a float64 oracle."""

import dataclasses
from typing import NamedTuple

import chex
import jax
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import hrm
from hrm import parallel, tasks
from hrm.model import forward
from tests.hrm_tests import models, oracle
from tests.hrm_tests.models import random_batch, random_weights

pytestmark = pytest.mark.unoptimised

CONFIG = models.config(num_puzzle_identifiers=3)
COUNT = 64


class Exam(NamedTuple):
    """A model, its puzzles, and the oracle's logits and q_halt by segment and puzzle."""

    weights: dict
    params: dict
    puzzles: tuple
    logits: np.ndarray
    q_halt: np.ndarray

    @property
    def first_halt(self):
        halts = self.q_halt > 0
        return np.where(halts.any(0), halts.argmax(0) + 1, CONFIG.halt_max_steps)

    def answers(self, steps):
        rows = np.arange(COUNT)
        return self.logits[steps - 1, rows], self.q_halt[steps - 1, rows], steps


@pytest.fixture(scope="module")
def exam():
    """Some puzzles halt at each segment, and some never do."""
    state_dict, batch = random_weights(CONFIG, seed=1), random_batch(CONFIG, COUNT)
    puzzles, states, answers = (batch["inputs"], batch["puzzle_identifiers"]), None, []
    for _ in range(CONFIG.halt_max_steps):
        states, logits, q = oracle.segment(state_dict, CONFIG, *puzzles, states)
        answers.append((logits, q[:, 0]))
    logits, q_halt = map(np.stack, zip(*answers, strict=True))
    shift = np.float32(np.quantile(q_halt, 0.5)) + np.float32(1e-3)
    state_dict["q_head.bias"] -= shift
    params = hrm.from_state_dict(state_dict, CONFIG)
    exam = Exam(state_dict, params, puzzles, logits, q_halt - shift)
    assert set(exam.first_halt) == {1, 2, 3}
    assert not (exam.q_halt > 0).any(0).all()
    return exam


@pytest.mark.parametrize("batch_size", [1, np.int64(7), 128])
def test_each_puzzle_answers_at_its_first_halt_or_after_all_steps(exam, batch_size):
    for early_exit, steps in (True, exam.first_halt), (False, np.full(COUNT, 3)):
        answer = hrm.predict(exam.params, CONFIG, *exam.puzzles, early_exit, batch_size=batch_size)
        chex.assert_trees_all_close(tuple(answer), exam.answers(steps), atol=1e-4)


def test_a_halted_puzzle_costs_nothing_more_and_every_device_works(exam, monkeypatch):
    segment, devices = forward.segment, []

    def counted(params, config, plan, latents, x):
        jax.debug.callback(
            lambda i, _: devices.append(int(i)), jax.lax.axis_index(parallel.AXIS), x
        )
        return segment(params, config, plan, latents, x)

    monkeypatch.setattr(forward, "segment", counted)
    hrm.predict(exam.params, CONFIG, *exam.puzzles, batch_size=3)  # A width that is not yet traced.
    jax.effects_barrier()
    for device, steps in enumerate(exam.first_halt.reshape(-1, 4).T):
        rows = [0, 0, 0]  # When each is free for the next puzzle.
        for needed in steps:
            rows[np.argmin(rows)] += needed
        assert devices.count(device) == max(rows)


@pytest.fixture
def compilations():
    """A list that grows by one for each program that is compiled."""
    events = []

    def listen(event, _, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)


def test_other_numbers_of_puzzles_and_segments_compile_nothing(exam, compilations):
    def check(count, segments):
        config, rows = (
            dataclasses.replace(CONFIG, halt_max_steps=segments),
            np.arange(count) % COUNT,
        )
        inputs, ids = (x[rows] for x in exam.puzzles)
        ids = ids.astype(np.int64) if count % 2 else ids.tolist()
        answer = hrm.predict(exam.params, config, inputs, ids, most_confident=True, batch_size=7)
        expected = oracle.most_confident(exam.weights, config, *exam.puzzles)
        chex.assert_trees_all_close(tuple(answer), tuple(x[rows] for x in expected), atol=1e-3)

    check(1, 1), check(5, 1), check(17, 1)  # 1, 4 and 7 rows on each device.
    compilations.clear()
    for count in *range(1, 20), 63, 895, 896, 897:  # The queues hold 896.
        check(count, 1 + count % 6)
    assert not compilations
    jax.jit(lambda x: x + 1)(0)
    assert len(compilations) == 1


@pytest.mark.slow
def test_votes_match_the_oracle_in_any_order(exam):
    def predict(*puzzles):
        options = {
            "most_confident": True,
            "votes": 5,
            "task": "sudoku",
            "batch_size": 2,
        }
        return tuple(hrm.predict(exam.params, CONFIG, *puzzles, **options))

    symmetries = tasks.find("sudoku").symmetries(5, CONFIG.seq_len, CONFIG.vocab_size)
    expected = oracle.voted(exam.weights, CONFIG, *exam.puzzles, symmetries)
    for order in np.arange(COUNT), np.arange(COUNT)[::-1]:
        answer = predict(*(x[order] for x in exam.puzzles))
        chex.assert_trees_all_close(answer, tuple(x[order] for x in expected), atol=1e-3)
    chex.assert_trees_all_equal_shapes_and_dtypes(jax.eval_shape(predict, *exam.puzzles), answer)


def test_a_mesh_of_the_callers_does_not_get_in_the_way(exam):
    mesh = jax.make_mesh((2,), ("model",))
    with jax.set_mesh(mesh):
        params = jax.device_put(exam.params, P())
        answer = hrm.predict(params, CONFIG, *exam.puzzles, batch_size=7)
    chex.assert_trees_all_close(tuple(answer), exam.answers(exam.first_halt), atol=1e-4)


def test_a_function_under_grad_may_predict_on_constants(exam):
    def loss(scale):
        return scale * hrm.predict(exam.params, CONFIG, *exam.puzzles).steps[0].astype("float32")

    assert float(jax.grad(loss)(1.0)) == exam.first_halt[0]


def test_shard_map_divides_the_puzzles_over_devices(exam):
    mesh, rows = Mesh(jax.devices("cpu")[:4], ("data",)), P("data")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), rows, rows), out_specs=rows, check_vma=False)
    def predict(params, *puzzles):
        return hrm.predict(params, CONFIG, *puzzles, batch_size=8)

    answer = predict(jax.device_get(exam.params), *exam.puzzles)
    chex.assert_trees_all_close(tuple(answer), exam.answers(exam.first_halt), atol=1e-4)


@pytest.mark.parametrize("function", [hrm.apply, hrm.predict])
def test_puzzles_on_an_explicit_axis_are_sent_to_shard_map(exam, function):
    mesh, rows = Mesh(jax.devices("cpu")[:4], ("data",), (AxisType.Explicit,)), P("data")
    params = jax.device_get(exam.params)
    puzzles = jax.device_put(exam.puzzles, NamedSharding(mesh, rows))

    def answer(*puzzles):
        return function(params, CONFIG, *puzzles)

    with pytest.raises(ValueError, match=r"Explicit mesh axis 'data'.*shard_map"):
        answer(*puzzles)
    remedy = jax.shard_map(answer, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
    chex.assert_tree_shape_prefix(jax.eval_shape(remedy, *puzzles), (COUNT,))


def test_no_puzzles_get_no_answers(exam):
    answer = hrm.predict(exam.params, CONFIG, *(x[:0] for x in exam.puzzles))
    assert [x.shape for x in answer] == [(0, 16, 6), (0,), (0,)]


@pytest.mark.parametrize(
    ("inputs", "ids", "message"),
    [
        (np.ones((2, 81), int), [0, 0], r"\(2, 81\).*\(batch, 16\)"),
        (np.ones((2, 16), int), [0], r"shape \(1,\)"),
        (np.full((1, 16), 6), [0], "Got 6 in inputs, but vocab_size is 6"),
        (np.ones((1, 16), int), [-1], "Got -1 in puzzle_identifiers"),
        (np.ones((1, 16)), [0], "float32. Pass integers"),
    ],
)
def test_bad_puzzles_are_refused(inputs, ids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hrm.predict({}, CONFIG, inputs, ids)


@pytest.mark.parametrize("batch_size", [0, 2.5])
def test_bad_batch_sizes_are_refused(exam, batch_size):
    with pytest.raises(ValueError, match=f"batch_size={batch_size}"):
        hrm.predict(exam.params, CONFIG, *exam.puzzles, batch_size=batch_size)


def test_an_identifier_beyond_the_puzzle_table_is_refused(exam):
    params = exam.params | {"puzzle_emb": {"weights": exam.params["puzzle_emb"]["weights"][:1]}}
    config, batch = models.config(num_puzzle_identifiers=9), random_batch(CONFIG, 8)
    inputs, both_sizes = batch["inputs"], "has 1 row, .* num_puzzle_identifiers=9"
    for function in hrm.predict, hrm.apply, jax.jit(hrm.predict, static_argnums=1):
        with pytest.raises(ValueError, match=both_sizes):
            function(params, config, inputs, np.full(8, 7))
    state = hrm.init_training.eval_shape(config, models.RECIPE, params)
    with pytest.raises(ValueError, match=both_sizes):
        hrm.train_step.trace(state, batch, config, models.RECIPE)

    in_the_table = jax.eval_shape(lambda: hrm.predict(params, config, inputs, np.zeros(8, int)))
    assert in_the_table.logits.shape == (8, 16, 6)
