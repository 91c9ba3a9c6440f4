"""The product on a CPU: float arithmetic, on one decoded block of the larger operand at a time."""

import jax
from jax import lax

from pallas_kernels.gemm import blocks
from pallas_kernels.gemm.problem import Matrix, Problem
from pallas_kernels.gemm.schemes.floats import float_dot

_BLOCK = 256, 4096  # Decoded, such a block stays in the cache.
_PARTIAL_SUMS = 32
_TERMS_PER_PASS = 4  # With one, the partial sums would move more bytes than the weight does.


def gemm(a: Matrix, b: Matrix) -> jax.Array:
    """Returns `a @ b`, in the type of its sums."""
    problem = Problem.of(a, b)
    if problem.is_plain and min(problem.m, problem.n) > 1:
        return float_dot(a, b)  # There is nothing to decode, and XLA's dot has its own blocks.
    axis, larger = (-2, problem.a) if problem.m > problem.n else (-1, problem.b)
    # With little arithmetic, the block lies along the stored rows. With much, few sums are stored.
    is_deep = larger.k_major or min(problem.m, problem.n) >= 128
    block_outer, block_k = _BLOCK if is_deep else _BLOCK[::-1]

    def put(out: jax.Array, start: jax.Array | int, size: int) -> jax.Array:
        block = blocks.part(a if axis == -2 else b, axis, start, size)
        x, y = (block, b) if axis == -2 else (a, block)
        if problem.m == 1 and not b.transposed:
            part = _sum_scaled_rows(x, y)
        else:
            part = blocks.sum_over_k(float_dot, x, y, block_k)
        return lax.dynamic_update_slice_in_dim(
            out, part, start, out.ndim + axis, allow_negative_indices=False
        )

    out = blocks.zeros(a, b)
    return blocks.fold(put, out, out.shape[axis], block_outer)


def _sum_scaled_rows(a: Matrix, b: Matrix) -> jax.Array:
    """Multiplies a row vector by `b`. Element-wise sums fuse with the decoding; a dot would not."""
    k, rows, per_pass = b.shape[-2], _PARTIAL_SUMS, _PARTIAL_SUMS * _TERMS_PER_PASS
    rest = k % per_pass

    def terms(start: jax.Array | int, size: int) -> jax.Array:
        x, y = blocks.decode(blocks.part(a, -1, start, size), blocks.part(b, -2, start, size))
        return (x if a.transposed else x.mT) * y

    def add(sums: jax.Array, start: jax.Array | int, size: int) -> jax.Array:
        return sums + sum(terms(start + i, rows) for i in range(0, size, rows))

    sums = blocks.fold(add, blocks.zeros(a, b).repeat(rows, -2), k - rest, per_pass)
    return sums.sum(-2, keepdims=True) + terms(k - rest, rest).sum(-2, keepdims=True)
