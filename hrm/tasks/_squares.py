"""The coordinates of a square grid whose cells are stored row by row."""

import math

import numpy as np


def rows_and_columns(cells: int) -> dict[str, np.ndarray]:
    """Returns each cell's "row" and "column", (cells,)."""
    if (side := math.isqrt(cells)) ** 2 != cells:
        raise ValueError(f"Got {cells} cells, which make no square grid. Use no position tables.")
    return {"row": np.arange(cells) // side, "column": np.arange(cells) % side}
