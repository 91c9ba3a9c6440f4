"""Takes a batch's gradient a few rows at a time, so that only their activations are held."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from hrm import parallel

Rows = TypeVar("Rows")
Total = TypeVar("Total")
Each = TypeVar("Each")


def rows_at_once(batch_size: int, devices: int, microbatches: int) -> int:
    """Returns the rows of one device's microbatch, or raises ValueError if they would differ."""
    rows = parallel.rows_per_device(batch_size, devices)
    if microbatches < 1 or rows % microbatches:
        raise ValueError(
            f"Got {microbatches=}, but a device has {rows} rows. Use a number that divides {rows}."
        )
    return rows // microbatches


def accumulate(
    function: Callable[[Rows], tuple[Total, Each]], rows: Rows, microbatches: int
) -> tuple[Total, Each]:
    """Runs `function` on equal parts of `rows`, whose arrays have a row for each puzzle.

    Returns:
      The sum of its first results, and its second results joined along their rows.
    """
    if microbatches == 1:
        return function(rows)

    def divide(x: jax.Array) -> jax.Array:
        return x.reshape(microbatches, len(x) // microbatches, *x.shape[1:])

    def add(total: Total, part: Rows) -> tuple[Total, Each]:
        term, each = function(part)
        return jax.tree.map(jnp.add, total, term), each

    parts = jax.tree.map(divide, rows)
    shapes, _ = jax.eval_shape(function, jax.tree.map(lambda x: x[0], parts))
    total, each = lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), parts)
    return total, jax.tree.map(lambda x: lax.collapse(x, 0, 2), each)
