"""The symmetries of Sudoku, written once for JAX and for NumPy."""

import functools
import itertools
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from hrm.tasks._symmetries import Symmetries
from hrm.tasks.sudoku.grids import FIRST_DIGIT, box_side


def augment_sudoku(
    key: jax.Array, inputs: ArrayLike, labels: ArrayLike
) -> tuple[jax.Array, jax.Array]:
    """Applies a fresh random symmetry to each row of tokens, the same one to input and label.

    It permutes the digits, the bands, the stacks, the rows of each band and the columns of each
    stack, and transposes half of the grids. Both arrays have the shape (batch, 16 or 81).
    """
    inputs, labels = jnp.asarray(inputs), jnp.asarray(labels)
    noise = jax.random.uniform(key, _noise_shape(inputs.shape, labels.shape))
    return _transform(jnp, noise, inputs, labels)


def augment_sudoku_on_host(
    rng: np.random.Generator, inputs: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `augment_sudoku`, without claiming an accelerator that a training run may be using."""
    return _transform(np, rng.random(_noise_shape(inputs.shape, labels.shape)), inputs, labels)


def first(count: int, cells: int, vocab_size: int) -> Symmetries:
    """Returns the identity, and then different random symmetries, always the same ones."""
    box = box_side(cells)
    end = FIRST_DIGIT + box * box
    if vocab_size < end:
        raise ValueError(f"Got {vocab_size=}, but this Sudoku has {end} tokens. Leave out votes.")
    if count > (most := 2 * math.factorial(box) ** (2 * box + 2) * math.factorial(box * box)):
        raise ValueError(f"Got votes={count}. Use at most this Sudoku's {most:,} symmetries.")
    # NumPy promises that this generator's numbers never change.
    rng, found = np.random.RandomState(0), {(*range(cells), *range(FIRST_DIGIT, end)): None}
    while len(found) < count:
        drawn = np.hstack(_permutations(np, rng.random_sample((64, 5, box, box))))
        found |= dict.fromkeys(map(tuple, drawn.tolist()))
    sources, digits = np.hsplit(np.array(list(found)[:count]), [cells])
    symmetries = Symmetries.of_cells(sources, vocab_size)
    symmetries.tokens[:, FIRST_DIGIT:end] = digits
    return symmetries


def class_of_4x4(tokens: bytes) -> bytes:
    """Returns the same key for all 3,072 symmetric forms of a 4x4 puzzle."""
    forms = np.frombuffer(tokens, np.uint8)[_arrangements_of_4x4()]
    # A digit is known by the cells that hold it, so renaming the digits only reorders these sets.
    holders = (forms == np.arange(FIRST_DIGIT, FIRST_DIGIT + 4)[:, None, None]) @ (
        1 << np.arange(16)
    )
    packed = np.sort(holders, axis=0).astype(np.uint64).T @ (
        1 << np.arange(0, 64, 16, dtype=np.uint64)
    )
    return packed.min().tobytes()


@functools.cache
def _arrangements_of_4x4() -> np.ndarray:
    """Returns the sources of the cells under each of the 128 ways to move them."""
    orders = [x for x in itertools.permutations(range(4)) if x[0] // 2 == x[1] // 2]
    grids = [np.add.outer(4 * np.array(rows), columns) for rows in orders for columns in orders]
    return np.reshape([*grids, *map(np.transpose, grids)], (-1, 16))


def _noise_shape(inputs: tuple[int, ...], labels: tuple[int, ...]) -> tuple[int, ...]:
    if len(inputs) != 2 or inputs != labels:
        raise ValueError(
            f"Inputs and labels must share a shape (batch, cells), but got {inputs} and {labels}."
        )
    box = box_side(inputs[1])
    return inputs[0], 5, box, box


def _permutations(xp: ModuleType, noise: Any) -> tuple[Any, Any]:
    """Returns each cell's source, (batch, cells), and each digit's new token, (batch, side).

    Sorting uniform noise makes a uniform permutation. Each row has five squares of it.
    """
    batch, _, box, _ = noise.shape
    side = box * box

    def lines(outer: Any, inner: Any) -> Any:
        return (box * xp.argsort(outer)[:, :, None] + xp.argsort(inner)).reshape(batch, side)

    rows = lines(noise[:, 0, 0], noise[:, 1])[:, :, None]
    columns = lines(noise[:, 0, 1], noise[:, 2])[:, None, :]
    transposed = noise[:, 4, :1, :1] < 0.5
    sources = xp.where(transposed, rows + side * columns, side * rows + columns)
    digits = xp.argsort(noise[:, 3].reshape(batch, side)) + FIRST_DIGIT
    return sources.reshape(batch, side * side), digits


def _transform(xp: ModuleType, noise: Any, inputs: Any, labels: Any) -> tuple[Any, Any]:
    sources, digits = _permutations(xp, noise)

    def apply(tokens: Any) -> Any:
        moved = xp.take_along_axis(tokens, sources, axis=1)
        index = xp.maximum(moved, FIRST_DIGIT) - FIRST_DIGIT
        renamed = xp.take_along_axis(digits, index, axis=1).astype(tokens.dtype)
        return xp.where(moved >= FIRST_DIGIT, renamed, moved)

    return apply(inputs), apply(labels)
