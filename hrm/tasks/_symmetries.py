"""Symmetries of puzzles, as tables: each moves the cells and renames the tokens."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Symmetries(NamedTuple):
    """Maps from puzzles to puzzles that also take each answer to the new puzzle's answer.

    Attributes:
      cells: For each cell, the one that it takes its token from, (symmetries, seq_len).
      tokens: What each token becomes, (symmetries, vocab_size). Rows of both are permutations.
    """

    cells: Any
    tokens: Any

    @classmethod
    def of_cells(cls, cells: np.ndarray, vocab_size: int) -> "Symmetries":
        """Returns the symmetries that move `cells`, (symmetries, seq_len), and rename nothing."""
        tokens = np.tile(np.arange(vocab_size, dtype=np.int32), (len(cells), 1))
        return cls(cells.astype(np.int32), tokens)

    def take(self, numbers: np.ndarray | jax.Array) -> "Symmetries":
        """Returns the symmetries that `numbers`, (rows,), name."""
        return Symmetries(self.cells[numbers], self.tokens[numbers])

    def apply(self, puzzles: jax.Array) -> jax.Array:
        """Transforms each row of tokens, (symmetries, seq_len), by the symmetry of that row."""
        return jnp.take_along_axis(self.tokens, jnp.take_along_axis(puzzles, self.cells, 1), 1)

    def undo(self, answers: jax.Array) -> jax.Array:
        """The inverse of `apply`."""
        return Symmetries(_inverse(self.cells), _inverse(self.tokens)).apply(answers)

    def undo_logits(self, logits: jax.Array) -> jax.Array:
        """As `undo`, for the logits of the tokens, (symmetries, seq_len, vocab_size)."""
        moved = jnp.take_along_axis(logits, _inverse(self.cells)[:, :, None], 1)
        return jnp.take_along_axis(moved, self.tokens[:, None], 2)


def _inverse(permutations: jax.Array) -> jax.Array:
    places = jnp.arange(permutations.shape[1], dtype=permutations.dtype)[None]
    return jnp.put_along_axis(jnp.zeros_like(permutations), permutations, places, 1, inplace=False)
