"""Products on several devices: each multiplies its own shards, and the weight stays where it is.

Explicit mesh axes show their specs while tracing, so `shard_map` serves. Those of Auto axes are
known only to the compiler, which asks through `custom_partitioning`.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from pallas_kernels.gemm.problem import Matrix, Problem
from pallas_kernels.gemm.request import Request

Axes = tuple[str, ...]  # The mesh axes over which one array axis is divided.
Multiply = Callable[[Any, Any, np.dtype, Request], jax.Array]


class Layout(NamedTuple):
    """How a product is divided: the specs of the stored operands and of the result."""

    a: P
    b: P
    out: P
    summed: Axes

    def local(self, request: Request) -> Request:
        """Returns each device's request. Some rows or columns of a Gram product are not one."""
        return dataclasses.replace(request, is_gram=request.is_gram and not any(self.out[-2:]))


def layout(a: Matrix, b: Matrix, a_spec: P, b_spec: P) -> Layout:
    """Keeps the weight's spec, and as much of the other operand's as agrees with it.

    The weight is `b`, unless only `a` is a flyte.
    """
    a_is_weight = a.is_flyte and not b.is_flyte
    # From here on, both are indexed (*batch, outer, K).
    sides = [_logical(a, a_spec), _logical(b.mT, b_spec)]
    w_axes, x_axes = sides if a_is_weight else sides[::-1]
    taken = {name for axes in w_axes for name in axes}
    free = [tuple(name for name in axes if name not in taken) for axes in x_axes]

    batch = [w_axes[i] or free[i] for i in range(len(w_axes) - 2)]

    def spec(matrix: Matrix, outer: Axes) -> P:
        own = (axes if size > 1 else () for axes, size in zip(batch, matrix.shape, strict=False))
        return _spec([*own, *((w_axes[-1], outer) if matrix.transposed else (outer, w_axes[-1]))])

    m, n = (w_axes[-2], free[-2]) if a_is_weight else (free[-2], w_axes[-2])
    return Layout(spec(a, m), spec(b.mT, n), _spec([*batch, m, n]), summed=w_axes[-1])


def explicit_layout(a: Matrix, b: Matrix) -> Layout:
    """Returns the layout over the Explicit axes. Without any, it divides nothing."""
    return layout(a, b, *(jax.typeof(x.planes[0]).sharding.spec for x in (a, b)))


def mesh_of(*operands: Any) -> Any:
    """Returns the mesh in force, or else the one on which an operand lies. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(operands)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def place(x: Any, mesh: Any, spec: P) -> Any:
    """Reshards the arrays in `x` that do not yet lie on the Explicit axes as `spec` says."""
    if not mesh.explicit_axes:
        return x

    def placed(y: jax.Array) -> jax.Array:
        is_there = jax.typeof(y).sharding.spec == spec
        return y if is_there else jax.reshard(y, NamedSharding(mesh, spec))

    return jax.tree.map(placed, x)


def like(x: jax.Array, other: jax.Array) -> jax.Array:
    """Returns `x`, divided over the Explicit axes as `other` is."""
    placement = jax.typeof(other).sharding
    return place(x, placement.mesh, placement.spec)


def merge_into_rows(x: jax.Array, axes: Sequence[int]) -> jax.Array:
    """Moves batch `axes` of a stack of matrices into its rows, and their mesh axes with them."""
    sharding, merged, row = jax.typeof(x).sharding, [*axes, x.ndim - 2], x.ndim - 2
    shape, names = list(x.shape), _logical(Matrix((x,)), sharding.spec)
    shape[row] = math.prod(shape[i] for i in merged)
    names[row] = tuple(name for i in merged for name in names[i])
    for axis in axes:
        shape[axis], names[axis] = 1, ()
    out_sharding = sharding.update(spec=_spec(names)) if sharding.mesh.explicit_axes else None
    x = jnp.moveaxis(x, axes, range(row - len(axes), row))
    return jnp.reshape(x, shape, out_sharding=out_sharding)


def shard_types(x: Any, mesh: Any, spec: P) -> Any:
    """Returns the bare shapes and types of one device's share of the arrays in `x`."""
    divide = NamedSharding(mesh, spec).shard_shape if mesh.explicit_axes else tuple
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(divide(leaf.shape), leaf.dtype), x)


def as_one_device(mesh: Any) -> contextlib.AbstractContextManager[Any]:
    """A context in which to trace what `over_explicit_axes` will run."""
    manual = dict.fromkeys(mesh.explicit_axes, jax.sharding.AxisType.Manual)
    return jax.sharding.use_abstract_mesh(mesh.update_axis_types(manual) if manual else mesh)


def over_explicit_axes(
    multiply: Callable[[Any, Any], jax.Array], a: Any, b: Any, plan: Layout
) -> jax.Array:
    """Calls `multiply` on each device's shards, and adds up the partial sums."""
    if not (mesh := mesh_of(a, b)).explicit_axes:
        return multiply(a, b)
    return jax.shard_map(
        lambda a, b: lax.psum(multiply(a, b), plan.summed),
        mesh=mesh,
        in_specs=(plan.a, plan.b),
        out_specs=plan.out,
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )(a, b)


def over_auto_axes(
    multiply: Multiply, a: Matrix, b: Matrix, out_dtype: np.dtype, request: Request
) -> jax.Array:
    """Calls `multiply` on whatever shards the compiler gives each device."""
    whole = jax.jit(lambda a, b: multiply(a, b, out_dtype, request))
    problem = Problem.of(a, b)
    if not may_be_partitioned() or problem.is_empty or whole.trace(a, b).jaxpr.effects:
        return whole(a, b)

    def partition(mesh: Any, types: Any, _: Any) -> tuple[Any, ...]:
        plan = layout(a, b, *(x.planes[0].sharding.spec for x in types))

        def body(a: Matrix, b: Matrix) -> jax.Array:
            if problem.k % math.prod(mesh.shape[name] for name in plan.summed):
                a, b = (_clear_padding(x, problem.k, plan.summed) for x in (a, b.mT))
                b = b.mT
            dtype = problem.sum_dtype if plan.summed else out_dtype
            partial_sum = multiply(a, b, dtype, plan.local(request))
            return lax.psum(partial_sum, plan.summed).astype(out_dtype)

        on = functools.partial(NamedSharding, mesh)
        shardings = jax.tree.map(lambda _: on(plan.a), a), jax.tree.map(lambda _: on(plan.b), b)
        return mesh, body, on(plan.out), shardings

    partitioned = custom_partitioning(lambda a, b: whole(a, b))
    partitioned.def_partition(partition, sharding_rule=_rule(a, b), reduction_factors=("k",))
    return partitioned(a, b)


def is_mixed(mesh: Any) -> bool:
    """Whether a mesh has Auto axes beside others, where `custom_partitioning` fails."""
    return bool(mesh.explicit_axes or mesh.manual_axes) and divides_automatically(mesh)


def may_be_partitioned() -> bool:
    """Whether the compiler is free to divide what is being traced between devices."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.device_count() > 1 if mesh.empty else divides_automatically(mesh)


def divides_automatically(mesh: Any) -> bool:
    return any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def _rule(a: Matrix, b: Matrix) -> str:
    """Returns the product in the compiler's einsum notation. A broadcast axis has its own name."""
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])

    def operands(x: Matrix, name: str, axes: str) -> list[str]:
        names = [f"{'i' if size == x.shape[i] else name}{i}" for i, size in enumerate(batch)]
        return [" ".join([*names, *(axes[::-1] if x.transposed else axes)])] * len(x.planes)

    out = " ".join([*(f"i{i}" for i in range(len(batch))), "m", "n"])
    return f"{', '.join(operands(a, 'a', 'mk') + operands(b, 'b', 'kn'))} -> {out}"


def _clear_padding(x: Matrix, k: int, summed: Axes) -> Matrix:
    """Zeroes the columns of a shard beyond `k`. The compiler evens shards out with stale values."""
    axis = len(x.shape) - 1 - x.transposed
    columns = lax.broadcasted_iota(jnp.int32, x.planes[0].shape, axis)
    is_real = lax.axis_index(summed) * x.shape[-1] + columns < k
    return x.map(lambda plane: jnp.where(is_real, plane, jnp.zeros_like(plane)))


def _logical(x: Matrix, spec: P) -> list[Axes]:
    entries = [*spec.partitions, *[None] * (len(x.shape) - len(spec))]
    *batch, rows, columns = ((e,) if isinstance(e, str) else tuple(e or ()) for e in entries)
    return [*batch, columns, rows] if x.transposed else [*batch, rows, columns]


def _spec(axes: Iterable[Axes]) -> P:
    return P(*(names or None for names in axes))
