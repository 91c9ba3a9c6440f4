"""The rule for `jax.checkpoint` and custom derivatives as `jax.experimental.hijax` traces them.

JAX does that under `jax_remat3`, `jax_custom_jvp3` and `jax_custom_vjp3`. One primitive then stands
for all three, and its one parameter is an object that can `expand` into its body.
"""

from typing import Any

import jax
from jax.extend.core import JaxprEqn

from flyte_jax._lift import control_flow, custom_derivatives
from flyte_jax._lift.equations import opened, types
from flyte_jax._lift.interpreter import Interpreter
from flyte_jax._ops.view import View

_CHECKPOINT = "RematTraced"
_DERIVATIVES = {
    "CustomJVPTraced": custom_derivatives.custom_jvp,
    "CustomVJPTraced": custom_derivatives.custom_vjp,
}


def bodies(equation: JaxprEqn) -> list[Any]:
    """Returns the body of `equation`, if it is one of the three."""
    is_known = _kind(equation) in (_CHECKPOINT, *_DERIVATIVES)
    return [opened(_expanded(equation))[0]] if is_known else []


def _call(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    (operation,), kind = equation.params.values(), _kind(equation)
    # Before 0.11, its rule differentiates by every operand, and so by a flyte's planes.
    if kind == _CHECKPOINT and jax.__version_info__ >= (0, 11):
        return control_flow.checkpoint(lift, operation.params, operands)
    if kind in _DERIVATIVES:
        return _DERIVATIVES[kind](lift, equation, operands, _expanded(equation))
    return lift.run_decoded(equation, operands, f"{kind} reads it")


def _kind(equation: JaxprEqn) -> str:
    (operation,) = equation.params.values()
    while type(operation).__name__ == "VmapOf":
        operation = operation.prim
    return type(operation).__name__


def _expanded(equation: JaxprEqn) -> Any:
    (operation,) = equation.params.values()
    expand = jax.make_jaxpr(lambda *leaves: operation.expand(*operation.in_tree.unflatten(leaves)))
    return expand(*types(equation.invars))


RULES = {"call_hi_primitive": _call}
