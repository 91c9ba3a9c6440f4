"""The rules for calls and loops: the same construct again, around a lifted body.

Each is rebuilt with JAX's public function for it, to which a view is one more pytree.
"""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from flyte_jax._lift.equations import opened, types
from flyte_jax._lift.interpreter import Interpreter
from flyte_jax._ops.view import View
from flyte_jax._product.primitive import product_p

_CARRIED = "a loop carries it"

# For each jaxpr, its lifted functions. JAX traces and lowers a function once for all its calls.
_functions: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()


def _jit(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    """Donation is dropped: only an outermost `jit` can donate."""
    params, body = equation.params, equation.params["jaxpr"]
    inputs, outputs = (
        tuple(x if isinstance(x, jax.sharding.Sharding) else None for x in params[side])
        for side in ("in_shardings", "out_shardings")
    )
    reference = weakref.ref(body)  # The cache must not keep its own key alive.

    def function(*operands: View) -> tuple[View, ...]:
        return _as_sharded(lift.evaluate(reference(), operands), outputs)

    function.__name__ = params["name"]
    functions = {} if lift.recorder else _functions.setdefault(body, {})
    key = lift, params["name"], inputs, outputs, params["compiler_options_kvs"]
    if key not in functions:
        options: dict[str, Any] = {"compiler_options": dict(params["compiler_options_kvs"])}
        options |= {"in_shardings": inputs} if any(inputs) else {}
        options |= {"out_shardings": outputs} if any(outputs) else {}
        functions[key] = jax.jit(function, **options)
    return list(functions[key](*_as_sharded(operands, inputs)))


def _as_sharded(views: Sequence[View], shardings: Sequence[Any]) -> tuple[View, ...]:
    """Carries out the transposition of each view that has a sharding, which is for its value."""
    return tuple(x.materialised() if s else x for x, s in zip(views, shardings, strict=True))


def _call(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    return lift.evaluate(equation.params["call_jaxpr"], operands)


def _scan(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    params, body = equation.params, equation.params["jaxpr"]

    # Releases differ in the parameters that count these. A stack has one more axis outside.
    def count_unstacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        ranks = ([getattr(x, "ndim", None) for x in types(side)] for side in (outer, inner))
        return sum(a == b for a, b in zip(*ranks, strict=True))

    carries = count_unstacked(equation.outvars, opened(body)[0].outvars)
    end = count_unstacked(equation.invars, opened(body)[0].invars)
    constants, initial, stacks = operands[: end - carries], operands[end - carries : end], []
    for stack in operands[end:]:
        is_across = bool(stack.order) and stack.axes[0] != 0
        if is_across and lift.recorder:
            lift.recorder.copied([stack], "scan runs over an axis that is not its first")
        stacks.append(stack.materialised() if is_across else stack)

    def step(carry: list[Any], slices: list[View]) -> tuple[list[Any], list[View]]:
        results = lift.evaluate(body, [*constants, *map(View, carry), *slices])
        return lift.decode(results[:carries], _CARRIED), results[carries:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    with lift.recorder.repeating(params["length"]) if lift.recorder else contextlib.nullcontext():
        final, stacked = lax.scan(step, lift.decode(initial, _CARRIED), stacks, **options)
    return [*map(View, final), *stacked]


def _while(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    params = equation.params
    start, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(carry: list[Any], lift: Interpreter = lift) -> jax.Array:
        (flags,) = lift.evaluate(params["cond_jaxpr"], [*operands[:start], *map(View, carry)])
        return jnp.asarray(flags.array())

    def step(carry: list[Any]) -> list[Any]:
        results = lift.evaluate(params["body_jaxpr"], [*operands[start:end], *map(View, carry)])
        new = lift.decode(results, _CARRIED)
        if not params["cond_jaxpr"].out_avals[0].ndim:
            return new
        # Under `vmap` there is a flag for each example, and one that has finished keeps its carry.
        flags = goes_on(carry, dataclasses.replace(lift, recorder=None))
        return [
            jnp.where(jnp.expand_dims(flags, range(flags.ndim, old.ndim)), x, old)
            for x, old in zip(new, carry, strict=True)
        ]

    initial = lift.decode(operands[end:], _CARRIED)
    return list(map(View, lax.while_loop(lambda carry: goes_on(carry).any(), step, initial)))


def _remat(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    params = equation.params
    prevent_cse = params["prevent_cse"]
    flags = prevent_cse if isinstance(prevent_cse, tuple) else [prevent_cse] * len(operands)
    if params["differentiated"]:
        # This is the recomputation. JAX gives it a barrier, so that XLA cannot merge it with the
        # forward pass, and `jax.checkpoint` has no argument that asks for one.
        pairs = list(zip(operands, flags, strict=True))
        held = iter(lax.optimization_barrier([view for view, flag in pairs if flag]))
        operands = [next(held) if flag else view for view, flag in pairs]
    return checkpoint(lift, params, operands)


def checkpoint(lift: Interpreter, params: Mapping[str, Any], operands: list[View]) -> list[View]:
    """Calls a lifted `jaxpr` under `jax.checkpoint`, with its `policy` and `prevent_cse`."""
    policy = params["policy"] and functools.partial(_policy_for_products, params["policy"])
    body = functools.partial(lift.evaluate, params["jaxpr"])
    prevent_cse = any(jax.tree.leaves(params.get("prevent_cse", True)))
    return jax.checkpoint(body, prevent_cse=prevent_cse, policy=policy)(operands)


def _policy_for_products(
    policy: Callable[..., Any], primitive: Any, *operands: Any, **params: Any
) -> Any:
    """Asks a checkpoint policy about a `matmul` as about the `dot_general` that it replaces."""
    if primitive is not product_p:
        return policy(primitive, *operands, **params)
    a, b = operands[0], operands[-1]
    batch = tuple(axis for axis in range(a.ndim - 2) if 1 != a.shape[axis] == b.shape[axis])
    numbers = ((a.ndim - 1,), (b.ndim - 2,)), (batch, batch)
    return policy(lax.dot_general_p, a, b, dimension_numbers=numbers)


def _shard_map(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    params = equation.params

    def stored_spec(view: View, spec: jax.P) -> jax.P:
        if not view.order:
            return spec
        names = [*spec.partitions, *[None] * (view.stored.ndim - len(spec))]
        return spec.update(partitions=view.in_stored_order(names))

    def body(*shards: View) -> tuple[View, ...]:
        return tuple(view.materialised() for view in lift.evaluate(params["jaxpr"], shards))

    mapped = jax.shard_map(
        body,
        mesh=params["mesh"],
        in_specs=tuple(map(stored_spec, operands, params["in_specs"])),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )
    return list(mapped(*operands))


RULES = {
    "closed_call": _call,
    "eval_jaxpr": _call,
    "jit": _jit,
    "remat2": _remat,
    "scan": _scan,
    "shard_map": _shard_map,
    "while": _while,
}
