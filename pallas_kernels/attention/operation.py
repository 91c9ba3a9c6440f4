"""Attention as JAX sees it: the choice of a back end, and the rules for derivatives and `vmap`.

The twin is ordinary JAX code. The kernels stand behind a primitive, which does one of three
*parts*. The tangent is the twin's, but it transposes to the kernels' gradient. So reverse mode runs
the kernels, and forward mode and higher derivatives run the twin.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from pallas_kernels import dispatch, hardware, platforms
from pallas_kernels.attention import hopper, twin
from pallas_kernels.attention.problem import Inputs, Options
from pallas_kernels.dispatch import Backend
from pallas_kernels.hardware import Device
from pallas_kernels.rowwise.apply import mesh_obstacle


@dataclasses.dataclass(frozen=True)
class Call:
    """One part of attention on a device, with the `names` of the inputs that are differentiated.

    The forward part returns the result, and what its gradient needs. The others take those too. The
    tangent then takes the named inputs' tangents, and the gradient takes the result's cotangent.
    """

    options: Options
    device: Device
    part: Literal["forward", "tangent", "gradient"] = "forward"
    names: tuple[str, ...] = ()


def attend(inputs: Inputs, options: Options) -> jax.Array:
    """Returns softmax(scale · query @ key.T + bias) @ value, in the query's shape and type."""
    call = Call(options, hardware.target(inputs))
    if choose(call, inputs).backend.target:
        return bind(call, inputs)[0]
    query = jax.typeof(inputs.query)
    if not query.sharding.mesh.explicit_axes:
        return _in_xla(options, inputs)
    # The compiler divides the twin as it sees fit.
    return jax.sharding.auto_axes(functools.partial(_in_xla, options), out_sharding=query.sharding)(
        inputs
    )


def choose(call: Call, inputs: Inputs) -> dispatch.Choice:
    return dispatch.choose(_BACKENDS, (call, inputs), call.device, call.options.implementation)


def bind(call: Call, inputs: Inputs, *rest: jax.Array) -> list[jax.Array]:
    leaves, tree = jax.tree.flatten((inputs, *rest))
    bare = jax.tree.unflatten(tree, [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves])
    program = _program.trace(call, *bare).jaxpr
    return attention_p.bind(*platforms.vary_alike(leaves), call=call, tree=tree, program=program)


@functools.partial(jax.jit, static_argnums=0)
def _in_xla(options: Options, inputs: Inputs) -> jax.Array:
    return twin.attend(options, inputs.mask, **inputs.floats())


@functools.partial(jax.jit, static_argnums=0)
def _program(call: Call, inputs: Inputs, *rest: jax.Array) -> list[jax.Array]:
    if call.part == "tangent":
        return _by_twin(call, call.device, inputs, *rest)
    return choose(call, inputs).run(call, inputs, *rest)


def _by_kernels(call: Call, _: Device, inputs: Inputs, *rest: jax.Array) -> list[jax.Array]:
    if call.part == "forward":
        return list(hopper.forward(call.options, inputs))
    results = hopper.gradients(call.options, call.names, inputs, rest[:-1], rest[-1])
    return [results[name].astype(inputs.floats()[name].dtype) for name in call.names]


def _by_twin(call: Call, _: Device, inputs: Inputs, *rest: jax.Array) -> list[jax.Array]:
    floats = inputs.floats()

    def function(*moving: jax.Array) -> jax.Array:
        changed = dict(zip(call.names, moving, strict=True))
        return twin.attend(call.options, inputs.mask, **floats | changed)

    at = tuple(floats[name] for name in call.names)
    if call.part == "tangent":
        return [jax.jvp(function, at, rest[-len(at) :])[1]]
    if call.part == "gradient":
        return list(jax.vjp(function, *at)[1](rest[-1]))
    unused = jnp.zeros_like(inputs.query[..., 0].mT)
    return [function(), unused, unused]


def _obstacle(problem: tuple[Call, Inputs], _: Device) -> str | None:
    call, inputs = problem
    if not (inputs.query.size and inputs.key.planes[0].size):
        return "there is nothing to attend to"
    return hopper.obstacle(inputs, call.options) or mesh_obstacle(*jax.tree.leaves(inputs))


_BACKENDS = (
    Backend("mosaic_gpu", _by_kernels, dispatch.HOPPER, _obstacle),
    Backend("xla", _by_twin),
)


def _result_types(*types: Any, program: Any, **_: Any) -> tuple[Any, Any]:
    results = [
        types[0].update(shape=x.shape, dtype=x.dtype, sharding=x.sharding)
        for x in program.out_avals
    ]
    return results, program.effects


def _jvp(
    leaves: Sequence[Any], tangents: Sequence[Any], *, call: Call, tree: Any, program: Any
) -> Any:
    if call.part != "forward":
        tangents = list(map(ad.instantiate_zeros, tangents))
        return jax.jvp(
            lambda *x: _by_twin(call, call.device, *tree.unflatten(x)), leaves, tuple(tangents)
        )
    saved = attention_p.bind(*leaves, call=call, tree=tree, program=program)
    (inputs,), (changes,) = tree.unflatten(leaves), tree.unflatten(tangents)
    # An input's last leaf carries its derivative.
    lasts = {name: jax.tree.leaves(x, _is_zero)[-1:] for name, x in changes._asdict().items()}
    moving = {name: x for name, last in lasts.items() for x in last if not _is_zero(x)}
    results: list[Any] = [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in saved]
    if moving:
        tangent = dataclasses.replace(call, part="tangent", names=tuple(moving))
        results[:1] = bind(tangent, inputs, *saved, *moving.values())
    return saved, results


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero) or getattr(tangent, "dtype", None) == jax.dtypes.float0


def _transpose(cotangents: Sequence[Any], *leaves: Any, call: Call, tree: Any, **_: Any) -> Any:
    known, gradient = len(leaves) - len(call.names), dataclasses.replace(call, part="gradient")
    operands = tree.unflatten(leaves)[: -len(call.names)]
    results = bind(gradient, *operands, ad.instantiate_zeros(cotangents[0]))
    pairs = zip(leaves[known:], results, strict=True)
    return [None] * known + [x if ad.is_undefined_primal(leaf) else None for leaf, x in pairs]


def _batch(
    leaves: Sequence[Any], axes: Sequence[int | None], *, call: Call, tree: Any, **_: Any
) -> Any:
    """The mapped axis joins the batch."""
    size = next(x.shape[axis] for x, axis in zip(leaves, axes, strict=True) if axis is not None)
    fronts = [batching.bdim_at_front(x, axis, 1) for x, axis in zip(leaves, axes, strict=True)]
    inputs, *rest = tree.unflatten(fronts)
    batch = inputs.query.shape[1]

    def joined(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x, (size, batch, *x.shape[2:])).reshape(size * batch, *x.shape[2:])

    def joined_unless_shared(name: str) -> Any:
        x = getattr(inputs, name)
        is_shared = name in ("bias", "mask") and x is not None and x.shape[:2] == (1, 1)
        return x[0] if is_shared and name not in call.names else jax.tree.map(joined, x)

    results = bind(call, Inputs(*map(joined_unless_shared, Inputs._fields)), *map(joined, rest))
    results = [x.reshape(size, batch, *x.shape[1:]) for x in results]
    if call.part == "gradient" and "bias" in call.names and inputs.bias.shape[1] == 1:
        results[-1] = results[-1].sum(1, keepdims=True)
    return results, [0] * len(results)


attention_p = Primitive("flyte_attention")
attention_p.multiple_results = True
attention_p.def_impl(functools.partial(platforms.evaluate_by_jit, attention_p))
attention_p.def_effectful_abstract_eval(_result_types)
mlir.register_lowering(
    attention_p, platforms.lower_unvarying(lambda *x, program, **_: jaxpr_as_fun(program)(*x))
)
ad.primitive_jvps[attention_p] = _jvp
ad.primitive_transposes[attention_p] = _transpose
batching.primitive_batchers[attention_p] = _batch
