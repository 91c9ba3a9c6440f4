"""Two identities with derivative rules, which steer tangents around the bit arithmetic.

A bitcast has a zero derivative. Wherever one lies on a differentiated path, the tangent must either
be carried past it or refused.
"""

import functools
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike


@jax.custom_jvp
def with_tangent_of(value: jax.Array, source: ArrayLike) -> jax.Array:
    """Returns `value`, which is differentiated as if it were `source`. `source` is never read."""
    return value


@with_tangent_of.defjvp
def _carry(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    value = with_tangent_of(*primals)  # Again, so that higher derivatives find the rule too.
    return value, tangents[1].astype(value.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def refuse_tangents(tree: Any, message: str) -> Any:
    """Returns `tree`. Differentiating any of its leaves raises a TypeError with `message`."""
    return tree


@functools.partial(refuse_tangents.defjvp, symbolic_zeros=True)
def _refuse(message: str, primals: Any, tangents: Any) -> tuple[Any, Any]:
    if not all(isinstance(tangent, SymbolicZero) for tangent in jax.tree.leaves(tangents)):
        raise TypeError(message)
    return refuse_tangents(primals[0], message), tangents[0]
