"""`grids.solved` for a batch of mazes, on the device.

Breadth-first search with a fixed order of directions finds the path that takes, at each cell, the
first direction that leads nearer to the goal. Distances do not depend on a maze's orientation, so
they are measured once for all of them.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from hrm.tasks.maze.grids import GOAL, OPEN, PATH, START

_STEPS_PER_CHECK = 32  # A GPU waits for the host at each check of a loop's condition.


def distances(mazes: jax.Array) -> jax.Array:
    """Returns each cell's steps to the goal, (batch, cells).

    A wall gets the number of cells. So may a cell that is further from the goal than the start.
    """
    far = mazes.shape[1]
    is_open = (mazes == OPEN) | (mazes == START)

    def spread(_: int, steps: jax.Array) -> jax.Array:
        return jnp.where(is_open, jnp.minimum(steps, _beside(steps).min(0) + 1), steps)

    def goes_on(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        old, new = state
        return jnp.any((old != new).any(1) & ((mazes == START) & (new == far)).any(1))

    def advance(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # Unrolled, the steps are one CUDA graph. One by one, their launches take 2 ms.
        return state[1], lax.fori_loop(0, _STEPS_PER_CHECK, spread, state[1], unroll=True)

    first = jnp.where(mazes == GOAL, 0, far).astype(jnp.int32)
    return lax.while_loop(goes_on, advance, (first - 1, first))[1]


def solved(mazes: jax.Array, steps: jax.Array) -> jax.Array:
    """Returns `mazes`, (batch, cells), with their paths drawn, given their `distances`."""
    side, cells = math.isqrt(mazes.shape[1]), jnp.arange(mazes.shape[1], dtype=jnp.int32)[None]
    is_nearer = _beside(steps) == steps[None] - 1
    moves = jnp.array([side, -1, 1, -side], jnp.int32)[is_nearer.argmax(0)]
    jumps = jnp.where(is_nearer.any(0), cells + moves, cells)
    path = (mazes == START).argmax(1, keepdims=True).astype(jnp.int32)
    while path.shape[1] < mazes.shape[1]:  # Each round doubles the path, and the jumps.
        path = jnp.hstack([path, jnp.take_along_axis(jumps, path, 1)])
        jumps = jnp.take_along_axis(jumps, jumps, 1)
    on_path = jnp.put_along_axis(jnp.zeros(mazes.shape, bool), path, True, 1, inplace=False)
    return jnp.where(on_path & (mazes == OPEN), PATH, mazes)


def _beside(steps: jax.Array) -> jax.Array:
    """Returns the distances of the cells below, left, right and above, (4, batch, cells)."""
    batch, cells = steps.shape
    side = math.isqrt(cells)
    grid = jnp.pad(
        steps.reshape(batch, side, side), [(0, 0), (1, 1), (1, 1)], constant_values=cells
    )
    shifted = grid[:, 2:, 1:-1], grid[:, 1:-1, :-2], grid[:, 1:-1, 2:], grid[:, :-2, 1:-1]
    return jnp.stack(shifted).reshape(4, batch, cells)
