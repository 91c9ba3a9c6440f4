"""The token loss and the metrics of one step, as sums over the rows of a batch."""

import jax
import jax.numpy as jnp

from hrm.data import IGNORED
from hrm.model.architecture import Sums


def log_stablemax(logits: jax.Array) -> jax.Array:
    """Returns log p, where p is proportional to t + 1 for a logit t >= 0, and else 1 / (1 - t)."""
    # Each branch sees only its own side of zero, or its pole would give a NaN gradient.
    positive = logits >= 0
    above, below = jnp.where(positive, logits, 0), jnp.where(positive, 0, logits)
    scores = jnp.where(positive, above + 1, 1 / (1 - below))
    return jnp.log(scores / scores.sum(-1, keepdims=True))


def log_probabilities(loss_type: str, logits: jax.Array) -> jax.Array:
    """Returns log p along the last axis, by stablemax or softmax as the loss does."""
    return (log_stablemax if loss_type == "stablemax_cross_entropy" else jax.nn.log_softmax)(logits)


def token_loss(loss_type: str, logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns the sum over rows of each row's mean cross-entropy, at its labelled positions."""
    is_label = jax.nn.one_hot(labels, logits.shape[-1], dtype=bool)
    token_losses = jnp.where(is_label, -log_probabilities(loss_type, logits), 0).sum(-1)
    return jnp.sum(token_losses.sum(-1) / jnp.maximum(_count(labels != IGNORED), 1))


def metrics(
    logits: jax.Array, q_halt: jax.Array, steps: jax.Array, labels: jax.Array, halted: jax.Array
) -> Sums:
    """Returns sums over the rows that have halted and have a label. Divide them by `count`."""
    labelled, exact = _count(labels != IGNORED), is_exact(logits, labels)
    by_row = {
        "count": jnp.ones_like(labelled),
        "accuracy": _count(_is_correct(logits, labels)) / jnp.maximum(labelled, 1),
        "exact_accuracy": exact,
        "q_halt_accuracy": (q_halt >= 0) == exact,
        "steps": steps,
    }
    counted = halted & (labelled > 0)
    return {name: jnp.sum(x.astype(jnp.float32), where=counted) for name, x in by_row.items()}


def is_exact(logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns, for each row, whether every labelled position has its label's token on top."""
    return jnp.all(_is_correct(logits, labels) | (labels == IGNORED), axis=-1)


def _is_correct(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return logits.argmax(-1).astype(labels.dtype) == labels


def _count(mask: jax.Array) -> jax.Array:
    return mask.astype(jnp.float32).sum(-1)
