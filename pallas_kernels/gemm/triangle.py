"""The lower triangle of a Gram product in XLA, by recursion onto ordinary products."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from pallas_kernels.gemm import blocks
from pallas_kernels.gemm.problem import Matrix, Problem
from pallas_kernels.tiers import cdiv


def lower(
    multiply: Callable[[Matrix, Matrix], jax.Array], pays: Callable[[Problem], bool], a: Matrix
) -> jax.Array:
    """Returns `a @ a.T`, with zeros in parts of its upper triangle.

    The Gram products of both halves of `a` make one batch. The recursion goes on while it `pays` to
    leave out the product of one half with the other, which is the problem that `pays` is given.
    """
    rows, half = a.shape[-2], cdiv(a.shape[-2], 2)
    if not pays(dataclasses.replace(Problem.of(a, a.mT), m=half, n=half)):
        return multiply(a, a.mT)
    # With an odd number of rows, the halves share the middle one.
    top, bottom = (blocks.part(a, -2, start, half) for start in (0, rows - half))
    first, second = lower(multiply, pays, jax.tree.map(lambda *x: jnp.stack(x), top, bottom))
    side, shared = multiply(bottom, top.mT), 2 * half - rows
    above = jnp.concatenate([first, jnp.zeros_like(first[..., shared:])], -1)
    below = jnp.concatenate([side, second[..., shared:]], -1)[..., shared:, :]
    return jnp.concatenate([above, below], -2)
