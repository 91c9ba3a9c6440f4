"""The product as a JAX primitive, with its rules for derivatives and `vmap`.

`custom_vjp` would not do. Under `vmap` it gives a shared weight one gradient for each example, and
it has no forward mode. Here every rule is made of further products, so each runs on the kernels.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.extend as jex
import jax.numpy as jnp
import numpy as np
from jax.experimental import jet
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding

from flyte_jax._product import sharding
from flyte_jax._product.sharding import Layout
from pallas_kernels import platforms
from pallas_kernels.gemm.problem import Matrix, Problem
from pallas_kernels.gemm.product import gemm
from pallas_kernels.gemm.request import Request
from pallas_kernels.hardware import Device


def product(
    a: Matrix, b: Matrix, out_dtype: np.dtype, request: Request, device: Device
) -> jax.Array:
    """Returns `a @ b`. The operands have the same rank, and their batch axes broadcast.

    A Gram product is exactly symmetric, because its lower triangle is copied to its upper one.
    """
    mesh, plan = sharding.mesh_of(a, b), sharding.explicit_layout(a, b)
    operands = (a, mesh, plan.a), (b, mesh, plan.b)
    # A kernel rounds only a real result, only to bfloat16, and only if no device adds to it.
    rounds = out_dtype == jnp.bfloat16 and not plan.summed and not Problem.of(a, b).is_complex
    dtype = out_dtype if rounds else Problem.of(a, b).sum_dtype
    with sharding.as_one_device(mesh):
        types = (sharding.shard_types(*operand) for operand in operands)
        program = _program.trace(*types, dtype, plan.local(request), device).jaxpr
    leaves, tree = jax.tree.flatten(tuple(sharding.place(*operand) for operand in operands))
    leaves = platforms.vary_alike(leaves)
    out = product_p.bind(
        *leaves, program=program, tree=tree, plan=plan, request=request, device=device
    )
    # XLA drops the factor. `checkify` looks for NaN only after JAX's own operations.
    out = out * 1
    # A real operand's gradient is the real part of a complex product.
    return (out if out_dtype.kind == "c" else out.real).astype(out_dtype)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _program(
    a: Matrix, b: Matrix, out_dtype: np.dtype, request: Request, device: Device
) -> jax.Array:
    a, b = a.untapped, b.untapped
    multiply = functools.partial(gemm, device=device)
    if sharding.is_mixed(jax.sharding.get_abstract_mesh()):
        return multiply(a, b, out_dtype, request, on_mixed_mesh=True)
    return sharding.over_auto_axes(multiply, a, b, out_dtype, request)


product_p = jex.core.Primitive("flyte_matmul")
product_p.def_impl(functools.partial(platforms.evaluate_by_jit, product_p))


@product_p.def_effectful_abstract_eval
def _result_type(*types: Any, program: Any, tree: Any, plan: Layout, **_: Any) -> tuple[Any, Any]:
    a, b = (x.shape for x in tree.unflatten(types))
    out = types[0].update(
        shape=(*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1]),
        dtype=program.out_avals[0].dtype,
        sharding=NamedSharding(
            max((t.sharding.mesh for t in types), key=lambda m: m.size), plan.out
        ),
        weak_type=False,
    )
    return out, program.effects


def _on_all_devices(
    *leaves: jax.Array, program: Any, tree: Any, plan: Layout, request: Request, **_: Any
) -> list[jax.Array]:
    def on_one_device(*operands: Matrix) -> jax.Array:
        return jex.core.jaxpr_as_fun(program)(*jax.tree.leaves(operands))[0]

    a, b = tree.unflatten(leaves)
    out = sharding.over_explicit_axes(on_one_device, a, b, plan)
    if not request.is_gram:
        return [out]
    is_lower = sharding.like(jnp.broadcast_to(jnp.tri(out.shape[-1], dtype=bool), out.shape), out)
    return [jnp.where(is_lower, out, sharding.like(out.mT, out))]


def _batch(axis: Any, leaves: Sequence[Any], dims: Sequence[int | None], **params: Any) -> Any:
    if all(dim is None for dim in dims):
        return product_p.bind(*leaves, **params), None
    tree = params["tree"]
    first = tree.children()[0].num_leaves

    def with_batch_axis(part: slice) -> list[jax.Array]:
        size = 1 if all(dim is None for dim in dims[part]) else axis.size
        pairs = zip(leaves[part], dims[part], strict=True)
        return [batching.bdim_at_front(leaf, dim, size) for leaf, dim in pairs]

    a, b = tree.unflatten(with_batch_axis(slice(first)) + with_batch_axis(slice(first, None)))
    return product(
        a, b, params["program"].out_avals[0].dtype, params["request"], params["device"]
    ), 0


def _jvp(leaves: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[jax.Array, Any]:
    out = product_p.bind(*leaves, **params)
    tree, how = params["tree"], (_for_derivatives(params["request"]), params["device"])
    a, b = tree.unflatten(leaves)
    da, db = tangents[tree.children()[0].num_leaves - 1], tangents[-1]
    terms = []
    if _is_nonzero(da):
        terms.append(product(Matrix((da,), a.transposed), b, out.dtype, *how))
    if _is_nonzero(db):
        terms.append(product(a, Matrix((db,), b.transposed), out.dtype, *how))
    zero = ad.Zero(jax.typeof(out).to_tangent_aval())
    return out, functools.reduce(jnp.add, terms) if terms else zero


def _transpose(
    cotangent: Any, *leaves: Any, tree: Any, request: Request, device: Device, **_: Any
) -> list[Any]:
    a, b = tree.unflatten(leaves)
    g = Matrix((ad.instantiate_zeros(cotangent),))
    linear, x, y = (a, g, b.mT) if ad.is_undefined_primal(leaves[0]) else (b, a.mT, g)
    if linear.transposed:
        x, y = y.mT, x.mT
    (unknown,) = linear.planes
    broadcast = [axis for axis, size in enumerate(unknown.aval.shape[:-2]) if size == 1]
    x, y = _contract_also(x.mT, broadcast).mT, _contract_also(y, broadcast)
    gradient = product(x, y, unknown.aval.dtype, _for_derivatives(request), device)
    gradient = sharding.place(gradient, unknown.aval.sharding.mesh, unknown.aval.sharding.spec)
    return [gradient if leaf is unknown else None for leaf in leaves]


def _taylor(leaves: Sequence[Any], series: Sequence[Any], **params: Any) -> tuple[jax.Array, Any]:
    """The rule for `jet`: each term of a product's series is a sum of products of terms."""
    out = product_p.bind(*leaves, **params)
    tree, how = params["tree"], (_for_derivatives(params["request"]), params["device"])
    a, b = tree.unflatten(leaves)

    def terms(x: Matrix, higher: Sequence[jax.Array]) -> list[Matrix]:
        is_constant = x.is_flyte and x.tap is None
        return [x] if is_constant else [x, *(Matrix((term,), x.transposed) for term in higher)]

    xs, ys = terms(a, series[tree.children()[0].num_leaves - 1]), terms(b, series[-1])

    def term(order: int) -> jax.Array:
        pairs = [(x, y) for i, x in enumerate(xs) for j, y in enumerate(ys) if i + j == order]
        return sum((product(x, y, out.dtype, *how) for x, y in pairs), jnp.zeros_like(out))

    return out, [term(order + 1) for order in range(len(series[0]))]


def _contract_also(y: Matrix, axes: Sequence[int]) -> Matrix:
    """Moves batch `axes` of a right operand into its rows, so that the product sums over them."""
    if all(y.shape[axis] == 1 for axis in axes):
        return y

    def merge(leaf: jax.Array) -> jax.Array:
        return sharding.merge_into_rows(leaf.mT if y.transposed else leaf, axes)

    return dataclasses.replace(y.map(merge), transposed=False)


def _for_derivatives(request: Request) -> Request:
    """A strategy or a config is for one product. Those of its derivatives have other operands."""
    return Request(request.precision, request.named, is_derivative=True)


def _is_nonzero(tangent: Any) -> bool:
    return not isinstance(tangent, ad.Zero) and tangent.dtype != jax.dtypes.float0


mlir.register_lowering(product_p, platforms.lower_unvarying(_on_all_devices))
batching.fancy_primitive_batchers[product_p] = _batch
ad.primitive_jvps[product_p] = _jvp
ad.primitive_transposes[product_p] = _transpose
jet.jet_rules[product_p] = _taylor  # type: ignore[assignment]
