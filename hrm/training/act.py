"""Adaptive computation time (ACT) in training: each row keeps its puzzle until it halts."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from hrm.config import Config
from hrm.model import forward
from hrm.model.architecture import Latents, Outputs, Params, Sums, architecture_of
from hrm.tiers.memory import Plan
from hrm.training import losses

Batch = Mapping[str, Any]  # `inputs`, `labels` and `puzzle_identifiers`.


class Carry(NamedTuple):
    """What each row takes from one training step to the next. Checkpoints hold these names."""

    latents: Latents
    steps: jax.Array
    halted: jax.Array
    batch: Batch


class Result(NamedTuple):
    """A step's next carry, the heads' outputs, and the sums of its losses and metrics."""

    carry: Carry
    outputs: Outputs
    sums: Sums


def initial_carry(params: Params, config: Config, batch_size: int) -> Carry:
    """Returns a carry in which every row has halted, and so takes the first puzzle offered."""
    tokens, zeros = jnp.zeros((batch_size, config.seq_len), "int32"), jnp.zeros(batch_size, "int32")
    batch = {"inputs": tokens, "labels": tokens, "puzzle_identifiers": zeros}
    latents = forward.initial_latents(params, config, batch_size)
    return Carry(latents, zeros, jnp.ones(batch_size, bool), batch)


def admit(params: Params, config: Config, carry: Carry, batch: Batch) -> Carry:
    """Starts each halted row on the same row of `batch`. The others keep their puzzles."""
    fresh = initial_carry(params, config, len(carry.halted))._replace(batch=dict(batch))
    return forward.where_rows(carry.halted, fresh, carry)


def draw_min_steps(key: jax.Array, config: Config, batch_size: int) -> jax.Array:
    """Returns the steps before which each row may not halt: 0, unless it is exploring."""
    coin, die = jax.random.uniform(key, (2, batch_size))
    steps = 2 + (die * (config.halt_max_steps - 1)).astype(jnp.int32)
    explores = coin < config.halt_exploration_prob
    return jnp.where(explores, jnp.minimum(steps, config.halt_max_steps), 0)


def step(
    params: Params,
    config: Config,
    plan: Plan,
    carry: Carry,
    rows: jax.Array,
    min_steps: jax.Array,
    noise: jax.Array | None = None,
) -> Result:
    """Runs one segment on every row, decides which rows halt, and computes the losses.

    Args:
      params: The weights.
      config: The model.
      plan: The memory tier of each level.
      carry: The result of `admit`.
      rows: The embeddings of its puzzles, (batch, puzzle_emb_ndim).
      min_steps: The result of `draw_min_steps`, (batch,).
      noise: As in `forward.segment`.
    """
    architecture, labels = architecture_of(config), carry.batch["labels"]
    x = forward.embed(
        params, config, carry.batch["inputs"], carry.batch["puzzle_identifiers"], rows
    )
    latents, outputs = forward.segment(params, config, plan, carry.latents, x, noise)
    steps = carry.steps + 1
    halted = is_last = steps >= config.halt_max_steps
    if config.halt_max_steps > 1:
        halted = (is_last | architecture.halts(config, outputs)) & (steps >= min_steps)

    def look_ahead() -> Outputs:
        frozen, frozen_x = lax.stop_gradient((params, x))
        return forward.segment(frozen, config, plan, latents, frozen_x)[1]

    is_exact = losses.is_exact(outputs.logits, labels)
    terms = architecture.halting_loss(config, outputs, is_exact, is_last, look_ahead)
    lm_loss = losses.token_loss(config.loss_type, outputs.logits, labels)
    sums = {
        "loss": lm_loss + config.halt_loss_weight * sum(terms.values()),
        "lm_loss": lm_loss,
        **terms,
    }
    sums |= losses.metrics(outputs.logits, outputs.q_halt, steps, labels, halted)
    return Result(Carry(latents, steps, halted, carry.batch), outputs, sums)
