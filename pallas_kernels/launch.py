"""What surrounds every kernel: the check that it can run here, and its types under `shard_map`."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, get_args

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

T = TypeVar("T")

Implementation = Literal["mosaic_gpu", "mosaic_tpu", "xla"]

_TARGETS = {"mosaic_gpu": ("cuda", "a Hopper GPU"), "mosaic_tpu": ("tpu", "a TPU")}


def check_implementation(implementation: str | None) -> None:
    if implementation not in (*get_args(Implementation), None):
        raise ValueError(f"Unknown {implementation=}. Use one of {get_args(Implementation)}.")


def cannot_run(implementation: str, obstacle: str) -> ValueError:
    return ValueError(
        f"{implementation=} cannot run here: {obstacle}. Leave out the implementation and its "
        "options, and the fastest that applies will run."
    )


def wrong_platform(implementation: str, platform: str) -> ValueError:
    needed = _TARGETS[implementation][1]
    return cannot_run(implementation, f"the kernels need {needed}, and this is for {platform}")


def insist(implementation: str, kernel: Callable[..., T], *args: Any) -> T:
    """Returns `kernel(*args)`, in a program that refuses to be lowered for another platform.

    Tracing cannot tell: a machine without the device may lower for it, or interpret the kernel.
    """
    kernel = jax.jit(kernel)
    if kernel.trace(*args).jaxpr.effects:  # The interpreters' callbacks.
        return kernel(*args)
    return kernel(*jax.tree.map(lambda x: _insist_p.bind(x, implementation=implementation), args))


def vary_alike(arrays: Sequence[jax.Array], like: Sequence[jax.Array] = ()) -> list[jax.Array]:
    """Inside `shard_map`, marks `arrays` as varying wherever any of them, or of `like`, does."""

    def varying(x: jax.Array) -> frozenset[str]:
        return jax.typeof(x).manual_axis_type.varying

    axes = frozenset().union(*map(varying, (*arrays, *like)))
    return [lax.pcast(x, tuple(sorted(axes - varying(x))), to="varying") for x in arrays]


def _check_platform(ctx: Any, x: Any, *, implementation: str) -> list[Any]:
    for platform in ctx.platforms or ctx.module_context.platforms:
        if platform != _TARGETS[implementation][0]:
            raise wrong_platform(implementation, platform)
    return [x]


def _evaluate(x: jax.Array, *, implementation: str) -> jax.Array:
    with jax.disable_jit(False):
        return jax.jit(lambda x: _insist_p.bind(x, implementation=implementation))(x)


_insist_p = Primitive("insist")
_insist_p.def_impl(_evaluate)
_insist_p.def_abstract_eval(lambda x, **_: x)
mlir.register_lowering(_insist_p, _check_platform)
batching.defvectorized(_insist_p)
ad.defjvp(_insist_p, lambda tangent, x, **_: tangent)
