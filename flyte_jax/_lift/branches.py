"""The rule for `cond`. A result stays a flyte if every branch that defines it gives one alike.

That matters in a gradient, where JAX returns the weights from the forward branch as residuals.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from flyte_jax._lift.equations import opened
from flyte_jax._lift.interpreter import Interpreter
from flyte_jax._ops.view import View


def _cond(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    (index, *inputs), jaxprs = operands, equation.params["branches"]
    # Under `jit` each is traced once: to see what it returns, and to call it.
    bodies = [jax.jit(functools.partial(lift.evaluate, jaxpr)) for jaxpr in jaxprs]
    undefined = list(map(_undefined_results, jaxprs))
    results = [body.eval_shape(inputs) for body in bodies]
    flytes = [
        _common_flyte([own[i] for own, skip in zip(results, undefined, strict=True) if not skip[i]])
        for i in range(len(equation.outvars))
    ]

    def conform(view: View, flyte: View | None, is_undefined: bool) -> View:
        if flyte is None:
            return View(*lift.decode([view], "only some branches of cond return a flyte there"))
        if not is_undefined:
            return flyte.holding(view.stored)
        like = view.transpose(flyte.in_stored_order(range(flyte.stored.ndim))).array()
        return jax.tree.map(lambda leaf: jnp.zeros_like(like, leaf.dtype), flyte)

    def run(branch: int) -> list[View]:
        return list(map(conform, bodies[branch](inputs), flytes, undefined[branch]))

    branches = [functools.partial(run, branch) for branch in range(len(jaxprs))]
    if (platforms := equation.params.get("branches_platforms")) is None:
        return lax.switch(index.array(), branches)
    pairs = zip(platforms, branches, strict=True)
    return lax.platform_dependent(**{p: run for names, run in pairs for p in names or ["default"]})


def _undefined_results(branch: Any) -> list[bool]:
    """Says which results are only placeholders, for the residuals of other branches."""
    jaxpr, undefined = opened(branch)[0], set()

    def is_undefined(atom: Any) -> bool:
        return not isinstance(atom, Literal) and atom in undefined

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        is_spread = name in ("broadcast_in_dim", "pvary") and is_undefined(equation.invars[0])
        if name == "empty2" or is_spread:
            undefined.update(equation.outvars)
    return list(map(is_undefined, jaxpr.outvars))


def _common_flyte(views: Sequence[View]) -> View | None:
    """Returns a view like all of `views`, if they are flytes that are stored alike."""
    if len({(jax.tree.structure(x.stored), x.order) for x in views}) != 1 or not views[0].is_flyte:
        return None
    sources = tuple(dict.fromkeys(source for view in views for source in view.sources))
    return dataclasses.replace(views[0], sources=sources, is_part=all(x.is_part for x in views))


RULES = {"cond": _cond}
