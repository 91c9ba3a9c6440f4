"""Sends each equation to the rule for its primitive.

An equation without a rule runs as it is, on decoded operands. So a primitive that this package has
never seen is slower than it could be, but never wrong.
"""

from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params

from flyte_jax._lift import (
    attention,
    branches,
    control_flow,
    custom_derivatives,
    factorisations,
    hijax,
    linear_solve,
    moves,
    products,
)
from flyte_jax._lift.equations import Links
from flyte_jax._lift.interpreter import Interpreter
from flyte_jax._ops.view import View

# Each takes the interpreter, the equation and its operands, and returns the results.
_RULES_WITH_BODIES: dict[str, Any] = (
    branches.RULES
    | control_flow.RULES
    | custom_derivatives.RULES
    | hijax.RULES
    | linear_solve.RULES
)
_RULES: dict[str, Any] = _RULES_WITH_BODIES | attention.RULES | products.RULES | moves.RULES
# These take the jaxpr's links too.
_RULES_WITH_LINKS: dict[str, Any] = {"dot_general": products.dot_general} | factorisations.RULES


def apply(lift: Interpreter, equation: JaxprEqn, operands: list[View], links: Links) -> list[View]:
    """Returns the results of `equation`. `links` are those of its jaxpr."""
    name = equation.primitive.name
    if name in _RULES_WITH_LINKS:
        return _RULES_WITH_LINKS[name](lift, equation, operands, links)
    if products.is_needless_cast(equation, links):
        return list(map(products.widened, operands))
    has_flytes = any(view.is_flyte for view in operands)
    if name in _RULES and (has_flytes or name == "transpose" or _has_products(equation)):
        return _RULES[name](lift, equation, operands)
    return lift.run_decoded(equation, operands)


def _has_products(equation: JaxprEqn) -> bool:
    if (name := equation.primitive.name) not in _RULES_WITH_BODIES:
        return name in (*_RULES_WITH_LINKS, *attention.RULES, *products.RULES)
    bodies = hijax.bodies(equation) if name in hijax.RULES else jaxprs_in_params(equation.params)
    return any(_has_products(inner) for body in bodies for inner in body.eqns)
