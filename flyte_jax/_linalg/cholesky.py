"""The Cholesky factorisation: right-looking, and in place.

No value in row i of the factor is larger than √aᵢᵢ, and none in what is left of the matrix is
larger than √(aᵢᵢ·aⱼⱼ). Each panel is scaled by those sizes, so the errors are small beside them
too. Until the end, the factor's columns are stored times those sizes, which makes solving a panel a
small correction in place.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from flyte_jax._linalg.leaves import Blocking, behind_identity, redo_if
from pallas_kernels.gemm import scaling
from pallas_kernels.gemm.panels import Panel, Window, pack

_MOST_GROWTH = 4  # Of the rounding errors, if a panel is multiplied by its leaf's inverse.
_SMALLEST_HALF = 32

_by_library = functools.partial(lax.linalg.cholesky, symmetrize_input=False)


def cholesky(a: jax.Array, blocking: Blocking, is_symmetric: bool = False) -> jax.Array:
    """Returns a matrix whose lower triangle is the factor of `a`'s, or NaN if that has none.

    If `a` is known to be symmetric, that saves a pass over it.
    """
    padding = -len(a) % blocking.leaf
    # The steps leave the upper triangle alone, so the matrix can be had again without a copy.
    work = lax.optimization_barrier(behind_identity(a if is_symmetric else _join(a, a.T), padding))
    work, diagonal = lax.optimization_barrier((work, work.diagonal()))
    sizes = scaling.power_of_two(scaling.half_exponent(jnp.abs(diagonal), -2))
    work = blocking.walk(len(work), functools.partial(_step, blocking, sizes), work)

    def start_again(work: jax.Array) -> jax.Array:
        original = jnp.where(jnp.eye(len(work), dtype=bool), diagonal[None], work.T)
        return _by_library(original) * sizes[None]

    # A value that is not finite spoils the diagonal in its row.
    work = redo_if(~jnp.isfinite(work.diagonal()).all(), work, start_again)
    return (work * (1 / sizes[None]))[padding:, padding:]


def _step(blocking: Blocking, sizes: jax.Array, start: jax.Array, work: jax.Array) -> jax.Array:
    """Factorises a leaf, solves the panel below it, and updates what lies right of that."""
    end, block = start + blocking.leaf, blocking.cut(work, start, 0, 1)
    leaf, own = _by_library(block), blocking.cut(sizes, start, 0)
    work = lax.dynamic_update_slice(work, _join(leaf * own[None], block), (start, start))

    def packed_panel(work: jax.Array) -> Panel:
        return pack(blocking.cut(work, start, 1) * (1 / own[None]), 1, sizes)

    def substitute(work: jax.Array) -> jax.Array:
        panel = blocking.cut(work, start, 1)
        solved = lax.linalg.triangular_solve(leaf, panel, lower=True, transpose_a=True) * own[None]
        is_below = jnp.arange(len(work), dtype=jnp.int32)[:, None] >= end
        return lax.dynamic_update_slice_in_dim(work, jnp.where(is_below, solved, panel), start, 1)

    scaled = leaf / own[:, None]
    inverse = _invert(scaled)
    is_unstable = _growth(scaled, inverse) > _MOST_GROWTH
    correction = pack(own[:, None] * (jnp.eye(len(own), dtype=own.dtype) - inverse), 1).mT
    below = Window(row=jnp.where(is_unstable, len(work), end), across=start)
    work = blocking.subtract(work, packed_panel(work), correction, below)
    work = redo_if(is_unstable, work, substitute)
    return blocking.subtract(work, packed_panel(work), None, Window(end, end))


def _growth(leaf: jax.Array, inverse: jax.Array) -> jax.Array:
    """Returns the factor by which multiplying by `inverse` is less accurate than substitution.

    That is the largest row norm of |leaf| @ |inverse|, for errors that add up at random, once the
    leaf's rows are scaled to a norm of 1.
    """
    squares = jnp.square(leaf)
    norms = squares.sum(1)
    errors = (jnp.square(inverse) * norms[None]).sum(1)
    return jnp.sqrt(jnp.max((squares * errors[None]).sum(1) / norms))


def _join(lower: jax.Array, upper: jax.Array) -> jax.Array:
    """Returns the diagonal of `lower` and what is below it, with what is above that of `upper`."""
    return jnp.where(jnp.tri(len(lower), dtype=bool), lower, upper)


def _invert(lower: jax.Array) -> jax.Array:
    """Returns the inverses of lower triangular matrices. Both halves are inverted in one batch."""
    if (half := lower.shape[-1] // 2) < _SMALLEST_HALF:
        identity = jnp.broadcast_to(jnp.eye(lower.shape[-1], dtype=lower.dtype), lower.shape)
        return lax.linalg.triangular_solve(lower, identity, left_side=True, lower=True)
    top, bottom = _invert(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
    side = jnp.matmul(lower[..., half:, :half], top, precision="highest")
    side = jnp.matmul(bottom, side, precision="highest")
    return jnp.block([[top, jnp.zeros_like(top)], [-side, bottom]])
