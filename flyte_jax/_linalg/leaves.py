"""What the factorisations share. Each works down a diagonal of square blocks, its *leaves*."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint

from pallas_kernels.gemm.panels import Panel, Window, subtract_product
from pallas_kernels.hardware import Device

T = TypeVar("T")


class Blocking(NamedTuple):
    """The size of a leaf, and the device for which the products are traced."""

    leaf: int
    device: Device

    def walk(self, size: int, step: Callable[[jax.Array, T], T], state: T) -> T:
        """Folds `step(start, state)` over the leaves of a diagonal of `size`."""
        leaves = jnp.int32(0), jnp.int32(size // self.leaf)
        return lax.fori_loop(*leaves, lambda i, state: step(i * self.leaf, state), state)

    def cut(self, matrix: jax.Array, start: jax.Array, *axes: int) -> jax.Array:
        """Returns a leaf's length of `matrix`, from `start` on, along each of `axes`."""
        for axis in axes:
            matrix = lax.dynamic_slice_in_dim(matrix, start, self.leaf, axis)
        return matrix

    def subtract(self, matrix: jax.Array, a: Panel, b: Panel | None, window: Window) -> jax.Array:
        return subtract_product(matrix, a, b, window, self.device)


def behind_identity(matrix: jax.Array, size: int) -> jax.Array:
    """Returns the block diagonal of an identity of `size` and `matrix`, to fill whole leaves."""
    if not size:
        return matrix
    padded = jnp.pad(matrix, [(size, 0), (size, 0)])
    i, j = jnp.indices(padded.shape, jnp.int32)
    return jnp.where((i == j) & (i < size), 1, padded)


def redo_if(condition: jax.Array, value: T, redo: Callable[..., T], *operands: jax.Array) -> T:
    """Returns `redo(*operands)` in place of `value`, if `condition` holds. `cond` would copy.

    With no operands, `redo` is given `value`.
    """

    def once(state: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        return jnp.bool(False), _row_major(redo(*_row_major(operands or state[1:])))

    return lax.while_loop(lambda state: state[0], once, (condition, value))[1]


def _row_major(arrays: T) -> T:
    """XLA would give a loop's matrix the library's layout, and transpose it before and after."""
    return jax.tree.map(lambda x: with_layout_constraint(x, Layout((*range(x.ndim),))), arrays)
