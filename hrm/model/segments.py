"""Loops over a model's segments.

Their lengths are traced values, and their memory does not grow with them.
"""

import dataclasses
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from hrm.config import Config
from hrm.model import forward
from hrm.model.architecture import Latents, Params
from hrm.tiers.memory import Plan

T = TypeVar("T")


class Prediction(NamedTuple):
    """The answers to puzzles.

    Attributes:
      logits: The logits of the tokens, (puzzles, seq_len, vocab_size).
      q_halt: The logit of an answer's being right, (puzzles,).
      steps: The segment that gave each answer, from 1, (puzzles,).
    """

    logits: jax.Array
    q_halt: jax.Array
    steps: jax.Array


class Choices(NamedTuple, Generic[T]):
    """A value for each way to choose the segment that answers.

    Attributes:
      first_halt: For the first segment with q_halt > 0, or else the last.
      all_steps: For the last segment.
      most_confident: For the first segment with the highest q_halt.
    """

    first_halt: T
    all_steps: T
    most_confident: T


class Rule(NamedTuple):
    """When a puzzle stops, and which segment answers. The fields are scalars, and may be traced.

    Attributes:
      segments: It stops after this many segments.
      early_exit: It also stops at its first segment with q_halt > 0.
      most_confident: The segment with the highest q_halt answers, and not the last that ran.
    """

    segments: ArrayLike
    early_exit: ArrayLike
    most_confident: ArrayLike


def any_length(config: Config) -> Config:
    """Returns one static argument for all configs that differ only in their number of segments."""
    return dataclasses.replace(config, halt_max_steps=1)


def blank(config: Config, count: int) -> Prediction:
    """Returns the answers of `count` puzzles before their first segment: all zero."""
    logits = jnp.zeros((count, config.seq_len, config.vocab_size), jnp.float32)
    return Prediction(logits, jnp.zeros(count, jnp.float32), jnp.zeros(count, jnp.int32))


_Progress = tuple[Latents, Choices[Prediction]]


def in_lockstep(
    params: Params, config: Config, plan: Plan, inputs: jax.Array, ids: jax.Array, stops: jax.Array
) -> Choices[Prediction]:
    """Runs all rows together, and returns their answers after each number of segments in `stops`.

    `stops` is int32 and sorted. Each array of the result has the leading axes (stops, puzzles).
    """
    x = forward.embed(params, config, inputs, ids)

    def advance(step: jax.Array, progress: _Progress) -> _Progress:
        latents, (first, _, best) = progress
        latents, outputs = forward.segment(params, config, plan, latents, x)
        last = Prediction(outputs.logits, outputs.q_halt, jnp.full(len(ids), step + 1, jnp.int32))
        first = forward.where_rows(first.q_halt > 0, first, last)
        best = forward.where_rows((step == 0) | (last.q_halt > best.q_halt), last, best)
        return latents, Choices(first, last, best)

    def run_to(progress: _Progress, stop: jax.Array) -> tuple[_Progress, Choices[Prediction]]:
        progress = lax.fori_loop(progress[1].all_steps.steps[0], stop, advance, progress)
        return progress, progress[1]

    none = blank(config, len(ids))
    start = forward.initial_latents(params, config, len(ids)), Choices(none, none, none)
    return lax.scan(run_to, start, stops)[1]


class _Rows(NamedTuple):
    """Each row's puzzle, and how far it has come. A row beyond the last puzzle is idle."""

    puzzle: jax.Array
    steps: jax.Array
    latents: Latents


def from_queue(
    params: Params,
    config: Config,
    plan: Plan,
    width: int,
    inputs: jax.Array,
    ids: jax.Array,
    count: ArrayLike,
    rule: Rule,
) -> Prediction:
    """Passes the first `count` puzzles through `width` rows. One that stops leaves its row free.

    The answers to any further puzzles, which are padding, mean nothing.
    """

    def starting(puzzle: jax.Array) -> _Rows:
        return _Rows(puzzle, jnp.zeros_like(puzzle), forward.initial_latents(params, config, width))

    def advance(progress: tuple[_Rows, Prediction]) -> tuple[_Rows, Prediction]:
        rows, answers = progress
        tokens, row_ids, best = (
            jnp.take(x, rows.puzzle, axis=0, mode="clip") for x in (inputs, ids, answers.q_halt)
        )
        x = forward.embed(params, config, tokens, row_ids)
        latents, outputs = forward.segment(params, config, plan, rows.latents, x)
        now = Prediction(outputs.logits, outputs.q_halt, rows.steps + 1)

        is_best = (rows.steps == 0) | (now.q_halt > best)
        places = jnp.where(is_best | jnp.logical_not(rule.most_confident), rows.puzzle, len(ids))
        answers = jax.tree.map(lambda old, new: old.at[places].set(new, mode="drop"), answers, now)

        stops = (now.steps == rule.segments) | ((now.q_halt > 0) & rule.early_exit)
        next_in_line = rows.puzzle.max() + jnp.cumsum(stops, dtype=jnp.int32)
        going_on = _Rows(rows.puzzle, now.steps, latents)
        return forward.where_rows(stops, starting(next_in_line), going_on), answers

    start = starting(jnp.arange(width, dtype=jnp.int32)), blank(config, len(ids))
    return lax.while_loop(lambda progress: progress[0].puzzle.min() < count, advance, start)[1]
