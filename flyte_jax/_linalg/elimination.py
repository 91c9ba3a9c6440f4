"""One step of forward substitution by blocks, which triangular solves and LU have in common.

A product keeps each value to about 2⁻³⁸ of the largest in its line. So the columns of a solution
may have any sizes, but its rows must be *even*: within 2¹⁶ of each other, or zero. A step says
whether they were, and if not, the library must do the whole work again.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from flyte_jax._linalg.leaves import Blocking, redo_if
from pallas_kernels.gemm.panels import Panel, Window, pack

_TOLERANCE = 2.0**-20  # Of a residual, beside the 2-norm of its terms.
_SMALLEST_SHARE = 2.0**-16  # Of the largest among even sizes.

_substitute = functools.partial(lax.linalg.triangular_solve, left_side=True, lower=True)


class Leaf(NamedTuple):
    """Lower triangular matrices with a unit diagonal, and their inverses."""

    matrix: jax.Array
    inverse: jax.Array

    @classmethod
    def of(cls, blocks: jax.Array) -> Self:
        """Reads only what lies below the diagonals of `blocks`."""
        identity = jnp.broadcast_to(jnp.eye(blocks.shape[-1], dtype=blocks.dtype), blocks.shape)
        matrix = jnp.tril(blocks, -1) + identity
        # Inverting by halves is quicker, but leaves a residual that grows with the condition.
        return cls(matrix, _substitute(matrix, identity))


def is_even(sizes: jax.Array) -> jax.Array:
    """Says whether the magnitudes that are not zero are all near the largest."""
    return ((sizes == 0) | (sizes >= _SMALLEST_SHARE * sizes.max())).all()


def eliminate(
    blocking: Blocking,
    work: jax.Array,
    leaf: Leaf,
    panel: jax.Array,
    start: jax.Array,
    column: int | jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """Solves a leaf's rows of `work`, and takes them out of the rows below, from `column` on.

    The leaf is the one at `start`, and `panel` holds the columns that it is a part of. Returns the
    new `work`, and whether the solved rows are even.
    """
    rows = blocking.cut(work, start, 0)
    is_active = jnp.arange(work.shape[1], dtype=jnp.int32)[None] >= column
    solved = _solve(blocking, leaf, jnp.where(is_active, rows, 0), Window(column=column))
    work = lax.dynamic_update_slice_in_dim(work, jnp.where(is_active, solved.x, rows), start, 0)
    below = Window(start + blocking.leaf, column)
    return blocking.subtract(work, pack(panel, 1), solved.packed, below), is_even(solved.sizes)


class _Solution(NamedTuple):
    """A leaf's solution as it is and packed, and the largest magnitude in each of its rows."""

    x: jax.Array
    packed: Panel
    sizes: jax.Array

    @classmethod
    def of(cls, x: jax.Array) -> Self:
        return cls(x, pack(x, 0), jnp.abs(x).max(1))


class _Attempt(NamedTuple):
    solution: _Solution
    residuals: jax.Array
    is_accurate: jax.Array


def _solve(blocking: Blocking, leaf: Leaf, b: jax.Array, window: Window) -> _Solution:
    """Returns a leaf's solution, with a residual as small as substitution's.

    It multiplies by the leaf's inverse. If the leaf is ill conditioned, that needs a step of
    iterative refinement. If even that is not enough, the library substitutes.
    """
    matrix = pack(leaf.matrix, 1)
    removed = pack(jnp.eye(blocking.leaf, dtype=b.dtype) - leaf.inverse, 1)

    def corrected(guess: jax.Array, residuals: jax.Array) -> _Attempt:
        """`guess` has had `residuals` added as if the leaf were the identity."""
        solution = _Solution.of(blocking.subtract(guess, removed, pack(residuals, 0), window))
        residuals = blocking.subtract(b, matrix, solution.packed, window)
        return _Attempt(solution, residuals, _is_small(residuals, leaf.matrix, solution, b))

    def refined(last: _Attempt) -> _Attempt:
        return corrected(last.solution.x + last.residuals, last.residuals)

    def substituted(matrix: jax.Array, b: jax.Array) -> _Solution:
        return _Solution.of(_substitute(matrix, b))

    first = corrected(b, b)
    last = redo_if(~first.is_accurate, first, refined)
    return redo_if(~last.is_accurate, last.solution, substituted, leaf.matrix, b)


def _is_small(residuals: jax.Array, a: jax.Array, solution: _Solution, b: jax.Array) -> jax.Array:
    """Says whether each column of b − a @ x is small, once all equations are scaled to one size."""
    shares = jnp.fmax(solution.sizes / solution.sizes.max(), _SMALLEST_SHARE)
    weights = 1 / jnp.max(jnp.abs(a) * shares[None], 1, keepdims=True)
    # In the units of their packed columns, the squares stay in range.
    units = 1 / jnp.square(solution.packed.roots)[None]
    residuals, x, b = residuals * units, solution.x * units, b * units
    terms = jnp.square(a * weights).sum(0)[:, None] * jnp.square(x) + jnp.square(b * weights)
    return (jnp.square(residuals * (weights / _TOLERANCE)).sum(0) <= terms.sum(0)).all()
