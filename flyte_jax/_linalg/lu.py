"""The LU factorisation with partial pivoting: right-looking, and in place."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from flyte_jax._linalg.elimination import Leaf, eliminate
from flyte_jax._linalg.leaves import Blocking, behind_identity, redo_if
from pallas_kernels.gemm.panels import UNIT
from pallas_kernels.tiers import cdiv

Factors = tuple[jax.Array, jax.Array]  # Both factors in one matrix, and the pivots.

_HEIGHTS = 8  # A panel is filled with zeros to one of so many heights, since shapes are static.


class _State(NamedTuple):
    work: jax.Array
    pivots: jax.Array
    was_even: jax.Array


def lu(a: jax.Array, blocking: Blocking) -> tuple[jax.Array, jax.Array, jax.Array]:
    """`lax.linalg.lu` for one float32 matrix."""
    (rows, columns), padding = a.shape, -min(a.shape) % blocking.leaf
    work = behind_identity(a, padding)
    pivots = jnp.zeros(min(work.shape), jnp.int32)
    work = jnp.pad(work, [(0, -size % UNIT if size > len(pivots) else 0) for size in work.shape])
    state = _State(work, pivots, jnp.bool(True))
    work, pivots, was_even = blocking.walk(len(pivots), functools.partial(_step, blocking), state)

    ours = work[padding:, padding:][:rows, :columns], pivots[padding:] - padding
    factors, pivots = redo_if(~(was_even & jnp.isfinite(work).all()), ours, _by_library, a)
    return factors, pivots, lax.linalg.lu_pivots_to_permutation(pivots, rows)


def _by_library(a: jax.Array) -> Factors:
    factors, pivots, _ = lax.linalg.lu(a)
    return factors, pivots


def _step(blocking: Blocking, start: jax.Array, state: _State) -> _State:
    work = state.work
    columns = blocking.cut(work, start, 1)
    unit = cdiv(len(work), _HEIGHTS * blocking.leaf) * blocking.leaf
    heights = [min(height + unit, len(work)) for height in range(0, len(work), unit)]
    branches = [functools.partial(_factorise_panel, height) for height in heights]
    panel, pivots = lax.switch((len(work) - start - 1) // unit, branches, columns, start)

    work = lax.dynamic_update_slice_in_dim(_swap_rows(work, start, pivots), panel, start, 1)
    leaf = Leaf.of(blocking.cut(panel, start, 0))
    work, was_even = eliminate(blocking, work, leaf, panel, start, start + blocking.leaf)
    pivots = lax.dynamic_update_slice_in_dim(state.pivots, start + pivots, start, 0)
    return _State(work, pivots, was_even & state.was_even)


def _factorise_panel(height: int, columns: jax.Array, start: jax.Array) -> Factors:
    """Factorises the rows from `start` on, which are at most `height`. Pivots count from there."""
    (rows, _), spare = columns.shape, [(0, height), (0, 0)]
    panel, pivots = _by_library(lax.dynamic_slice_in_dim(jnp.pad(columns, spare), start, height))
    moved = lax.dynamic_slice_in_dim(jnp.pad(panel, [(rows, rows), (0, 0)]), rows - start, rows)
    return jnp.where(jnp.arange(rows, dtype=jnp.int32)[:, None] < start, columns, moved), pivots


def _swap_rows(work: jax.Array, start: jax.Array, pivots: jax.Array) -> jax.Array:
    """Swaps row i with row `pivots[i]` in turn, both counted from `start`, and moves no others."""
    own = jnp.arange(len(pivots), dtype=jnp.int32)
    rows = jnp.concatenate([own, pivots])
    # A row that is listed twice goes by its first place in the list.
    firsts = lax.argmax(rows[:, None] == rows[None], 1, jnp.int32)
    sources = rows[lax.linalg.lu_pivots_to_permutation(firsts[len(pivots) :], len(rows))]
    places = jnp.arange(len(rows), dtype=jnp.int32)
    targets = jnp.where(firsts == places, start + rows, len(work) + places)
    return work.at[targets].set(work[start + sources], mode="drop", unique_indices=True)
