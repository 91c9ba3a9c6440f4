"""From the operands that `jnp.matmul` accepts to a product of batches of matrices of one rank."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from flyte_jax._formats import Format
from flyte_jax._product import sharding
from flyte_jax._product.primitive import product
from pallas_kernels import hardware
from pallas_kernels.gemm import product as gemm
from pallas_kernels.gemm.problem import Matrix, Problem
from pallas_kernels.gemm.request import Call, Explanation, Request

_DEFAULT = Request()


def multiply(
    a: Matrix, b: Matrix, out_dtype: DTypeLike | None = None, request: Request = _DEFAULT
) -> jax.Array:
    """Returns `a @ b`, with the shapes of `jnp.matmul`. Either operand may be a vector."""
    request, device = _request_for((a, b), request), hardware.target(a, b)
    return _matmul(a, b, _check_out_dtype((a, b), out_dtype), request, device)


def explain(
    a: Matrix,
    b: Matrix,
    out_dtype: DTypeLike | None,
    request: Request,
    device: hardware.Device | None,
) -> Explanation:
    """Says what `multiply` runs on each device for these arguments, or raises as it would."""
    request, out_dtype = _request_for((a, b), request), _check_out_dtype((a, b), out_dtype)
    mesh, device = sharding.mesh_of(a, b), device or hardware.target(a, b)
    x, y = jax.eval_shape(_align, a.untapped, b.untapped)
    if sharding.is_mixed(mesh):
        return gemm.explain(Call(Problem.of(x, y), request, on_mixed_mesh=True), device)
    plan = sharding.explicit_layout(x, y)
    x, y = sharding.shard_types(x, mesh, plan.a), sharding.shard_types(y, mesh, plan.b)
    note = f" Each device multiplies {x.shape} by {y.shape}." if mesh.explicit_axes else ""
    if sharding.divides_automatically(mesh):
        note += " The compiler divides it over the Auto axes, and each shard is chosen for afresh."
    x, y = jax.eval_shape(lambda x, y: gemm.simplify(x, y)[:2], x, y)
    choice = gemm.explain(
        Call(gemm.problem_of(x, y, out_dtype, plan.local(request)), request), device
    )
    return dataclasses.replace(choice, reason=choice.reason + note)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _matmul(
    a: Matrix, b: Matrix, out_dtype: np.dtype | None, request: Request, device: hardware.Device
) -> jax.Array:
    vector_axes = [axis for axis, x in ((-2, a), (-1, b)) if x.planes[0].ndim == 1]
    a, b = _align(a, b)
    if out_dtype is None:
        out_dtype = Problem.of(a, b).sum_dtype
    return jnp.squeeze(product(a, b, out_dtype, request, device), vector_axes)


def plain_matrix(x: Any, name: str) -> Matrix:
    """Returns an array of floats as an operand, or raises a TypeError that calls it `name`."""
    if not isinstance(x, jax.Array | jax.ShapeDtypeStruct):
        x = np.asarray(x)
        x = x.astype(x.dtype.newbyteorder("="), copy=False)  # JAX takes native byte order only.
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        raise TypeError(
            f"matmul multiplies flytes and floats, but {name} has type {x.dtype}. Convert it "
            f"first, for example with {name}.astype(jnp.float32)."
        )
    return Matrix((x,))


def _request_for(operands: Sequence[Matrix], request: Request) -> Request:
    """A float16 is widened to multiply, but without a float32 its bound is that of "high"."""
    widths = [sum(plane.dtype.itemsize for plane in x.planes) for x in operands]
    is_high = request.precision == "fast" and min(widths) <= 2 and max(widths) <= 3
    return dataclasses.replace(request, precision="high") if is_high else request


def _align(a: Matrix, b: Matrix) -> tuple[Matrix, Matrix]:
    """Checks the shapes, and returns batches of matrices of one rank, in types that multiply."""
    a_shape, b_shape = (x.shape if x.transposed else x.planes[0].shape for x in (a, b))
    _check_shapes(a_shape, b_shape)
    rank = max(2, len(a_shape), len(b_shape))

    def expand(leaf: jax.Array) -> jax.Array:
        leaf = _as_multiplied(leaf)
        return jnp.expand_dims(leaf, range(rank - leaf.ndim))

    a, b = jax.tree.map(expand, (a, b))
    return a, b.mT if len(b_shape) == 1 else b


def _as_multiplied(x: jax.Array) -> jax.Array:
    """Widens to float32 any float type that the implementations do not take as it is."""
    is_other = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype not in (jnp.bfloat16, jnp.float64)
    return x.astype(jnp.float32) if is_other else x


def _check_shapes(a: tuple[int, ...], b: tuple[int, ...]) -> None:
    got = f"Cannot multiply shapes {a} and {b}"
    if not all(isinstance(length, int) for length in a + b):
        raise ValueError(f"{got}: blocks are chosen by size. Export with fixed shapes.")
    if not a or not b:
        raise ValueError(f"{got}: matmul takes no scalars. Decode the flyte and use *.")
    if a[-1] != (k := b[-min(len(b), 2)]):
        raise ValueError(
            f"{got}: the contracted axes have lengths {a[-1]} and {k}, and must be equal. If the "
            "weight is stored as (out, in), pass w.T."
        )
    if any(1 != i != j != 1 for i, j in zip(a[-3::-1], b[-3::-1], strict=False)):
        raise ValueError(f"{got}: each pair of batch axes must be equal, or one of them 1.")


def _check_out_dtype(operands: Sequence[Matrix], out_dtype: DTypeLike | None) -> np.dtype | None:
    if out_dtype is None:
        return None
    dtype = out_dtype.dtype if isinstance(out_dtype, Format) else jnp.dtype(out_dtype)
    if not jnp.issubdtype(dtype, jnp.inexact):
        raise TypeError(f"Got out_dtype={dtype}. Use a floating-point type, such as float32.")
    if dtype.kind != "c" and any(x.planes[0].dtype.kind == "c" for x in operands):
        raise TypeError(
            f"Got out_dtype={dtype} for a complex product. Use complex64, and take its .real."
        )
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError(f"out_dtype={dtype} needs jax_enable_x64. Turn that on, or use float32.")
    return dtype
