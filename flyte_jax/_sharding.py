"""Products on several devices: each multiplies its own shards, and the weight stays where it is.

Explicit mesh axes show their specs while tracing, so `shard_map` serves. Those of Auto axes are
known only to the compiler, which asks through `custom_partitioning`.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels.gemm.problem import Matrix, Problem

Axes = tuple[str, ...]  # The mesh axes over which one array axis is divided.
Multiply = Callable[[Any, Any, np.dtype], jax.Array]


class Layout(NamedTuple):
    """How a product is divided: the specs of the stored operands and of the result."""

    a: P
    b: P
    out: P
    summed: Axes


def layout(a: Matrix, b: Matrix, a_spec: P, b_spec: P) -> Layout:
    """Keeps the weight's spec, and as much of the other operand's as agrees with it.

    The weight is the operand with more planes, or else the larger one.
    """
    a_is_weight = (len(a.planes), math.prod(a.shape)) > (len(b.planes), math.prod(b.shape))
    # From here on, both are indexed (*batch, outer, K).
    sides = [(a, _logical(a, a_spec)), (b.mT, _logical(b.mT, b_spec))]
    (w, w_axes), (x, x_axes) = sides if a_is_weight else sides[::-1]
    taken = {name for axes in w_axes for name in axes}
    free = [tuple(name for name in axes if name not in taken) for axes in x_axes]

    batch = [w_axes[i] or free[i] for i in range(len(w_axes) - 2)]

    def spec(matrix: Matrix, outer: Axes) -> P:
        own = (axes if size > 1 else () for axes, size in zip(batch, matrix.shape, strict=False))
        return _spec([*own, *((w_axes[-1], outer) if matrix.transposed else (outer, w_axes[-1]))])

    m, n = (w_axes[-2], free[-2]) if a_is_weight else (free[-2], w_axes[-2])
    return Layout(spec(a, m), spec(b.mT, n), _spec([*batch, m, n]), summed=w_axes[-1])


def explicit_layout(a: Matrix, b: Matrix) -> tuple[Any, Layout] | None:
    """Returns the mesh and the layout, if the operands lie on a mesh with Explicit axes."""
    a_sharding, b_sharding = (jax.typeof(x.planes[0]).sharding for x in (a, b))
    meshes = a_sharding.mesh, b_sharding.mesh, jax.sharding.get_abstract_mesh()
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    return None if mesh is None else (mesh, layout(a, b, a_sharding.spec, b_sharding.spec))


def over_explicit_axes(multiply: Multiply, a: Any, b: Any, out_dtype: np.dtype) -> jax.Array:
    """Calls `multiply` on each device's shards of two `Factor`s."""
    if not (found := explicit_layout(a.matrix, b.matrix)):
        return multiply(a, b, out_dtype)
    mesh, plan = found
    sum_dtype = Problem.of(a.matrix, b.matrix).sum_dtype
    return jax.shard_map(
        functools.partial(_multiply_shards, multiply, plan.summed, sum_dtype, out_dtype),
        mesh=mesh,
        in_specs=(plan.a, plan.b),
        out_specs=plan.out,
        axis_names=set(mesh.explicit_axes),
    )(jax.reshard(a, NamedSharding(mesh, plan.a)), jax.reshard(b, NamedSharding(mesh, plan.b)))


def over_auto_axes(multiply: Multiply, a: Matrix, b: Matrix, out_dtype: np.dtype) -> jax.Array:
    """Calls `multiply` on whatever shards the compiler gives each device."""
    whole = jax.jit(lambda a, b: multiply(a, b, out_dtype))
    problem = Problem.of(a, b)
    if not may_be_partitioned() or problem.is_empty or whole.trace(a, b).jaxpr.effects:
        return whole(a, b)

    def partition(mesh: Any, types: tuple[Matrix, Matrix], _: Any) -> tuple[Any, ...]:
        plan = layout(*types, *(x.planes[0].sharding.spec for x in types))
        body = functools.partial(_multiply_shards, multiply, plan.summed, problem.sum_dtype, out_dtype)
        on = functools.partial(NamedSharding, mesh)
        return mesh, body, on(plan.out), (a.map(lambda _: on(plan.a)), b.map(lambda _: on(plan.b)))

    partitioned = custom_partitioning(lambda a, b: whole(a, b))
    partitioned.def_partition(partition, sharding_rule=_rule(a, b), reduction_factors=("k",))
    return partitioned(a, b)


def local_types(a: Matrix, b: Matrix) -> tuple[Matrix, Matrix, str]:
    """Returns the types of one device's operands, as far as they are known, and a note on that."""
    note, mesh = "", jax.typeof(b.planes[0]).sharding.mesh
    if found := explicit_layout(a, b):
        mesh, plan = found
        a, b = _shard(a, NamedSharding(mesh, plan.a)), _shard(b, NamedSharding(mesh, plan.b))
        note = f" Each device multiplies {a.shape} by {b.shape}."
    if any(mesh.shape[name] > 1 for name in mesh.auto_axes):
        note += " The compiler divides it over the Auto axes, and each shard is chosen for afresh."
    return a, b, note


def may_be_partitioned() -> bool:
    """Whether the compiler is free to divide what is being traced between devices."""
    mesh = jax.sharding.get_abstract_mesh()
    if mesh.empty:
        return jax.device_count() > 1
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, marks each array as varying over every mesh axis that any of them does."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    missing = (tuple(sorted(frozenset().union(*varying) - own)) for own in varying)
    return [lax.pcast(x, axes, to="varying") for x, axes in zip(arrays, missing, strict=True)]


def _multiply_shards(
    multiply: Multiply, summed: Axes, sum_dtype: np.dtype, out_dtype: np.dtype, a: Any, b: Any
) -> jax.Array:
    if not summed:
        return multiply(a, b, out_dtype)
    return lax.psum(multiply(a, b, sum_dtype), summed).astype(out_dtype)


def _rule(a: Matrix, b: Matrix) -> str:
    """Returns the product in the compiler's einsum notation. A broadcast axis has its own name."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def operands(x: Matrix, name: str, axes: str) -> list[str]:
        names = [f"{'i' if size == x.shape[i] else name}{i}" for i, size in enumerate(batch)]
        return [" ".join([*names, *(axes[::-1] if x.transposed else axes)])] * len(x.planes)

    out = " ".join([*(f"i{i}" for i in range(len(batch))), "m", "n"])
    return f"{', '.join(operands(a, 'a', 'mk') + operands(b, 'b', 'kn'))} -> {out}"


def _shard(x: Matrix, sharding: NamedSharding) -> Matrix:
    return jax.tree.map(lambda p: jax.ShapeDtypeStruct(sharding.shard_shape(p.shape), p.dtype), x)


def _logical(x: Matrix, spec: P) -> list[Axes]:
    entries = [*spec, *[None] * (len(x.shape) - len(spec))]
    *batch, rows, columns = ((e,) if isinstance(e, str) else tuple(e or ()) for e in entries)
    return [*batch, columns, rows] if x.transposed else [*batch, rows, columns]


def _spec(axes: Iterable[Axes]) -> P:
    return P(*(names or None for names in axes))
