"""Python's arithmetic and comparison operators, on a flyte's decoded values."""

import operator
import sys
from collections.abc import Callable
from typing import Any, get_args

import jax
from jax.typing import ArrayLike


def _decoded(x: Any) -> Any:
    return x.astype(x.dtype) if isinstance(x, Elementwise) else x  # type: ignore[attr-defined]


def _unary(op: Callable[[Any], Any]) -> Callable[[Any], jax.Array]:
    return lambda self: op(_decoded(self))


def _binary(op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], jax.Array]:
    return lambda self, other: op(_decoded(self), _decoded(other))


def _reflected(op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], jax.Array]:
    return lambda self, other: op(other, _decoded(self))


def _comparison(op: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """As with an array, an operand that is not numeric is simply unequal."""

    def compare(self: Any, other: Any) -> Any:
        # The caches of jax 0.10 compare static arguments of unlike hashes, and need a truth value.
        caller = sys._getframe(1)
        in_jax = caller.f_globals.get("__name__", "").startswith("jax.")
        is_key = in_jax and caller.f_code.co_name in ("__eq__", "_infer_params")
        # To Python 3.11 a tracer is an instance of `jax.Array`, but not of a union that holds it.
        is_numeric = isinstance(other, (Elementwise, list, tuple, *get_args(ArrayLike)))
        if is_key or not is_numeric:
            return NotImplemented  # Python then compares identities.
        return op(_decoded(self), _decoded(other))

    return compare


class Elementwise:
    """The base class that gives `FlyteArray` its operators. Each returns an ordinary array."""

    __slots__ = ()

    __neg__, __pos__, __abs__ = _unary(operator.neg), _unary(operator.pos), _unary(operator.abs)
    __add__, __radd__ = _binary(operator.add), _reflected(operator.add)
    __sub__, __rsub__ = _binary(operator.sub), _reflected(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul), _reflected(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv), _reflected(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv), _reflected(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod), _reflected(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow), _reflected(operator.pow)
    __lt__, __le__ = _binary(operator.lt), _binary(operator.le)
    __gt__, __ge__ = _binary(operator.gt), _binary(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
    __hash__ = object.__hash__  # By identity, so that a flyte can be a static argument.

    def __bool__(self) -> bool:
        return bool(_decoded(self))
