"""One program of the benchmark, and the data that several of them share."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Work(NamedTuple):
    """A program and how it is checked.

    Attributes:
      function: The unmodified program.
      args: Its arguments. They may hold flytes, which are decoded for the baseline.
      error: Returns the error of a result, by float64 arithmetic.
      tolerance: The largest error that is accepted.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    error: Callable[[Any], float]
    tolerance: float


def normal(*shape: int, dtype: str = "float32") -> jax.Array:
    return jax.random.normal(jax.random.key(sum(shape)), shape, dtype)


@functools.partial(jax.jit, static_argnums=0)
def kernel_matrix(n: int, spread: float, noise: float) -> jax.Array:
    """Returns the RBF kernel of `n` normal points in 8 dimensions, plus `noise` on its diagonal."""
    x = normal(n, 8) * spread
    return jnp.exp(-0.5 * jnp.square(x[:, None] - x[None]).sum(-1)) + noise * jnp.eye(n, dtype="f4")


def sample(n: int) -> slice:
    """Returns up to 256 evenly spaced rows."""
    return slice(None, None, -(-n // 256))


def wide(x: Any) -> np.ndarray:
    return np.asarray(x).astype(np.result_type(x.dtype, np.float64))


def distance(result: Any, exact: Any) -> float:
    """Returns ‖result − exact‖ / ‖exact‖, over all leaves."""
    result, exact = (
        np.concatenate([wide(x).ravel() for x in jax.tree.leaves(t)]) for t in (result, exact)
    )
    return float(np.linalg.norm(result - exact) / np.linalg.norm(exact))


def beside_float64(function: Callable[..., Any], *args: Any, tolerance: float) -> Work:
    """Returns the work whose result should be that of `function` on arguments in float64."""
    with jax.enable_x64(True):
        exact = jax.device_get(jax.jit(function)(*jax.tree.map(wide, args)))
    return Work(function, args, lambda result: distance(result, exact), tolerance)
