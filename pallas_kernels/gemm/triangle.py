"""The lower triangle of a Gram product in XLA."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels import bits
from pallas_kernels.gemm import blocks
from pallas_kernels.gemm.problem import Matrix, Problem
from pallas_kernels.tiers import cdiv


def quarter(a: Matrix) -> Problem:
    """Returns the product of one half of `a`'s rows with the other."""
    half = cdiv(a.shape[-2], 2)
    return dataclasses.replace(Problem.of(a, a.mT), m=half, n=half)


def by_syrk(a: Matrix) -> jax.Array:
    """Returns `a @ a.T`, undefined above its diagonal, in float arithmetic. It copies no half."""
    x = bits.join(a.stored(transposed=False).planes)
    return lax.linalg.symmetric_product(x, blocks.zeros(a, a.mT))


def by_halves(
    multiply: Callable[[Matrix, Matrix], jax.Array], pays: Callable[[Problem], bool], a: Matrix
) -> jax.Array:
    """Returns `a @ a.T`, with zeros in parts of its upper triangle.

    The Gram products of both halves of `a` make one batch. The recursion goes on while it `pays` to
    leave out a `quarter`.
    """
    rows, half = a.shape[-2], cdiv(a.shape[-2], 2)
    if not pays(quarter(a)):
        return multiply(a, a.mT)
    # With an odd number of rows, the halves share the middle one.
    top, bottom = (blocks.part(a, -2, start, half) for start in (0, rows - half))
    first, second = by_halves(multiply, pays, jax.tree.map(lambda *x: jnp.stack(x), top, bottom))
    side, shared = multiply(bottom, top.mT), 2 * half - rows
    above = jnp.concatenate([first, jnp.zeros_like(first[..., shared:])], -1)
    below = jnp.concatenate([side, second[..., shared:]], -1)[..., shared:, :]
    return jnp.concatenate([above, below], -2)
