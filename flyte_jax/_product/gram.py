"""The product of a matrix with its own transpose, or with its conjugate transpose."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from flyte_jax._product import operands, sharding
from pallas_kernels.gemm.problem import Matrix
from pallas_kernels.gemm.request import Explanation, Request
from pallas_kernels.hardware import Device

_SHORTEST = 1024  # Of a complex matrix's sides, for real products to make up for their launches.


def gram(a: Matrix, conjugates: bool, out_dtype: DTypeLike, request: Request) -> jax.Array:
    """Returns `a @ a.T`, or with `conjugates` `a @ a.T.conj()`: exactly symmetric or Hermitian.

    A complex one is the Gram products of both parts and one product between them, in place of four.
    """
    half = dataclasses.replace(request, is_gram=True)
    if not jnp.iscomplexobj(a.planes[0]):
        return operands.multiply(a, a.mT, out_dtype, half)
    conjugate = jnp.conj if conjugates else jnp.asarray
    if min(a.shape[-2:]) < _SHORTEST:
        out = operands.multiply(a, a.map(conjugate).mT, out_dtype, request) / 2
    else:
        parts = a.map(_parts)
        reals, imaginaries = operands.multiply(parts, parts.mT, None, half)
        cross = operands.multiply(a.map(jnp.imag), a.map(jnp.real).mT, None, request)
        real = reals + imaginaries if conjugates else reals - imaginaries
        out = lax.complex(real / 2, cross).astype(out_dtype)
    return out + sharding.like(conjugate(out).mT, out)


def explain(
    a: Matrix, out_dtype: DTypeLike, request: Request, device: Device | None
) -> Explanation:
    """Says what `gram` runs for the larger part of its work."""
    if jnp.iscomplexobj(a.planes[0]) and min(a.shape[-2:]) < _SHORTEST:
        return operands.explain(a, a.mT, out_dtype, request, device)
    a = a.map(_parts) if jnp.iscomplexobj(a.planes[0]) else a
    how = operands.explain(a, a.mT, None, dataclasses.replace(request, is_gram=True), device)
    return dataclasses.replace(how, reason=f"{how.reason} It is a Gram product.")


def _parts(z: jax.Array) -> jax.Array:
    return jnp.stack([z.real, z.imag])
