"""What training may know of a Sudoku's units: its rows, columns and boxes."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from hrm.tasks._squares import rows_and_columns
from hrm.tasks.sudoku import grids


def coordinates(cells: int) -> dict[str, np.ndarray]:
    """Returns each cell's "row", "column" and "box", (cells,)."""
    box, lines = grids.box_side(cells), rows_and_columns(cells)
    return lines | {"box": lines["row"] // box * box + lines["column"] // box}


def cardinality_loss(probabilities: jax.Array) -> jax.Array:
    """Returns the mean, over digits and units, of (the digit's expected count in the unit − 1)².

    `probabilities` is (batch, cells, vocab_size), and the result is (batch,).
    """
    cells = probabilities.shape[1]
    digits = probabilities[..., grids.FIRST_DIGIT : grids.FIRST_DIGIT + math.isqrt(cells)]
    members = np.eye(cells, dtype=np.float32)[grids.units(cells)].sum(axis=1)
    counts = jnp.einsum("uc,bcd->bud", members, digits, precision="highest")
    return jnp.mean((counts - 1) ** 2, axis=(1, 2))
