"""What a kernel needs from the program around it: its platform, and its types in `shard_map`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")


def only_for(platform: str, message: str, kernel: Callable[..., T], *args: Any) -> T:
    """Returns `kernel(*args)`, in a program that can be lowered for `platform` alone.

    Lowering for another raises a ValueError with `message`, in which "{}" stands for that other.
    Tracing cannot tell: a machine without the device may lower for it, or interpret the kernel.
    """
    kernel = jax.jit(kernel)
    if kernel.trace(*args).jaxpr.effects:  # The interpreters' callbacks.
        return kernel(*args)
    return kernel(*jax.tree.map(lambda x: _check_p.bind(x, only=platform, message=message), args))


def cuda_branch(kernel: Callable[..., T], *arrays: jax.Array) -> T:
    """Returns `kernel(*arrays)`, for the CUDA branch of a `lax.platform_dependent`.

    An export for several platforms lowers each branch for all of them, which Pallas refuses. Here
    the kernel is lowered for CUDA, and the others, which never reach it, get zeros.
    """
    program, types = jax.make_jaxpr(kernel, return_shape=True)(*arrays)
    if program.effects:  # The interpreters' callbacks.
        results = jaxpr_as_fun(program)(*arrays)
    else:
        results = _branch_p.bind(*arrays, program=program)
    return jax.tree.unflatten(jax.tree.structure(types), results)


def vary_alike(arrays: Sequence[jax.Array], like: Sequence[jax.Array] = ()) -> list[jax.Array]:
    """Inside `shard_map`, marks `arrays` as varying wherever any of them, or of `like`, does."""

    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, (*arrays, *like)))
    return [lax.pcast(x, tuple(sorted(axes - varying(x))), to="varying") for x in arrays]


def lower_unvarying(function: Callable[..., Sequence[jax.Array]]) -> Any:
    """`mlir.lower_fun`, for a function whose arrays must vary over no axis of a `shard_map`."""

    def bare(types: Sequence[Any]) -> list[Any]:
        return [jax.core.ShapedArray(t.shape, t.dtype, sharding=t.sharding) for t in types]

    def lower(ctx: Any, *values: Any, **params: Any) -> Any:
        inner = ctx.replace(avals_in=bare(ctx.avals_in), avals_out=bare(ctx.avals_out))
        results = mlir.lower_fun(function)(inner, *values, **params)
        ctx.set_tokens_out(inner.tokens_out)
        return results

    return lower


def _lower_check(ctx: Any, x: Any, *, only: str, message: str) -> list[Any]:
    for platform in ctx.platforms or ctx.module_context.platforms:
        if platform != only:
            raise ValueError(message.format(platform))
    return [x]


def _lower_branch(ctx: Any, *values: Any, program: Any) -> Any:
    def zeros(*_: jax.Array) -> list[jax.Array]:
        return [jnp.zeros(x.shape, x.dtype) for x in program.out_avals]

    targets = tuple(ctx.platforms or ctx.module_context.platforms)
    is_elsewhere = "cuda" not in targets and len(ctx.module_context.platforms) > 1
    return mlir.lower_fun(zeros if is_elsewhere else jaxpr_as_fun(program))(ctx, *values)


def _batch_branch(arrays: Any, axes: Any, *, program: Any) -> Any:
    results = cuda_branch(jax.vmap(jaxpr_as_fun(program), tuple(axes)), *arrays)
    return results, [0] * len(results)


def evaluate_by_jit(primitive: Primitive, *arrays: jax.Array, **params: Any) -> Any:
    """The eager rule of a primitive that has a lowering."""
    with jax.disable_jit(False):
        return jax.jit(functools.partial(primitive.bind, **params))(*arrays)


_check_p = Primitive("check_platform")
_check_p.def_impl(functools.partial(evaluate_by_jit, _check_p))
_check_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_check_p, _lower_check)
batching.defvectorized(_check_p)
ad.defjvp(_check_p, lambda tangent, x, **_: tangent)

_branch_p = Primitive("cuda_branch")
_branch_p.multiple_results = True
_branch_p.def_impl(functools.partial(evaluate_by_jit, _branch_p))
_branch_p.def_abstract_eval(lambda *_, program: program.out_avals)
mlir.register_lowering(_branch_p, _lower_branch)
# With a rule of its own, CUDA is lowered apart from the other platforms.
mlir.register_lowering(_branch_p, functools.partial(_lower_branch), platform="cuda")
batching.primitive_batchers[_branch_p] = _batch_branch
