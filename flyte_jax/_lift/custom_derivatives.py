"""The rules for functions with custom derivatives, which hold if the lifted one is differentiated.

The new function's body is the old one's, lifted. Its derivative is that of the old equation, lifted
too, so JAX itself applies the user's rule, and the products in that rule read the flytes.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import JaxprEqn
from jax.interpreters import ad

from flyte_jax._lift.equations import bind
from flyte_jax._lift.interpreter import Interpreter
from flyte_jax._ops.view import View

_RETURNED = "a function with a custom derivative returns it"


def custom_jvp(
    lift: Interpreter, equation: JaxprEqn, operands: list[View], body: Any = None
) -> list[View]:
    def rule(primals: tuple[View, ...], tangents: tuple[View, ...]) -> tuple[Any, Any]:
        leaves = {i: _differentiable_leaf(tangent) for i, tangent in enumerate(tangents)}
        nonzero = {i: x for i, x in leaves.items() if not isinstance(x, SymbolicZero | None)}

        def jvp(*arrays: jax.Array) -> list[jax.Array]:
            function, at = _as_function_of(list(nonzero), equation, arrays[: len(primals)])
            return jax.tree.leaves(jax.jvp(function, at, arrays[len(primals) :]))

        directions = [primals[i].holding(x) for i, x in nonzero.items()]
        results = lift.decode(lift.call(jvp, [*primals, *directions]), _RETURNED)
        return results[: len(equation.outvars)], results[len(equation.outvars) :]

    function = jax.custom_jvp(_lifted(lift, body or equation.params["call_jaxpr"]))
    function.defjvp(rule, symbolic_zeros=True)
    return list(map(View, function(*operands)))


def custom_vjp(
    lift: Interpreter, equation: JaxprEqn, operands: list[View], body: Any = None
) -> list[View]:
    count = len(equation.outvars)
    structures: list[Any] = [jax.tree.structure(view) for view in operands]

    def forward(*marked: View) -> tuple[list[jax.Array], Any]:
        leaves = map(_differentiable_leaf, marked)
        perturbed = [i for i, leaf in enumerate(leaves) if leaf is not None and leaf.perturbed]
        pullbacks = []

        def vjp(*arrays: jax.Array) -> list[jax.Array]:
            function, at = _as_function_of(perturbed, equation, arrays)
            results, pullback = jax.vjp(function, *at)
            pullbacks.append(jax.tree.structure(pullback))
            return [*results, *jax.tree.leaves(pullback)]

        views = lift.call(vjp, jax.tree.map(lambda leaf: leaf.value, marked))
        # The residuals stay views, so a weight among them stays a flyte.
        pull = functools.partial(backward, perturbed, pullbacks[0], [x.order for x in marked])
        return lift.decode(views[:count], _RETURNED), jax.tree_util.Partial(pull, views[count:])

    def backward(
        perturbed: list[int], pullback: Any, orders: list[Any], residuals: list[View], out: Any
    ) -> tuple[Any, ...]:
        def pull(*arrays: jax.Array) -> Sequence[jax.Array]:
            return pullback.unflatten(arrays[count:])(list(arrays[:count]))

        out = [ad.zeros_like_aval(x.aval) if isinstance(x, SymbolicZero) else x for x in out]
        cotangents: list[Any] = [None] * len(structures)
        for i, view in zip(perturbed, lift.call(pull, [*map(View, out), *residuals]), strict=True):
            axes = View(view.stored, orders[i]).in_stored_order(range(view.type.ndim))
            planes = [None] * (structures[i].num_leaves - 1)
            cotangents[i] = structures[i].unflatten([*planes, view.transpose(axes).array()])
        return tuple(cotangents)

    function = jax.custom_vjp(_lifted(lift, body or equation.params["call_jaxpr"]))
    function.defvjp(forward, lambda pull, cotangents: pull(cotangents), symbolic_zeros=True)
    return list(map(View, function(*operands)))


def _lifted(lift: Interpreter, body: Any) -> Callable[..., list[jax.Array]]:
    return lambda *views: lift.decode(lift.evaluate(body, views), _RETURNED)


def _differentiable_leaf(view: View) -> Any:
    """Returns the leaf that carries the derivative of `view`: a flyte's tap, which may be None."""
    return jax.tree.leaves(view, is_leaf=lambda x: x is None)[-1]


def _as_function_of(
    positions: Sequence[int], equation: JaxprEqn, operands: Sequence[jax.Array]
) -> tuple[Callable[..., list[jax.Array]], tuple[jax.Array, ...]]:
    """Returns `equation` as a function of some of its operands, and the values of those."""

    def function(*values: jax.Array) -> list[jax.Array]:
        changed = dict(zip(positions, values, strict=True))
        return bind(equation, [changed.get(i, x) for i, x in enumerate(operands)])

    return function, tuple(operands[i] for i in positions)


RULES = {"custom_jvp_call": custom_jvp, "custom_vjp_call": custom_vjp}
