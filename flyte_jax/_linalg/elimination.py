"""One step of forward substitution by blocks, which triangular solves and LU have in common.

A product drops what is tiny beside the largest value of its line. So before each product, the rows
of its right operand are scaled to one size, and the columns of its left operand take up the
difference. The errors then do not depend on how the system's rows and columns are scaled.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flyte_jax._linalg.leaves import Blocking, invert, redo_if
from pallas_kernels.gemm import scaling
from pallas_kernels.gemm.panels import Window, pack

_PROBES = 4
_TOLERANCE = 2.0**-20  # Of the probes' residuals, beside the 2-norm of their terms.

_substitute = functools.partial(lax.linalg.triangular_solve, left_side=True, lower=True)


def eliminate(
    blocking: Blocking, work: jax.Array, panel: jax.Array, start: jax.Array, column: int | jax.Array
) -> jax.Array:
    """Solves a leaf's rows of `work`, and takes them out of the rows below, from `column` on.

    `panel` holds the columns from `start` on of a lower triangular matrix with a unit diagonal.
    """
    identity = jnp.eye(blocking.leaf, dtype=work.dtype)
    leaf = jnp.tril(blocking.cut(panel, start, 0), -1) + identity
    rows = blocking.cut(work, start, 0)
    is_active = jnp.arange(work.shape[1], dtype=jnp.int32)[None] >= column
    b = jnp.where(is_active, rows, 0)

    x = _less_product(blocking, b, identity - invert(leaf), b, Window(column=column))
    x = redo_if(~_solves(leaf, x, b), x, _substitute, leaf, b)
    work = lax.dynamic_update_slice_in_dim(work, jnp.where(is_active, x, rows), start, 0)
    return _less_product(blocking, work, panel, x, Window(start + blocking.leaf, column))


def _less_product(
    blocking: Blocking, matrix: jax.Array, a: jax.Array, b: jax.Array, window: Window
) -> jax.Array:
    sizes = _row_sizes(b)
    return blocking.subtract(matrix, pack(a * sizes.T, 1), pack(b * (1 / sizes), 0), window)


def _row_sizes(x: jax.Array) -> jax.Array:
    """Returns a column of powers of two, each up to four times smaller than its row's maximum."""
    largest = jnp.max(jnp.abs(x), 1, keepdims=True)
    return scaling.power_of_two(2 * scaling.half_exponent(largest, 0))


def _solves(leaf: jax.Array, x: jax.Array, b: jax.Array) -> jax.Array:
    """Says whether `leaf @ x` is as near to `b` as substitution would bring it.

    A product with the inverse of an ill-conditioned leaf may not be. This is Freivalds' check: the
    equations are scaled to one size, and added up with signs that are random, but always the same.
    """
    sizes = _row_sizes(x)
    leaf, x = leaf * sizes.T, x * (1 / sizes)
    weights = 1 / jnp.max(jnp.abs(leaf), 1, keepdims=True)
    leaf, b = leaf * weights, b * weights
    probes = np.random.default_rng(0).choice(np.float32([-1, 1]), (_PROBES, *sizes.shape))
    # These are sums, because a product of XLA's would round more than the solution has.
    residuals = jnp.stack([((leaf * v).sum(0)[:, None] * x - v * b).sum(0) for v in probes])
    squares = (jnp.square(leaf).sum(0)[:, None] * jnp.square(x) + jnp.square(b)).sum(0)
    return (jnp.abs(residuals).mean(0) <= _TOLERANCE * jnp.sqrt(squares)).all()
