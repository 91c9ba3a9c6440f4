"""Runs an operation on rows with the implementation that is named, or the fastest that applies."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels import hardware, launch
from pallas_kernels.fused.rows import RowOp
from pallas_kernels.fused.tiling import Tiling, padded_width, resolve
from pallas_kernels.launch import Implementation
from pallas_kernels.tiers import Tier


class Route(NamedTuple):
    """Where an operation and its gradient run. None is the Hopper kernel on CUDA, and else XLA."""

    implementation: Implementation | None
    tiling: Tiling


def route(
    ops: Sequence[RowOp],
    tier: Tier | Tiling | None,
    implementation: Implementation | None,
    x: jax.Array,
) -> Route:
    """Checks what the caller has named for `ops`, of which `x` is an operand."""
    return Route(choose(implementation, x), resolve(ops, tier))


def choose(implementation: Implementation | None, x: jax.Array) -> Implementation | None:
    """Returns the implementation of a `Route` for an operation on `x`."""
    launch.check_implementation(implementation)
    gpu, mesh = hardware.find_gpu(), jax.typeof(x).sharding.mesh
    obstacle = None
    if any(mesh.shape[axis] > 1 for axis in mesh.auto_axes) or mesh.explicit_axes:
        obstacle = "on a mesh, the kernels must be called inside shard_map"
    elif implementation != "mosaic_tpu":
        obstacle = hardware.mosaic_gpu_obstacle(gpu or (hardware.H100 if implementation else None))
    if obstacle and implementation in ("mosaic_gpu", "mosaic_tpu"):
        raise launch.cannot_run(implementation, obstacle)
    return "xla" if obstacle else implementation


@functools.partial(jax.jit, static_argnums=(0, 1))
def apply(op: RowOp, route: Route, *arrays: jax.Array) -> list[jax.Array]:
    """Returns the outputs of `op`. The arrays have the same leading shape, which may be any."""
    if arrays[0].size == 0:
        empty = [
            jnp.zeros_like(arrays[0], s.dtype, (*arrays[0].shape[:-1], s.parts * op.width))
            for s in op.outputs
        ]
        return launch.vary_alike(empty, like=arrays)
    if route.implementation == "xla":
        # Left free, XLA skips the rounding, and moves float32 through a chain of these operations.
        outputs = op.on_whole_rows(arrays)
        return [lax.optimization_barrier(y) if y.dtype == jnp.bfloat16 else y for y in outputs]

    kernel = jax.custom_batching.custom_vmap(lambda arrays: _on_kernel(op, route, arrays))

    @kernel.def_vmap
    def _more_rows(size: int, batched: Any, arrays: Sequence[jax.Array]) -> tuple[Any, list[bool]]:
        pairs = zip(arrays, batched[0], strict=True)
        rows = [x if has_axis else lax.broadcast(x, (size,)) for x, has_axis in pairs]
        return kernel(rows), [True] * len(op.outputs)

    if route.implementation:
        return launch.insist(route.implementation, lambda arrays: kernel(arrays), arrays)
    return lax.platform_dependent(arrays, cuda=kernel, default=op.on_whole_rows)


def as_rows(x: ArrayLike, name: str) -> jax.Array:
    """Returns `x`, if it is what the fused operations take."""
    array: Any = x if isinstance(x, jax.Array) else np.asarray(x)
    if jax.dtypes.canonicalize_dtype(array.dtype) not in (jnp.bfloat16, jnp.float32):
        raise TypeError(f"{name} has type {array.dtype}. Convert it to bfloat16 or float32.")
    if array.ndim == 0:
        raise ValueError(f"{name} is a scalar. Pass an array with its rows along the last axis.")
    return jnp.asarray(array)


def _on_kernel(op: RowOp, route: Route, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    # Imported here, because Pallas takes a second to import.
    if route.implementation == "mosaic_tpu":
        from pallas_kernels.fused.tpu import run
    else:
        from pallas_kernels.fused.hopper import run

    leading, width = arrays[0].shape[:-1], padded_width(op.width)
    rows = math.prod(leading)

    def pad(x: jax.Array) -> jax.Array:
        padding = (0, 0), (0, 0), (0, width - op.width)
        parts = jnp.pad(
            x.reshape(rows, -1, op.width), padding, constant_values=np.array(op.padding, x.dtype)
        )
        return parts.reshape(rows, -1)

    outputs = run(op, route.tiling, list(map(pad, arrays)))
    trimmed = [y.reshape(rows, -1, width)[..., : op.width].reshape(*leading, -1) for y in outputs]
    return launch.vary_alike(trimmed, like=arrays)
