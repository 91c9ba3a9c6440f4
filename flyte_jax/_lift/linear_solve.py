"""The rule for `custom_linear_solve`: the same equation, with each of its four bodies lifted."""

import dataclasses
import itertools
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from flyte_jax._lift.equations import bind
from flyte_jax._lift.interpreter import Interpreter
from flyte_jax._ops.view import View

_SOLVED = "a linear solve takes or returns it"


def _linear_solve(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    """The operands are the constants of each body in turn, and then the right-hand side."""
    bodies, lengths = equation.params["jaxprs"], equation.params["const_lengths"]
    ends = [0, *itertools.accumulate(lengths)]
    constants = [operands[start:end] for start, end in itertools.pairwise(ends)]
    b = lift.decode(operands[ends[-1] :], _SOLVED)

    def lifted(name: str, body: Any, views: list[View]) -> Any:
        # The other bodies run only in derivatives, so the report leaves them out.
        inner = lift if name == "solve" else dataclasses.replace(lift, recorder=None)

        def function(views: list[View], x: list[jax.Array]) -> list[jax.Array]:
            return inner.decode(inner.evaluate(body, [*views, *map(View, x)]), _SOLVED)

        return body and jax.make_jaxpr(function)(views, body.in_avals[len(views) :])

    leaves = list(map(jax.tree.leaves, constants))
    changed = {
        "jaxprs": bodies._make(map(lifted, bodies._fields, bodies, constants)),
        "const_lengths": lengths._make(map(len, leaves)),
    }
    return list(map(View, bind(equation, [*itertools.chain(*leaves), *b], **changed)))


RULES = {"custom_linear_solve": _linear_solve}
