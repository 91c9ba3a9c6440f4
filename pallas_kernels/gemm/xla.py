"""The same products in plain XLA, for targets and types that the kernels do not serve.

Long sums are cut into blocks of K. That bounds both the error of one accumulator and the size of
the decoded copy.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels import bits
from pallas_kernels.gemm.problem import BFLOAT16, FLOAT32, Matrix, Problem

_CPU_BLOCK = 256, 4096  # Decoded, such a block stays in the cache.
_CPU_PARTIAL_SUMS = 32
_CPU_TERMS_PER_PASS = 4  # With one, the partial sums would move more bytes than the weight does.
_TENSOR_CORE_BLOCK_K = 1024  # Tensor cores truncate as they accumulate.
_FLOAT_BLOCK_K = 4096

Product = Callable[[Matrix, Matrix], jax.Array]


def on_cpu(a: Matrix, b: Matrix) -> jax.Array:
    """Multiplies the decoded values, and decodes no more than a block of the larger at a time."""
    problem = Problem.of(a, b)
    axis, larger = (-2, problem.a) if problem.m > problem.n else (-1, problem.b)
    # With little arithmetic, the block lies along the stored rows. With much, few sums are stored.
    is_deep = larger.k_major or min(problem.m, problem.n) >= 128
    block_outer, block_k = _CPU_BLOCK if is_deep else _CPU_BLOCK[::-1]

    def put(out: jax.Array, start: jax.Array | int, size: int) -> jax.Array:
        x, y = (_part(a, axis, start, size), b) if axis == -2 else (a, _part(b, axis, start, size))
        if problem.m == 1 and not b.transposed:
            part = _sum_scaled_rows(x, y)
        else:
            part = _sum_over_k(float_dot, x, y, block_k)
        return lax.dynamic_update_slice_in_dim(out, part, start, out.ndim + axis)

    out = zeros(a, b)
    return _in_blocks(put, out, out.shape[axis], block_outer)


def on_accelerator(
    a: Matrix, b: Matrix, exact_products: bool, out_dtype: np.dtype = FLOAT32
) -> jax.Array:
    """Multiplies on tensor cores, unless the caller wants float arithmetic or it is faster."""
    problem = Problem.of(a, b)
    if problem.passes == 1 and not exact_products:
        # The sums are float32 either way. Rounding them inside the dot saves a pass.
        return _dot(a.planes[0], b.planes[0], a, b, BFLOAT16 if out_dtype == BFLOAT16 else FLOAT32)
    if 1 in (problem.m, problem.n) or problem.is_thin:
        return _multiply_and_reduce(a, b)
    if exact_products or problem.is_wide:
        return _sum_over_k(float_dot, a, b, _FLOAT_BLOCK_K)
    return _sum_over_k(_bfloat16_passes, a, b, _TENSOR_CORE_BLOCK_K)


def zeros(a: Matrix, b: Matrix) -> jax.Array:
    """Returns zeros in the shape of the product, and the type of its sums."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return jnp.zeros((*batch, a.shape[-2], b.shape[-1]), Problem.of(a, b).sum_dtype)


def float_dot(a: Matrix, b: Matrix) -> jax.Array:
    """Decodes both operands whole, and multiplies them in float arithmetic."""
    return _dot(*_decode(a, b), a, b)


def _bfloat16_passes(a: Matrix, b: Matrix) -> jax.Array:
    dot = functools.partial(_dot, a=a, b=b)
    return bits.multiply_terms(dot, bits.split(a.planes), bits.split(b.planes))


def _multiply_and_reduce(a: Matrix, b: Matrix) -> jax.Array:
    """For a vector. XLA fuses this with the decoding, which it does not do for a dot."""
    x, y = _decode(a, b)
    x, y = x.mT if a.transposed else x, y if b.transposed else y.mT
    return jnp.sum(x[..., :, None, :] * y[..., None, :, :], axis=-1)


def _sum_scaled_rows(a: Matrix, b: Matrix) -> jax.Array:
    """For a row vector on a CPU. Element-wise sums fuse with the decoding; a dot would not."""
    k, rows, per_pass = b.shape[-2], _CPU_PARTIAL_SUMS, _CPU_PARTIAL_SUMS * _CPU_TERMS_PER_PASS
    rest = k % per_pass

    def terms(start: jax.Array | int, size: int) -> jax.Array:
        x, y = _decode(_part(a, -1, start, size), _part(b, -2, start, size))
        return (x if a.transposed else x.mT) * y

    def add(sums: jax.Array, start: jax.Array | int, size: int) -> jax.Array:
        return sums + sum(terms(start + i, rows) for i in range(0, size, rows))

    sums = _in_blocks(add, zeros(a, b).repeat(rows, -2), k - rest, per_pass)
    return sums.sum(-2, keepdims=True) + terms(k - rest, rest).sum(-2, keepdims=True)


def _decode(a: Matrix, b: Matrix) -> tuple[jax.Array, jax.Array]:
    dtype = Problem.of(a, b).sum_dtype
    return bits.join(a.planes).astype(dtype), bits.join(b.planes).astype(dtype)


def _dot(x: jax.Array, y: jax.Array, a: Matrix, b: Matrix, result: np.dtype = FLOAT32) -> jax.Array:
    """Multiplies `x` and `y`, which are stored as `a` and `b` are."""
    subscripts = f"...{'km' if a.transposed else 'mk'},...{'nk' if b.transposed else 'kn'}->...mn"
    if x.dtype == BFLOAT16:
        return jnp.einsum(subscripts, x, y, precision="default", preferred_element_type=result)
    return jnp.einsum(subscripts, x, y, precision="highest")


def _sum_over_k(product: Product, a: Matrix, b: Matrix, block: int) -> jax.Array:
    def add(total: jax.Array, start: jax.Array | int, size: int) -> jax.Array:
        return total + product(_part(a, -1, start, size), _part(b, -2, start, size))

    return _in_blocks(add, zeros(a, b), a.shape[-1], block)


def _in_blocks(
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


def _part(x: Matrix, axis: int, start: jax.Array | int, size: int) -> Matrix:
    stored_axis = len(x.shape) + (-3 - axis if x.transposed else axis)

    def cut(plane: jax.Array) -> jax.Array:
        if plane.dtype != BFLOAT16 or jax.__version_info__ >= (0, 11):
            return lax.dynamic_slice_in_dim(plane, start, size, stored_axis)
        # This XLA widens a whole plane to slice it, and moves a bitcast out of the loop.
        raw = bits.bitcast(lax.optimization_barrier((plane, start))[0], jnp.uint16)
        return bits.bitcast(lax.dynamic_slice_in_dim(raw, start, size, stored_axis), BFLOAT16)

    return x.map(cut)
