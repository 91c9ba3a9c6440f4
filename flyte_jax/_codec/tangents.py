"""Identities with derivative rules, which steer tangents around the bit arithmetic.

A bitcast has a zero derivative. Wherever one lies on a differentiated path, the tangent must either
be carried past it or refused.

They are primitives because, before JAX 0.12, differentiating a `scan` discards the `custom_jvp`
rules in its body, and a second derivative would then be silently zero.
"""

from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.experimental import jet
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

READ = "read_flyte"


def with_tangent_of(value: jax.Array, source: jax.Array) -> jax.Array:
    """Returns `value`, which is differentiated as if it were `source`. `source` is never read."""
    # The sum makes `source` vary over the same mesh axes as `value`.
    return _with_tangent_of_p.bind(value, source.astype(value.dtype) + jnp.zeros_like(value))


def refuse_tangents(tree: Any, message: str) -> Any:
    """Returns `tree`. Differentiating any of its leaves raises a TypeError with `message`."""
    return jax.tree.map(lambda leaf: _refuse_tangent_p.bind(leaf, message=message), tree)


def mark_read(tap: jax.Array) -> jax.Array:
    """Returns `tap`. Its tangent passes an equation named `READ`, which `fj.grad` looks for."""
    return _read_p.bind(tap)


def _identity(name: str) -> Primitive:
    """Returns a primitive whose result is its first operand, and which compiles to nothing.

    Its Taylor series is that of its last operand.
    """
    primitive = Primitive(name)
    primitive.def_impl(lambda first, *_, **__: first)
    primitive.def_abstract_eval(lambda first, *_, **__: first)
    mlir.register_lowering(primitive, lambda context, first, *_, **__: [first])
    jet.jet_rules[primitive] = lambda primals, series, **_: (primals[0], series[-1])
    return primitive


def _raise(*_: Any, message: str) -> NoReturn:
    raise TypeError(message)


_with_tangent_of_p = _identity("with_tangent_of")
ad.defjvp(_with_tangent_of_p, None, lambda tangent, *_: tangent)
batching.defbroadcasting(_with_tangent_of_p)

_refuse_tangent_p = _identity("refuse_tangent")
ad.defjvp(_refuse_tangent_p, _raise)
batching.defvectorized(_refuse_tangent_p)

_read_p = _identity(READ)
ad.deflinear2(_read_p, lambda cotangent, _: [cotangent])
batching.defvectorized(_read_p)
