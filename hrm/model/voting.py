"""Votes among the answers to one puzzle, each found under another of its task's symmetries.

A vote sees only the model's tokens and halting logits: neither a label nor the puzzle's rules.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from hrm.config import Config
from hrm.model.segments import Prediction
from hrm.tasks import Symmetries, Task

MAX_VOTES = 1024  # Every pair of a puzzle's answers is compared.


def symmetries(task: Task | None, votes: int, config: Config) -> Symmetries | None:
    """Returns the symmetry of each vote, or None for one vote, which takes the puzzle as it is."""
    if not isinstance(votes, int | np.integer) or not 1 <= votes <= MAX_VOTES:
        raise ValueError(f"Got {votes=}. Use a whole number from 1 to {MAX_VOTES:,}.")
    if votes == 1:
        return None
    if task is None:
        raise ValueError(f"Got {votes=} and no task. Name one with symmetries, as task='sudoku'.")
    if task.symmetries:
        return task.symmetries(int(votes), config.seq_len, config.vocab_size)
    if task.vote:
        raise ValueError(
            f"Got {votes=}, but this task already votes, in `eval`, over the variants that its "
            "dataset stores. Leave out votes."
        )
    raise ValueError(f"Got {votes=}, but this task has no symmetries. Leave out votes.")


def winners(tokens: jax.Array, q_halt: jax.Array) -> jax.Array:
    """Returns for each puzzle the most confident of the votes for its winning answer, (puzzles,).

    Each vote weighs sigmoid(q_halt). Of answers with equal weight, the highest q_halt wins.

    Args:
      tokens: The answers, (puzzles, votes, seq_len).
      q_halt: Their halting logits, (puzzles, votes). A vote with -inf has no say.
    """
    # As shares of the heaviest, the weights of very unsure votes do not all underflow to zero.
    log_weights = jax.nn.log_sigmoid(q_halt)
    weights = jnp.exp(log_weights - log_weights.max(1, keepdims=True))

    def weight_of(answer: jax.Array) -> jax.Array:
        return weights.sum(1, where=(tokens == answer[:, None]).all(2))

    totals = lax.map(weight_of, tokens.swapaxes(0, 1)).T
    return jnp.where(totals == totals.max(1, keepdims=True), q_halt, -jnp.inf).argmax(1)


def vote(
    solve: Callable[[jax.Array, jax.Array], Prediction],
    symmetries: Symmetries,
    inputs: jax.Array,
    ids: jax.Array,
) -> Prediction:
    """Returns each puzzle's winning vote, mapped back.

    `solve(inputs, ids)` is called once, on all variants: the first puzzle's, then the second's.
    """
    count, votes = len(ids), len(symmetries.cells)
    by_row = symmetries.take(jnp.arange(count * votes) % votes)
    answers = solve(by_row.apply(inputs.repeat(votes, 0)), ids.repeat(votes))
    tokens = by_row.undo(answers.logits.argmax(-1)).reshape(count, votes, -1)
    rows = votes * jnp.arange(count) + winners(tokens, answers.q_halt.reshape(count, votes))
    logits, q_halt, steps = (x[rows] for x in answers)
    return Prediction(by_row.take(rows).undo_logits(logits), q_halt, steps)
