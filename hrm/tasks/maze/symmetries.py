"""The eight orientations of a square maze, on the host and on the device.

Where several paths are shortest, a turned label is not the label of the turned maze. So each
orientation is labelled afresh, which is right only if the labels follow the rule of our search.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np

from hrm.tasks._symmetries import Symmetries
from hrm.tasks.maze import grids, search

ORIENTATIONS = 8
VOTES_SUIT = (
    "--votes suits only mazes with one shortest path. Where paths tie, each orientation has "
    "another answer, and the votes split."
)
_OTHER_RULE = (
    "its mazes have several shortest paths, and its labels do not choose among them as our search "
    "does, so a turned maze could not be labelled"
)


def turn(tokens: np.ndarray, orientation: int) -> np.ndarray:
    """Rotates mazes, (puzzles, cells), by quarter turns, and from orientation 4 on mirrors them."""
    side = math.isqrt(tokens.shape[1])
    mazes = np.rot90(tokens.reshape(-1, side, side), orientation, axes=(1, 2))
    return (mazes if orientation < 4 else mazes.swapaxes(1, 2)).reshape(tokens.shape)


def copy(
    _: np.random.Generator, number: int, inputs: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the mazes, (puzzles, cells), in the orientation `number`, and their labels."""

    def labelled(mazes: np.ndarray) -> np.ndarray:
        return np.array([list(grids.solved(maze.tobytes()) or ()) for maze in mazes], np.uint8)

    if not np.array_equal(labelled(inputs), labels):
        raise ValueError(f"The input has no symmetric copies: {_OTHER_RULE}. Leave out --augment.")
    return (turned := turn(inputs, number)), labelled(turned)


def augment(key: jax.Array, inputs: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Gives each maze, (batch, cells), a random orientation, and the label of that orientation.

    A maze whose label does not follow the rule stays as it is.
    """
    batch, cells = inputs.shape
    table = jnp.asarray(_sources(cells, "Turn augment off."))
    sources = table[jax.random.randint(key, (batch,), 0, ORIENTATIONS)]
    steps = search.distances(inputs)
    follows = (search.solved(inputs, steps).astype(labels.dtype) == labels).all(1, keepdims=True)
    turned, steps = (jnp.take_along_axis(x, sources, 1) for x in (inputs, steps))
    fresh = search.solved(turned, steps).astype(labels.dtype)
    return jnp.where(follows, turned, inputs), jnp.where(follows, fresh, labels)


def why_not_augment(inputs: np.ndarray, labels: np.ndarray) -> str | None:
    """Says why a dataset with these examples, (examples, cells), must not be turned, if so."""
    if math.isqrt(inputs.shape[1]) ** 2 != inputs.shape[1]:
        return "its mazes are not square"
    return None if np.array_equal(_solved(inputs), labels) else _OTHER_RULE


@jax.jit
def _solved(mazes: jax.Array) -> jax.Array:
    return search.solved(mazes, search.distances(mazes))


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
