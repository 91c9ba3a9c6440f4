"""Gradients with respect to flytes.

The planes cannot carry a gradient: some are integers, and in bfloat16 a thousand ones sum to 256.
So JAX differentiates with respect to a stand-in for each flyte, its tap, to which every operation
that reads the flyte sends its derivative. A tap's value is never read, so `jit` never allocates it.

A derivative that reaches a tap in any other way shows that the function has computed on a flyte's
leaves as if they were its values, and is refused.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from flyte_jax._array import FlyteArray, is_flyte, unpack
from flyte_jax._codec.tangents import READ, refuse_tangents
from flyte_jax._formats import check_x64
from flyte_jax._training.dataflow import propagate

_FLYTE_IN_AUX = (
    "A FlyteArray returned as auxiliary data cannot be differentiated by an outer gradient. "
    "Return fj.decode(w) or jax.lax.stop_gradient(w) instead."
)
_LEAVES_AS_VALUES = (
    "The function computes on the leaves of a FlyteArray, as jax.tree.leaves and optax.tree.norm "
    "do. They are bit fields, not its values. Use the leaves of fj.decode_tree(params)."
)

# The marks of a tap's tangent that no reader of flytes has taken, and of a sum over one.
_TAP, _SUM = 1, 2


def value_and_grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """`jax.value_and_grad` for arguments that hold flytes.

    Args:
      fun: A function that returns a real scalar.
      argnums: The position, or positions, of the arguments to differentiate. Each is a pytree of
        flytes and float arrays.
      has_aux: Whether `fun` returns a pair of the scalar and other data.

    Returns:
      A function that takes the arguments of `fun`, and returns its result and the gradient. Where
      an argument has a flyte, the gradient has an ordinary array of that shape and decoded type.
    """
    positions = (argnums,) if isinstance(argnums, int) else tuple(argnums)

    @functools.wraps(fun)
    def value_and_grad_fun(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= i < len(args) for i in positions):
            raise TypeError(f"Got {argnums=}, but only {len(args)} positional arguments.")

        def of_taps(taps: tuple[Any, ...]) -> Any:
            tapped = list(args)
            for i, tree in zip(positions, taps, strict=True):
                tapped[i] = jax.tree.map(_attach_tap, args[i], tree, is_leaf=is_flyte)
            result = fun(*tapped, **kwargs)
            return result if has_aux else (result, None)

        inputs = tuple(args[i] for i in positions)
        taps = jax.tree.map(_make_tap, inputs, is_leaf=is_flyte)
        jax.eval_shape(jax.grad(lambda _: 0.0), taps)  # Refuses integers, which `vjp` lets pass.
        value, pullback, aux = jax.vjp(of_taps, taps, has_aux=True)
        one = jax.grad(lambda value: value)(value)  # Refuses all but a real scalar.
        _check_taps(pullback, inputs)
        (grads,) = pullback(one)
        aux = jax.tree.map(_detach_tap, aux, is_leaf=is_flyte)
        return (value, aux) if has_aux else value, grads[0] if isinstance(argnums, int) else grads

    return value_and_grad_fun


def grad(
    fun: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """`jax.grad` for arguments that hold flytes. It takes what `value_and_grad` takes.

    Returns:
      A function that returns the gradient, or with `has_aux` the gradient and the other data.
    """

    @functools.wraps(fun)
    def grad_fun(*args: Any, **kwargs: Any) -> Any:
        value, grads = value_and_grad(fun, argnums, has_aux)(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return grad_fun


def _check_taps(pullback: Any, inputs: Any) -> None:
    """Raises if the tangent of a tap reaches the result without passing a reader of flytes."""
    marks = [_TAP * is_flyte(leaf) for leaf in jax.tree.leaves(inputs, is_leaf=is_flyte)]
    if any(propagate(pullback.jaxpr, marks, _follow_tap)):
        raise TypeError(_LEAVES_AS_VALUES)


def _follow_tap(primitive: str, mark: int) -> int:
    if primitive == READ:
        return 0
    # A custom rule or a solver may read the flyte out of sight, and `ravel_pytree` splits off the
    # other leaves again. Neither can turn a sum back into a flyte.
    if mark == _TAP and re.search("custom|call|split", primitive):
        return 0
    return _SUM if primitive in ("reduce_sum", "dot_general") else mark


def _make_tap(leaf: Any) -> Any:
    if not is_flyte(leaf):
        return leaf
    check_x64(leaf.format)
    planes, tap = unpack(leaf)
    # An enclosing gradient's tap is used again, so that its tangents still arrive.
    return jnp.zeros_like(planes[0], leaf.format.dtype) if tap is None else tap


def _attach_tap(leaf: Any, tap: Any) -> Any:
    return FlyteArray(leaf.format, unpack(leaf)[0], tap) if is_flyte(leaf) else tap


def _detach_tap(leaf: Any) -> Any:
    if not is_flyte(leaf):
        return leaf
    planes, _ = refuse_tangents(unpack(leaf), _FLYTE_IN_AUX)
    return FlyteArray(leaf.format, planes)
