"""Adam-atan2, and the schedule of the learning rates."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike


class AdamAtan2State(NamedTuple):
    """The number of updates so far, and the moments. Checkpoints hold these names."""

    updates: jax.Array
    m: Any
    v: Any


def adam_atan2(
    learning_rate: optax.ScalarOrSchedule,
    b1: float = 0.9,
    b2: float = 0.95,
    weight_decay: float = 0.0,
) -> optax.GradientTransformation:
    """AdamW with an arctangent for its division, so it needs no epsilon. At update t = 1, 2, ...:

        w ← w − η · (atan2(m, √(v / (1 − b2ᵗ))) / (1 − b1ᵗ) + weight_decay · w)

    As in optax, a schedule is given the number of earlier updates, t − 1.
    """

    def init(params: Any) -> AdamAtan2State:
        zeros = optax.tree.zeros_like
        return AdamAtan2State(jnp.zeros((), jnp.int32), zeros(params), zeros(params))

    def update(grads: Any, state: AdamAtan2State, _: Any = None) -> tuple[Any, AdamAtan2State]:
        updates = optax.safe_increment(state.updates)
        t = updates.astype(jnp.float32)
        m = optax.tree.update_moment(grads, state.m, b1, order=1)
        v = optax.tree.update_moment(grads, state.v, b2, order=2)

        def direction(m: jax.Array, v: jax.Array) -> jax.Array:
            return jnp.arctan2(m, jnp.sqrt(v / (1 - b2**t))) / (1 - b1**t)

        return jax.tree.map(direction, m, v), AdamAtan2State(updates, m, v)

    return optax.chain(
        optax.GradientTransformation(init, update),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


def warmup_cosine(t: ArrayLike, warmup: int, total: int, floor: float) -> jax.Array:
    """Returns the multiplier of update t = 1, 2, ...: up to 1 in a line, and down to `floor`."""
    t = jnp.asarray(t, jnp.float32)
    progress = jnp.minimum((t - warmup) / max(1, total - warmup), 1)
    falling = floor + (1 - floor) * (1 + jnp.cos(jnp.pi * progress)) / 2
    return jnp.where(t < warmup, t / max(1, warmup), falling)
