"""Sends each equation to the rule for its primitive.

An equation without a rule runs as it is, on decoded operands. So a primitive that this package has
never seen is slower than it could be, but never wrong.
"""

from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params

from flyte_jax._lift import (
    branches,
    control_flow,
    custom_derivatives,
    linear_solve,
    moves,
    products,
)
from flyte_jax._lift.equations import Readers
from flyte_jax._lift.interpreter import Interpreter
from flyte_jax._ops.view import View

# Each takes the interpreter, the equation and its operands, and returns the results.
_RULES_WITH_BODIES = (
    branches.RULES | control_flow.RULES | custom_derivatives.RULES | linear_solve.RULES
)
_RULES: dict[str, Any] = _RULES_WITH_BODIES | moves.RULES | products.RULES


def apply(
    lift: Interpreter, equation: JaxprEqn, operands: list[View], readers: Readers
) -> list[View]:
    """Returns the results of `equation`. `readers` says which equation reads each of them last."""
    name = equation.primitive.name
    if name == "dot_general":
        return products.dot_general(lift, equation, operands, readers)
    has_flytes = any(view.is_flyte for view in operands)
    if name in _RULES and (has_flytes or name == "transpose" or _has_products(equation)):
        return _RULES[name](lift, equation, operands)
    return lift.run_decoded(equation, operands)


def _has_products(equation: JaxprEqn) -> bool:
    if equation.primitive.name not in _RULES_WITH_BODIES:
        return equation.primitive.name in ("dot_general", *products.RULES)
    bodies = jaxprs_in_params(equation.params)
    return any(_has_products(inner) for body in bodies for inner in body.eqns)
