"""The step of a blocked factorisation: a matrix less the product of two panels, in place.

It takes three float16 passes, with no guard. So an output's error is small beside |A| @ |B|, or
else beside the largest values of its row of A and its column of B, which is all that a
factorisation asks.

The part to update is given by traced numbers. Every step of a factorisation therefore runs the same
kernel, however much of the matrix is left.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import dispatch
from pallas_kernels.gemm import blocks, scaling
from pallas_kernels.gemm.config import Config
from pallas_kernels.gemm.hopper.packing.base import Packed
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.problem import FLOAT32, Matrix, MatrixType, Problem
from pallas_kernels.gemm.schemes.float16_three import STRETCH, ThreePasses
from pallas_kernels.hardware import Device

UNIT = 256  # On Hopper, every size, and every number of a window, is a multiple of it.

_CONFIG = Config("pack_a_pack_b", 128, 128, 64, stages=3)


class Panel(NamedTuple):
    """A packed matrix, which can be multiplied any number of times.

    Attributes:
      terms: Its two terms, as the planes of a matrix.
      roots: The square root of each line's scale.
    """

    terms: Matrix
    roots: jax.Array

    @property
    def mT(self) -> "Panel":
        return self._replace(terms=self.terms.mT)


class Window(NamedTuple):
    """The part of a product from `row` and `column` on, and how far it is moved in the matrix."""

    row: int | jax.Array = 0
    column: int | jax.Array = 0
    down: int | jax.Array = 0
    across: int | jax.Array = 0


def pack(x: jax.Array, k_axis: int, largest: jax.Array | None = None) -> Panel:
    """Packs a float32 matrix, whose `k_axis` will be contracted.

    XLA does it, in the pass that cuts `x` out of a larger matrix. A bound on each line's
    `largest` magnitude saves a pass to find it.
    """
    sizes = jnp.max(jnp.abs(x), k_axis) if largest is None else largest
    exponents = scaling.half_exponent(sizes, scaling.FLOAT16_TOP)
    x *= jnp.expand_dims(scaling.power_of_two(-2 * exponents), k_axis)
    nearest = lax.reduce_precision(x, 8, 10)  # XLA would drop a conversion there and back.
    terms = nearest.astype(jnp.float16), ((x - nearest) * STRETCH).astype(jnp.float16)
    return Panel(Matrix(terms), scaling.power_of_two(exponents))


def subtract_product(
    matrix: jax.Array, a: Panel, b: Panel | None, window: Window, device: Device
) -> jax.Array:
    """Returns `matrix` less a `window` of `a @ b`.

    With no `b`, the product is the lower triangle of `a @ a.T`, and the window starts on its
    diagonal.
    """
    is_gram, b = b is None, b or a.mT
    (m, k), n = a.terms.shape, b.terms.shape[1]
    types = (MatrixType((FLOAT32,), k_major=not x.terms.transposed) for x in (a, b.mT))
    problem = Problem(1, m, k, n, next(types), next(types), is_gram=is_gram)
    numbers = jnp.stack([jnp.int32(number) for number in window])
    return dispatch.choose(_BACKENDS, problem, device, None).run(problem, matrix, a, b, numbers)


@functools.partial(jax.jit, static_argnums=(0, 1))  # Products of one shape then share a kernel.
def _on_hopper(
    problem: Problem, device: Device, matrix: jax.Array, a: Panel, b: Panel, window: jax.Array
) -> jax.Array:
    # Imported here, because Pallas takes a second to import.
    from pallas_kernels.gemm.hopper import kernel
    from pallas_kernels.gemm.hopper.epilogue import Epilogue, Subtile, WarpgroupTile

    def negate(tile: WarpgroupTile, sums: jax.Array) -> list[Subtile]:
        return tile.cut(jnp.where(tile.is_lower(), -sums, 0) if problem.is_gram else -sums)

    left, right = (
        Packed(tuple(t[None] for t in x.terms.planes), (), x.roots[None]) for x in (a, b)
    )
    schedule = Schedule.of(problem, ThreePasses(), _CONFIG)
    epilogue = Epilogue("flyte_gemm_subtract", [matrix[None]], negate)
    return kernel.run(left, right, schedule, device.cores, epilogue, window=window)[0][0]


def _twin(
    problem: Problem, device: Device, matrix: jax.Array, a: Panel, b: Panel, window: jax.Array
) -> jax.Array:
    leading, *cross = (
        blocks.dot(a.terms.planes[i], b.terms.planes[j], a.terms, b.terms)
        for i, j in ThreePasses.passes
    )
    product = scaling.undo(leading + sum(cross) / STRETCH, a.roots[:, None], b.roots[None])
    (i, j), (row, column, down, across) = jnp.indices(product.shape, jnp.int32), window
    is_wanted = (i >= row) & (j >= column) & ((i >= j) | (not problem.is_gram))
    part = lax.dynamic_slice(matrix, (down, across), product.shape)
    return lax.dynamic_update_slice(matrix, part - jnp.where(is_wanted, product, 0), (down, across))


_BACKENDS = (
    dispatch.Backend("mosaic_gpu", _on_hopper, dispatch.HOPPER),
    dispatch.Backend("xla", _twin),
)
