"""A model's scores on a dataset."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from hrm import parallel
from hrm.config import Config
from hrm.data import Dataset
from hrm.model import segments, voting
from hrm.model.architecture import Params, Sums, architecture_of
from hrm.model.segments import Choices
from hrm.parallel import BY_ROWS, WHOLE
from hrm.tasks import Symmetries
from hrm.tiers.memory import Plan
from hrm.training import losses
from hrm.training.act import Batch

_SAMPLE_SEED = 2**31  # No recipe has this seed, so the sample is not a run's first batches.


@dataclasses.dataclass(frozen=True)
class Scores:
    """Means over `count` puzzles: of exact answers, right tokens, right halting, and segments."""

    count: int
    exact_accuracy: float
    accuracy: float
    q_halt_accuracy: float
    steps: float


class Evaluation(NamedTuple):
    """The scores of the answers at the first halt, and of those after all segments."""

    first_halt: Scores
    all_steps: Scores


class Answers(NamedTuple):
    """A batch's q_halt, (batch,), its segments, (batch,), and its tokens, (batch, seq_len)."""

    q_halt: jax.Array
    steps: jax.Array
    tokens: jax.Array


class Budget(NamedTuple):
    """The work on one puzzle: it runs for `segments` under each of `votes` symmetries."""

    segments: int
    votes: int = 1

    def blocks(self, config: Config) -> int:
        """Returns how many evaluations of a block that takes."""
        counts = architecture_of(config).counts(config)
        return self.votes * self.segments * (counts.l_blocks + counts.h_blocks)


def evaluate(
    params: Params, config: Config, plan: Plan, mesh: Mesh, batches: Iterable[Batch]
) -> Evaluation:
    """Scores the answers to the puzzles in `batches`. `params` must be on `mesh`."""
    stops, sums = np.array([config.halt_max_steps], np.int32), []
    for batch in batches:
        placed = parallel.place(batch, mesh, BY_ROWS)
        rows = placed["inputs"], placed["puzzle_identifiers"], None
        (answers,) = _run(params, segments.any_length(config), plan, mesh, rows, stops)
        sums.append(metrics(answers, placed["labels"], config.vocab_size))
        parallel.limit_queue(sums)
    first_halt, all_steps, _ = total(sums)
    return Evaluation(first_halt, all_steps)


def answer(
    params: Params,
    config: Config,
    plan: Plan,
    mesh: Mesh,
    batch_size: int,
    inputs: np.ndarray,
    ids: np.ndarray,
    budgets: Sequence[Budget],
    symmetries: Symmetries | None,
) -> list[Choices[Answers]]:
    """Returns the puzzles' answers within each budget. Work that budgets share is done once.

    Args:
      params: The weights, on `mesh`.
      config: The model. Its `halt_max_steps` is not read.
      plan: That of one device's rows.
      mesh: The devices.
      batch_size: The rows that run at a time, on all devices together. A row is one vote.
      inputs: Tokens, (puzzles, seq_len).
      ids: The puzzles' identifiers, (puzzles,).
      budgets: The numbers of segments and of votes.
      symmetries: One for each vote of the budget with the most, or None if that has one vote.
    """
    count, votes = len(ids), max(budget.votes for budget in budgets)
    stops, batches = sorted({budget.segments for budget in budgets}), []
    # Rows go vote by vote, so none needs more segments than the first of its batch.
    for start in range(0, votes * count, batch_size):
        vote, puzzle = np.divmod(np.arange(start, start + batch_size), count)
        needed = max(budget.segments for budget in budgets if budget.votes > vote[0])
        rows = inputs[puzzle], ids[puzzle], symmetries and symmetries.take(vote % votes)
        rows, own_stops = parallel.place(rows, mesh, BY_ROWS), np.minimum(stops, needed, dtype="i4")
        batches.append(_run(params, segments.any_length(config), plan, mesh, rows, own_stops))

    def by_puzzle(*parts: np.ndarray) -> np.ndarray:
        rows = np.concatenate(parts)[: votes * count]
        return rows.reshape(votes, count, *rows.shape[1:]).swapaxes(0, 1)

    after = dict(zip(stops, jax.tree.map(by_puzzle, *jax.device_get(batches)), strict=True))
    return [
        Choices(*jax.device_get([_elect(cast, budget.votes) for cast in after[budget.segments]]))
        for budget in budgets
    ]


@functools.partial(jax.jit, static_argnums=2)
def metrics(answers: Choices[Answers], labels: jax.Array, vocab_size: int) -> Choices[Sums]:
    """Returns the sums of `losses.metrics` over the puzzles that have labels."""

    def sums(q_halt: jax.Array, steps: jax.Array, tokens: jax.Array) -> Sums:
        logits, every_row = jax.nn.one_hot(tokens, vocab_size), jnp.ones(len(labels), bool)
        return losses.metrics(logits, q_halt, steps, labels, every_row)

    return Choices(*itertools.starmap(sums, answers))


def total(sums: Sequence[Choices[Sums]]) -> Choices[Scores]:
    """Returns the scores of all batches, given the `metrics` of each."""
    totals = jax.tree.map(lambda *parts: float(np.sum(parts, dtype=float)), *jax.device_get(sums))
    return Choices(*map(means, totals))


def means(sums: dict[str, float]) -> Scores:
    """Divides the sums of `losses.metrics` by their count."""
    count = int(sums["count"])
    _, *fields = dataclasses.fields(Scores)
    return Scores(count, *(sums[field.name] / max(count, 1) for field in fields))


def validation_batches(
    dataset: Dataset, batch_size: int, count: int, *, held_out: bool
) -> list[Batch]:
    """Returns at most `count` batches that stand for a dataset, and always the same ones.

    They are its first examples if that covers it, or if it is `held_out` and each example is a
    group of its own. Otherwise they are a sample across its groups, because neighbouring examples
    may be variants of one puzzle.
    """
    is_flat = len(dataset) == dataset.description.total_groups
    if len(dataset) <= count * batch_size or (held_out and is_flat):
        return list(itertools.islice(dataset.test_batches(batch_size), count))
    sample = dataset.training_batch(0, count * batch_size, _SAMPLE_SEED)
    starts = range(0, count * batch_size, batch_size)
    return [{name: x[i : i + batch_size] for name, x in sample.items()} for i in starts]


_Rows = tuple[jax.Array, jax.Array, Symmetries | None]  # Inputs, identifiers and symmetries.


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _run(
    params: Params, config: Config, plan: Plan, mesh: Mesh, rows: _Rows, stops: jax.Array
) -> list[Choices[Answers]]:
    """Returns the rows' answers, mapped back, after each number of segments in `stops`."""

    @jax.shard_map(mesh=mesh, in_specs=(WHOLE, BY_ROWS, WHOLE), out_specs=BY_ROWS, check_vma=False)
    def on_device(params: Params, rows: _Rows, stops: jax.Array) -> list[Choices[Answers]]:
        inputs, ids, symmetries = rows
        inputs = symmetries.apply(inputs) if symmetries else inputs
        history = segments.in_lockstep(params, config, plan, inputs, ids, stops)

        def at(stop: int, answers: segments.Prediction) -> Answers:
            logits, q_halt, steps = (x[stop] for x in answers)
            tokens = logits.argmax(-1)
            return Answers(q_halt, steps, symmetries.undo(tokens) if symmetries else tokens)

        return [Choices(*(at(stop, answers) for answers in history)) for stop in range(len(stops))]

    return on_device(params, rows, stops)


@jax.jit
def _elect(cast: Answers, votes: int) -> Answers:
    """Returns the winner among each puzzle's first `votes` answers, (puzzles, answers, ...)."""
    count, answers = cast.q_halt.shape
    q_halt = jnp.where(jnp.arange(answers)[None] < votes, cast.q_halt, -jnp.inf)
    winners = voting.winners(cast.tokens, q_halt)
    return Answers(*(x[jnp.arange(count), winners] for x in cast))
