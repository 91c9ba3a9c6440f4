"""A block's tail: all that follows attention. Rows do not meet in it, so one kernel can do it."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, get_args

import jax
import jax.numpy as jnp

from pallas_kernels import platforms
from pallas_kernels.tiers import round_up
from pallas_kernels.transformer.linear import mlp
from pallas_kernels.transformer.linear import normed as normed_product
from pallas_kernels.transformer.needs import LayerShape, Needs, Option
from pallas_kernels.transformer.operands import Projection, ResidualStream
from pallas_kernels.transformer.plan import LayerKernels
from pallas_kernels.transformer.tail.operands import Cotangents, Operands, Saved
from pallas_kernels.transformer.tail.schedule import CONSUMERS, PEERS, SIDE, Kind, TailSchedule

T = TypeVar("T")


def project_and_mlp(
    kernels: LayerKernels,
    mixed: jax.Array,
    skip: jax.Array,
    weights: tuple[Projection, Projection, Projection],
    eps: float,
    normed: bool = False,
) -> ResidualStream:
    """Returns `mlp_and_norm` of `project_and_norm` of `mixed` and `skip`, each (..., hidden).

    `weights` are the projection, (hidden, hidden), and the MLP's `gate_up` and `down`.
    """
    projection, gate_up, down = weights
    if not kernels.plan.fusion.tail:
        stream = normed_product.project_and_norm(kernels, mixed, projection, skip, eps)
        return mlp.mlp_and_norm(kernels, stream, gate_up, down, eps, normed)
    operands = Operands(*platforms.vary_alike([mixed, skip, *(w.bfloat16() for w in weights)]))
    rows, (width, inner) = math.prod(skip.shape[:-1]), operands.down.shape
    schedule = TailSchedule("forward", rows, width, inner, kernels.device.cores, normed, eps)
    if schedule.obstacle:
        raise ValueError(
            f"Got a plan that fuses the block's tail, but {schedule.obstacle}. Make the plan for "
            "this model."
        )
    return _fused(schedule, operands)


def needs(shape: LayerShape) -> Needs | None:
    """Returns None for a layer that has no such tail, or one that is too wide for a program."""
    rows, hidden, inner = shape.rows, shape.hidden, shape.intermediate
    schedule = TailSchedule("forward", rows, hidden, inner)
    if shape.mixer_intermediate or shape.local_mixing or schedule.obstacle:
        return None
    traffic = [(2 * (2 * rows + hidden + 3 * inner) * hidden, 2 * rows * hidden)]
    smem_bytes = max(schedule._replace(kind=kind).smem_bytes for kind in get_args(Kind))
    return Needs("tail", [Option(True, "128 resident rows", smem_bytes)], None, traffic)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(schedule: TailSchedule, operands: Operands) -> ResidualStream:
    y = _run_forward(schedule, operands).y
    return ResidualStream(y, y)


def _forward(
    schedule: TailSchedule, operands: Operands
) -> tuple[ResidualStream, tuple[Operands, Saved]]:
    saved = _run_forward(schedule._replace(kind="saving"), operands)
    return ResidualStream(saved.y, saved.y), (operands._replace(skip=None), saved)


def _backward(
    schedule: TailSchedule, kept: tuple[Operands, Saved], g: ResidualStream
) -> tuple[Operands]:
    return (_run_backward(schedule._replace(kind="backward"), *kept, g),)


# With `optimize_remat`, the first pass under `jax.checkpoint` writes nothing for the gradient.
_fused.defvjp(_forward, _backward, optimize_remat=True)


@functools.partial(jax.jit, static_argnums=(0,))
def _run_forward(schedule: TailSchedule, operands: Operands) -> Saved:
    """The result `y` has the shape of the operands. The rest stays as the kernels take it."""
    # Imported here, because Pallas takes a second to import.
    from pallas_kernels.transformer.tail import kernels

    state, number = _state(schedule), _numbers(schedule)
    types = Saved(state)
    if schedule.kind == "saving":
        wide, gated = _strips(schedule, 2 * schedule.chunks), _strips(schedule, schedule.chunks)
        types = Saved(state, state, wide, gated, number, number)
        if schedule.normed:
            types = types._replace(branch=_strips(schedule, schedule.across), r=number)
    saved = _launch(kernels.forward, schedule, _as_stacks(operands), types)
    return _vary_like(operands.skip, saved._replace(y=_unstack(saved.y, operands.skip)))


@functools.partial(jax.jit, static_argnums=(0,))
def _run_backward(
    schedule: TailSchedule, operands: Operands, saved: Saved, g: ResidualStream
) -> Operands:
    from pallas_kernels.transformer.tail import kernels, weight_gradient_kernel

    stacks, y, by_y = _as_stacks((operands, saved.y, g))
    state = _state(schedule)
    types = Cotangents(state, state, _strips(schedule, 2 * schedule.chunks), state)
    inputs = stacks._replace(mixed=None), saved._replace(y=y, gated=None), by_y
    by = _launch(kernels.backward, schedule, inputs, types)
    products = (by.skip, stacks.mixed), (by.wide, saved.x), (saved.gated, by.down_product)
    by_projection, by_gate_up, by_down = weight_gradient_kernel.run(products, schedule.cores)
    by_states = _unstack(by.mixed, saved.y), _unstack(by.skip, saved.y)
    return _vary_like(saved.y, Operands(*by_states, by_projection, by_gate_up, by_down.T))


def _launch(kernel: Callable[..., None], schedule: TailSchedule, inputs: Any, types: T) -> T:
    """Returns an array for each of `types`, which `kernel` has made of `inputs`."""
    from pallas_kernels.gpu import launch

    outputs, tree = jax.tree.flatten(types)
    unflatten = functools.partial(jax.tree.unflatten, tree)
    results = launch.run(
        "flyte_tail_backward" if schedule.kind == "backward" else "flyte_tail",
        lambda inputs, outs, scratch: kernel(schedule, inputs, unflatten(outs), scratch),
        inputs=inputs,
        outputs=outputs,
        scratch=schedule.scratch,
        programs=schedule.clusters,
        warpgroups=CONSUMERS + 1,
        cluster_size=PEERS,
    )
    return unflatten(results)


def _state(schedule: TailSchedule) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((1, round_up(schedule.rows, 8), schedule.width), jnp.bfloat16)


def _strips(schedule: TailSchedule, count: int) -> jax.ShapeDtypeStruct:
    """A wide array has a strip for each chunk. Out of whole rows, HBM would move it slowly."""
    return jax.ShapeDtypeStruct((count, round_up(schedule.rows, 8), SIDE), jnp.bfloat16)


def _numbers(schedule: TailSchedule) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((schedule.tiles * PEERS * SIDE,), jnp.float32)


def _as_stacks(arrays: T) -> T:
    """Makes each a stack of one matrix, whose rows are a multiple of 8, as TMA wants them."""

    def as_stack(x: jax.Array) -> jax.Array:
        x = x.reshape(1, -1, x.shape[-1])
        return jnp.pad(x, [(0, 0), (0, -x.shape[1] % 8), (0, 0)])

    return jax.tree.map(as_stack, arrays)


def _unstack(stack: jax.Array, like: jax.Array) -> jax.Array:
    return stack[0, : math.prod(like.shape[:-1])].reshape(like.shape)


def _vary_like(x: jax.Array, arrays: T) -> T:
    return jax.tree.map(lambda array: platforms.vary_alike([array], like=[x])[0], arrays)
