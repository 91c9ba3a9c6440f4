"""Answers to puzzles, and their scores on a dataset."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.typing import ArrayLike

from hrm import act, losses, model, parallel
from hrm.config import Config
from hrm.data import Dataset
from hrm.memory import Plan
from hrm.parallel import BY_ROWS, WHOLE
from hrm.weights import Params


class Prediction(NamedTuple):
    """Each puzzle's answer: its token logits, the logit of its being right, and its segments."""

    logits: jax.Array
    q_halt: jax.Array
    steps: jax.Array


@dataclasses.dataclass(frozen=True)
class Scores:
    """Means over `count` puzzles: of exact answers, right tokens, right halting, and segments."""

    count: int
    exact_accuracy: float
    accuracy: float
    q_halt_accuracy: float
    steps: float


class Evaluation(NamedTuple):
    first_halt: Scores
    all_steps: Scores


def predict(
    params: Params,
    config: Config,
    inputs: ArrayLike,
    puzzle_identifiers: ArrayLike,
    early_exit: bool = True,
    plan: Plan | None = None,
) -> Prediction:
    """Answers a batch of puzzles.

    Args:
      params: The weights.
      config: The model.
      inputs: Tokens, (batch, seq_len).
      puzzle_identifiers: Rows of the puzzle embedding, (batch,).
      early_exit: Whether a puzzle's answer is that of its first segment with q_halt > 0. Otherwise,
        or if it has none, the answer is that of segment `halt_max_steps`.
      plan: As in `apply`.
    """
    tokens, ids = jnp.asarray(inputs), jnp.asarray(puzzle_identifiers)
    model.check_shapes(config, tokens, ids)
    _check_range("inputs", inputs, "vocab_size", config)
    _check_range("puzzle_identifiers", puzzle_identifiers, "num_puzzle_identifiers", config)
    plan = plan or model.default_plan(config, len(tokens))
    first_halt, last = _deliberate(params, config, plan, tokens, ids, early_exit)
    return first_halt if early_exit else last


def evaluate(
    params: Params,
    config: Config,
    plan: Plan,
    mesh: Mesh,
    dataset: Dataset,
    batch_size: int,
    max_batches: int | None = None,
) -> Evaluation:
    """Scores the answers at the first halt and after all steps. `params` must be on `mesh`."""
    sums = [
        _score(params, parallel.place(batch, mesh, BY_ROWS), config, plan, mesh)
        for batch in itertools.islice(dataset.test_batches(batch_size), max_batches)
    ]
    totals = jax.tree.map(lambda *parts: float(np.sum(parts, dtype=float)), *jax.device_get(sums))
    return Evaluation(*map(means, totals))


def means(sums: dict[str, float]) -> Scores:
    count = int(sums["count"])
    _, *fields = dataclasses.fields(Scores)
    return Scores(count, *(sums[field.name] / max(count, 1) for field in fields))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _score(
    params: Params, batch: act.Batch, config: Config, plan: Plan, mesh: Mesh
) -> list[losses.Sums]:
    @jax.shard_map(mesh=mesh, in_specs=(WHOLE, BY_ROWS), out_specs=WHOLE, check_vma=False)
    def score(params: Params, batch: act.Batch) -> list[losses.Sums]:
        inputs, labels, ids = batch["inputs"], batch["labels"], batch["puzzle_identifiers"]
        answers = _deliberate(params, config, plan, inputs, ids, False)
        every_row = jnp.ones(len(ids), bool)
        sums = [losses.metrics(a.logits, a.q_halt, a.steps, labels, every_row) for a in answers]
        return lax.psum(sums, parallel.AXIS)

    return score(params, batch)


class _Progress(NamedTuple):
    step: jax.Array
    latents: model.Latents
    first_halt: Prediction
    last: Prediction


@functools.partial(jax.jit, static_argnums=(1, 2))
def _deliberate(
    params: Params, config: Config, plan: Plan, inputs: jax.Array, ids: jax.Array, early_exit: bool
) -> tuple[Prediction, Prediction]:
    """Returns the answers at the first halt, and those of the last segment that ran."""
    x = model.embed(params, config, inputs, model.puzzle_rows(params, config, ids))

    def goes_on(progress: _Progress) -> jax.Array:
        all_halted = jnp.all(progress.first_halt.q_halt > 0)
        return (progress.step < config.halt_max_steps) & ~(all_halted & early_exit)

    def advance(progress: _Progress) -> _Progress:
        step, earlier = progress.step + 1, progress.first_halt
        latents, outputs = model.segment(params, config, plan, progress.latents, x)
        last = Prediction(outputs.logits, outputs.q_halt, jnp.full(len(ids), step))
        return _Progress(step, latents, act.where_rows(earlier.q_halt > 0, earlier, last), last)

    logits = jnp.zeros((*inputs.shape, config.vocab_size), jnp.float32)
    blank = Prediction(logits, jnp.zeros(len(ids), jnp.float32), jnp.zeros(len(ids), jnp.int32))
    start = _Progress(jnp.int32(0), model.initial_latents(params, config, len(ids)), blank, blank)
    end = lax.while_loop(goes_on, advance, start)
    return end.first_halt, end.last


def _check_range(name: str, values: ArrayLike, field: str, config: Config) -> None:
    if isinstance(values, jax.core.Tracer):
        return
    values, limit = np.asarray(values), getattr(config, field)
    if len(strays := values[(values < 0) | (values >= limit)]):
        raise ValueError(
            f"Got {strays[0]} in {name}, but {field} is {limit}. Use values from 0 to {limit - 1}."
        )
