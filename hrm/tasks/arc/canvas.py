"""A grid of colours as tokens on a canvas of 30x30, and back.

Colour c is the token c + 2. The token 1 marks the row below the grid and the column to its right,
where they fit, and the rest is padding.
"""

import os
import sys

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hrm.tasks._contents import Kind

SIDE, COLOURS = 30, 10
EDGE, FIRST_COLOUR = 1, 2
KIND = Kind("ARC tasks", SIDE**2, FIRST_COLOUR + COLOURS)

# Black, blue, red, green, yellow, grey, magenta, orange, azure and maroon, of a terminal's 256.
_PALETTE = 16, 32, 203, 41, 220, 248, 199, 208, 117, 88


def placements(grid: np.ndarray) -> np.ndarray:
    """Returns a view, (30, 30, 30, 30), whose [r, c] is the canvas with `grid` at that offset."""
    height, width = grid.shape
    sheet = np.zeros((2 * SIDE, 2 * SIDE), np.uint8)
    corner = sheet[SIDE - 1 :, SIDE - 1 :]
    corner[:height, :width] = grid + FIRST_COLOUR
    corner[height, :width] = corner[:height, width] = EDGE
    return sliding_window_view(sheet, (SIDE, SIDE))[SIDE - 1 :: -1, SIDE - 1 :: -1]


def encode(grid: np.ndarray) -> np.ndarray:
    """Returns the tokens, (900,), of a grid in the canvas's top left corner."""
    return placements(grid)[0, 0].ravel()


def crop(tokens: np.ndarray) -> np.ndarray:
    """Returns the largest grid of colours in the top left corner of `tokens`, (900,).

    Of two with the same area it is the one with fewer rows. It may be 0x0.
    """
    canvas = tokens.reshape(SIDE, SIDE)
    widths = np.minimum.accumulate(np.logical_and.accumulate(canvas >= FIRST_COLOUR, 1).sum(1))
    last_row = np.argmax(widths * np.arange(1, SIDE + 1))
    height = last_row + 1 if widths[0] else 0
    return (canvas[:height, : widths[last_row]] - FIRST_COLOUR).astype(np.uint8)


def recognises(inputs: np.ndarray, labels: np.ndarray, vocab_size: int) -> bool:
    """Whether every row of `inputs` and `labels`, (examples, seq_len), is the canvas of a grid."""
    sizes_fit = (inputs.shape[1], vocab_size) == (KIND.seq_len, KIND.vocab_size)
    return sizes_fit and all(find(tokens) is not None for tokens in (*inputs, *labels))


def find(tokens: np.ndarray) -> np.ndarray | None:
    """Returns the grid, at any offset, whose canvas is `tokens`, or None if there is none."""
    canvas = np.maximum(tokens.reshape(SIDE, SIDE), 0)  # A label's padding may be negative.
    rows, columns = np.nonzero(canvas >= FIRST_COLOUR)
    if not len(rows):
        return None
    top, left = rows.min(), columns.min()
    grid = canvas[top : rows.max() + 1, left : columns.max() + 1] - FIRST_COLOUR
    return grid if np.array_equal(placements(grid)[top, left], canvas) else None


def show(answer: bytes) -> str:
    """Draws the grid in an answer as digits, which on a terminal stand on their colours."""
    grid = crop(np.frombuffer(answer, np.uint8)).tolist()
    if not grid:
        return "(no grid)"
    if not sys.stdout.isatty() or os.environ.get("NO_COLOR"):
        return "\n".join(" ".join(map(str, row)) for row in grid)
    return "\n".join("".join(map(_coloured, row)) + "\x1b[0m" for row in grid)


def _coloured(colour: int) -> str:
    ink = 250 if colour in (0, 9) else 16  # Light on the two dark colours.
    return f"\x1b[38;5;{ink};48;5;{_PALETTE[colour]}m{colour} "
