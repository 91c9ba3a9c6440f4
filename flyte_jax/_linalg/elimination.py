"""One step of forward substitution by blocks, which triangular solves and LU have in common.

A product drops what is tiny beside the largest value of its line. So before each product, the rows
of its right operand are scaled to one size, and the columns of its left operand take up the
difference. The errors then do not depend on how the system's rows and columns are scaled.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from flyte_jax._linalg.leaves import Blocking, redo_if
from pallas_kernels.gemm import scaling
from pallas_kernels.gemm.panels import Panel, Window, pack

_TOLERANCE = 2.0**-20  # Of a residual, beside the 2-norm of its terms.
_SMALLEST_TERM = 2.0**-100  # Its inverse can still be divided by the tolerance.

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


class _Rows(NamedTuple):
    """A right operand, with each row divided by a power of two that is near its largest value."""

    sizes: jax.Array
    packed: Panel

    @classmethod
    def of(cls, x: jax.Array) -> Self:
        largest = jnp.max(jnp.abs(x), 1, keepdims=True)
        sizes = scaling.power_of_two(2 * scaling.half_exponent(largest, 0))
        return cls(sizes, pack(x * (1 / sizes), 0))

    def subtract(self, blocking: Blocking, c: jax.Array, a: jax.Array, window: Window) -> jax.Array:
        """Returns `c` less a window of the product of `a` and the rows."""
        return blocking.subtract(c, pack(a * self.sizes.T, 1), self.packed, window)


def eliminate(
    blocking: Blocking,
    work: jax.Array,
    leaf: Leaf,
    panel: jax.Array,
    start: jax.Array,
    column: int | jax.Array,
) -> jax.Array:
    """Solves a leaf's rows of `work`, and takes them out of the rows below, from `column` on.

    The leaf is the one at `start`, and `panel` holds the columns that it is a part of.
    """
    rows = blocking.cut(work, start, 0)
    is_active = jnp.arange(work.shape[1], dtype=jnp.int32)[None] >= column
    x, solved = _solve(blocking, leaf, jnp.where(is_active, rows, 0), Window(column=column))
    work = lax.dynamic_update_slice_in_dim(work, jnp.where(is_active, x, rows), start, 0)
    return solved.subtract(blocking, work, panel, Window(start + blocking.leaf, column))


class _Attempt(NamedTuple):
    x: jax.Array
    packed: _Rows
    residuals: jax.Array
    is_accurate: jax.Array


def _solve(blocking: Blocking, leaf: Leaf, b: jax.Array, window: Window) -> tuple[jax.Array, _Rows]:
    """Returns a leaf's solution, as it is and packed, with a residual as small as substitution's.

    It multiplies by the leaf's inverse. If the leaf is ill conditioned, that needs a step of
    iterative refinement. If even that is not enough, the library substitutes.
    """
    removed = jnp.eye(blocking.leaf, dtype=b.dtype) - leaf.inverse

    def corrected(guess: jax.Array, residuals: jax.Array) -> _Attempt:
        """`guess` has had `residuals` added as if the leaf were the identity."""
        x = _Rows.of(residuals).subtract(blocking, guess, removed, window)
        packed = _Rows.of(x)
        residuals = packed.subtract(blocking, b, leaf.matrix, window)
        is_small = _is_small(residuals, leaf.matrix * packed.sizes.T, x * (1 / packed.sizes), b)
        return _Attempt(x, packed, residuals, is_small)

    def substitute(matrix: jax.Array, b: jax.Array) -> tuple[jax.Array, _Rows]:
        return (x := _substitute(matrix, b)), _Rows.of(x)

    first = corrected(b, b)
    last = redo_if(~first.is_accurate, first, lambda x: corrected(x.x + x.residuals, x.residuals))
    return redo_if(~last.is_accurate, (last.x, last.packed), substitute, leaf.matrix, b)


def _is_small(residuals: jax.Array, a: jax.Array, x: jax.Array, b: jax.Array) -> jax.Array:
    """Says whether each column of b − a @ x is small, once all equations are scaled to one size."""
    weights = 1 / jnp.max(jnp.abs(a), 1, keepdims=True, initial=_SMALLEST_TERM)
    terms = jnp.square(a * weights).sum(0)[:, None] * jnp.square(x) + jnp.square(b * weights)
    return (jnp.square(residuals * (weights / _TOLERANCE)).sum(0) <= terms.sum(0)).all()
