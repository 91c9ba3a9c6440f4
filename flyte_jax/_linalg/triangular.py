"""The triangular solve. Every side, triangle and transposition becomes a forward substitution."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from flyte_jax._linalg.elimination import Leaf, eliminate, is_even
from flyte_jax._linalg.leaves import Blocking, behind_identity, redo_if
from pallas_kernels.gemm.panels import UNIT


def triangular_solve(a: jax.Array, b: jax.Array, blocking: Blocking, **options: bool) -> jax.Array:
    """`lax.linalg.triangular_solve` for one float32 matrix. All of its `options` are given."""
    is_left, is_transposed = options["left_side"], options["transpose_a"]
    triangle, sides = a.T if is_transposed == is_left else a, b if is_left else b.T
    is_lower = options["lower"] != (is_transposed == is_left)
    if not is_lower:
        triangle, sides = triangle[::-1, ::-1], sides[::-1]
    diagonal = jnp.ones(len(a), a.dtype) if options["unit_diagonal"] else triangle.diagonal()

    x, was_even = _substitute(blocking, triangle, diagonal, sides)
    x = x if is_lower else x[::-1]
    # Sparse right-hand sides can hide a badly scaled matrix from the steps. Its scales show on its
    # diagonal or, if that has been divided out, along its last rows.
    last_rows = jnp.tril(triangle[-2:], len(a) - 3)
    scales = jnp.abs(last_rows).max(0) if options["unit_diagonal"] else jnp.abs(diagonal)
    has_failed = ~(was_even & is_even(scales) & jnp.isfinite(x).all())
    by_library = functools.partial(lax.linalg.triangular_solve, **options)
    return redo_if(has_failed, x if is_left else x.T, by_library, a, b)


def _substitute(
    blocking: Blocking, lower: jax.Array, diagonal: jax.Array, b: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the solution, and whether every step was even.

    It solves with the columns divided by the diagonal, and then divides the solution's rows.
    """
    padding, columns = -len(b) % blocking.leaf, b.shape[1]
    lower, divisors = behind_identity(lower, padding), jnp.pad(diagonal, (padding, 0), "edge")

    def panel(start: jax.Array) -> jax.Array:
        return blocking.cut(lower, start, 1) / blocking.cut(divisors, start, 0)[None]

    def block(start: jax.Array) -> jax.Array:
        return blocking.cut(lower, start, 0, 1) / blocking.cut(divisors, start, 0)[None]

    starts = range(0, len(lower), blocking.leaf)
    leaves = Leaf.of(jnp.stack([block(jnp.int32(start)) for start in starts]))

    def step(start: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        leaf = jax.tree.map(lambda stack: stack[start // blocking.leaf], leaves)
        work, was_even = eliminate(blocking, state[0], leaf, panel(start), start, 0)
        return work, was_even & state[1]

    work = jnp.pad(b, [(padding, 0), (0, -columns % UNIT)])
    work, was_even = blocking.walk(len(lower), step, (work, jnp.bool(True)))
    return work[padding:, :columns] / diagonal[:, None], was_even
