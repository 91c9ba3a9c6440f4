"""The eight orientations of a square maze, on the host and on the device."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from hrm.tasks._symmetries import Symmetries

ORIENTATIONS = 8


def turn(tokens: np.ndarray, orientation: int) -> np.ndarray:
    """Rotates mazes, (puzzles, cells), by quarter turns, and from orientation 4 on mirrors them."""
    side = math.isqrt(tokens.shape[1])
    mazes = np.rot90(tokens.reshape(-1, side, side), orientation, axes=(1, 2))
    return (mazes if orientation < 4 else mazes.swapaxes(1, 2)).reshape(tokens.shape)


def augment(key: jax.Array, inputs: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gives each row of both arrays, (batch, cells), the same random orientation."""
    batch, cells = inputs.shape
    table = jnp.asarray(_sources(cells, "Turn augment off."))
    sources = table[jax.random.randint(key, (batch,), 0, ORIENTATIONS)]
    return jnp.take_along_axis(inputs, sources, 1), jnp.take_along_axis(labels, sources, 1)


def first(count: int, cells: int, vocab_size: int) -> Symmetries:
    """Returns the first `count` orientations."""
    if count > ORIENTATIONS:
        raise ValueError(
            f"Got votes={count}, but a maze has {ORIENTATIONS} symmetries. Use at most "
            f"{ORIENTATIONS} votes, and raise halt_max_steps to think for longer."
        )
    return Symmetries.of_cells(_sources(cells, "Leave out votes.")[:count], vocab_size)


def _sources(cells: int, remedy: str) -> np.ndarray:
    """Returns the cell that each takes its token from, (ORIENTATIONS, cells)."""
    if math.isqrt(cells) ** 2 != cells:
        raise ValueError(f"Got mazes of {cells} cells, which are not square. {remedy}")
    places = np.arange(cells, dtype=np.int32)[None]
    return np.concatenate([turn(places, number) for number in range(ORIENTATIONS)])
