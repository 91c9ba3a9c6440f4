"""What products in XLA are made of: dots in either storage order, and loops over blocks."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import bits
from pallas_kernels.gemm.problem import BFLOAT16, FLOAT32, Matrix, Problem, product_shape


def zeros(a: Matrix, b: Matrix) -> jax.Array:
    """Returns zeros in the shape of `a @ b`, and the type of its sums."""
    return jnp.zeros(product_shape(a, b), Problem.of(a, b).sum_dtype)


def decode(a: Matrix, b: Matrix) -> tuple[jax.Array, jax.Array]:
    """Returns the values of both operands as they are stored, in the type of their sums."""
    dtype = Problem.of(a, b).sum_dtype
    return bits.join(a.planes).astype(dtype), bits.join(b.planes).astype(dtype)


def dot(
    x: jax.Array,
    y: jax.Array,
    a: Matrix,
    b: Matrix,
    result: np.dtype = FLOAT32,
    precision: str = "highest",
) -> jax.Array:
    """Multiplies `x` and `y`, which are stored as `a` and `b` are.

    Terms of 16 bits or fewer multiply on tensor cores, to a `result` of that type, and wider values
    at JAX's `precision`. Every dot names one, or it would follow `jax.default_matmul_precision`.
    """
    subscripts = f"...{'km' if a.transposed else 'mk'},...{'nk' if b.transposed else 'kn'}->...mn"
    if x.dtype.itemsize <= 2:
        return jnp.einsum(subscripts, x, y, precision="default", preferred_element_type=result)
    return jnp.einsum(subscripts, x, y, precision=precision)


def finite_part(cross: jax.Array) -> jax.Array:
    """Returns `cross`, the sum of the passes with a residual, and 0 where it is not finite.

    An infinity has no residual and makes `cross` NaN, while the leading pass is right by itself.
    """
    return jnp.where(jnp.abs(cross) < jnp.inf, cross, 0)


def sum_over_k(
    product: Callable[[Matrix, Matrix], jax.Array],
    a: Matrix,
    b: Matrix,
    block: int,
    initial: jax.Array | None = None,
) -> jax.Array:
    """Returns `initial` plus the sum of `product` over the blocks of K, which are `block` long."""

    def of_block(start: jax.Array | int, size: int) -> jax.Array:
        return product(part(a, -1, start, size), part(b, -2, start, size))

    k = a.shape[-1]
    if initial is None and k <= block:
        return product(a, b)
    if initial is None and k % block:  # The short block starts the sum, which saves zeroing it.
        k, initial = k - k % block, of_block(k - k % block, k % block)
    total = zeros(a, b) if initial is None else initial
    return fold(lambda total, start, size: total + of_block(start, size), total, k, block)


def fold(
    step: Callable[[jax.Array, jax.Array | int, int], jax.Array],
    carry: jax.Array,
    length: int,
    block: int,
) -> jax.Array:
    """Folds `step(carry, start, size)` over the blocks of an axis. The last may be short."""
    if length <= block:
        return step(carry, 0, length)
    count, rest = divmod(length, block)
    carry = lax.fori_loop(0, count, lambda i, carry: step(carry, i * block, block), carry)
    return step(carry, count * block, rest) if rest else carry


def part(x: Matrix, axis: int, start: jax.Array | int, size: int) -> Matrix:
    """Returns `size` rows (`axis` −2) or columns (−1) of `x`, from `start` on."""
    stored_axis = len(x.shape) + (-3 - axis if x.transposed else axis)

    def slice_(plane: jax.Array) -> jax.Array:
        # Allowing negative starts would add to the time that every such loop takes to compile.
        return lax.dynamic_slice_in_dim(
            plane, start, size, stored_axis, allow_negative_indices=False
        )

    def cut(plane: jax.Array) -> jax.Array:
        if plane.dtype != BFLOAT16 or jax.__version_info__ >= (0, 11):
            return slice_(plane)
        # This XLA widens a whole plane to slice it, and moves a bitcast out of the loop.
        raw = bits.bitcast(lax.optimization_barrier((plane, start))[0], jnp.uint16)
        return bits.bitcast(slice_(raw), BFLOAT16)

    return x.map(cut)
