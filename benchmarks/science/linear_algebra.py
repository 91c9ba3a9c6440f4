"""JAX's own solvers and Gram products. A factorisation's error is its backward error."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import flyte_jax as fj
from benchmarks.science.work import Work, distance, kernel_matrix, normal, sample, wide

_ITERATIONS = 50


def cholesky(n: int) -> Work:
    a, rows = kernel_matrix(n, 1.0, 0.1), sample(n)

    def error(factor: jax.Array) -> float:
        return distance(wide(factor[rows]) @ wide(factor[rows]).T, a[rows, rows])

    return Work(jnp.linalg.cholesky, (a,), error, 1e-5)


def triangular_solve(n: int) -> Work:
    """A kernel matrix's factor, with n / 2 right-hand sides from another kernel matrix."""
    factor = jnp.linalg.cholesky(kernel_matrix(n, 0.3, 0.01))
    b, rows, columns = kernel_matrix(n, 1.0, 0.1)[:, : n // 2], sample(n), sample(n // 2)

    def solve(factor: jax.Array, b: jax.Array) -> jax.Array:
        return jax.scipy.linalg.solve_triangular(factor, b, lower=True)

    def error(x: jax.Array) -> float:
        return _residual(factor[rows], x[:, columns], b[rows, columns])

    return Work(solve, (factor, b), error, 1e-6)


def lu(n: int) -> Work:
    a, some = normal(n, n), np.arange(n)[sample(n)]

    def error(result: Any) -> float:
        factors, _, permutation = result
        steps = np.arange(n) - some[:, None]
        lower = np.where(steps < 0, factors[some], steps == 0)
        upper = np.where(steps.T <= 0, factors[:, some], 0)
        return _residual(lower, upper, a[permutation[some][:, None], some])

    return Work(lax.linalg.lu, (a,), error, 1e-6)


def gram(n: int, dtype: str = "float32") -> Work:
    """The product of an n × 2n matrix with its transpose."""
    x, rows = normal(n, 2 * n, dtype=dtype), sample(n)
    exact = wide(x[rows]) @ wide(x[rows]).T

    def square(x: jax.Array) -> jax.Array:
        return jnp.matmul(x, x.T, precision="highest")

    return Work(
        square, (x,), lambda out: distance(out[rows, rows], exact), 100 * jnp.finfo(dtype).eps
    )


def gram_float64(n: int) -> Work:
    return gram(n, "float64")


def cg_float64(n: int) -> Work:
    """Conjugate gradients on a flyte40 matrix, for a fixed number of iterations."""
    noise = normal(n, n, dtype="float64")
    a = fj.encode((noise + noise.T) / (4 * n**0.5) + jnp.eye(n), fj.flyte40)
    b, rows = normal(n, dtype="float64"), sample(n)

    def solve(a: jax.Array, b: jax.Array) -> jax.Array:
        return jax.scipy.sparse.linalg.cg(a, b, tol=0, maxiter=_ITERATIONS)[0]

    return Work(
        solve, (a, b), lambda x: distance(wide(fj.decode(a[rows])) @ wide(x), b[rows]), 1e-12
    )


def _residual(a: Any, x: Any, b: Any) -> float:
    """Returns ‖a @ x − b‖, beside the norm of |a| @ |x|."""
    a, x, b = map(wide, (a, x, b))
    return float(np.linalg.norm(a @ x - b) / np.linalg.norm(np.abs(a) @ np.abs(x)))
