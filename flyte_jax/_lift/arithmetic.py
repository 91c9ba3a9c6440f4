"""Estimates the floating-point operations of heavy equations, for `explain_lift`."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params

from flyte_jax._lift.equations import types

# For a matrix of m × n with m ≥ n, as multiples of m · n², after Golub and Van Loan.
_FACTORISATIONS = {"cholesky": 1 / 3, "lu": 2 / 3, "qr": 8 / 3, "eigh": 9, "svd": 21, "eig": 25}
_OPAQUE = "pallas_call", "ffi_call", "pure_callback"
_OWN_PACKAGES = "jax", "flyte_jax", "pallas_kernels"


def flops(equation: JaxprEqn) -> int:
    """Returns those of one product, convolution or factorisation, and 0 for anything else."""
    name, params = equation.primitive.name, equation.params
    operands, results = types(equation.invars), types(equation.outvars)
    if name == "dot_general":
        (contracted, _), _ = params["dimension_numbers"]
        count = 2 * results[0].size * math.prod(operands[0].shape[i] for i in contracted)
    elif name == "flyte_matmul":
        count = 2 * results[0].size * params["tree"].unflatten(operands)[0].shape[-1]
    elif name == "flyte_attention":
        products = 2 if params["call"].part == "forward" else 5
        count = 2 * products * operands[0].size * operands[1].shape[1]
    elif name == "conv_general_dilated":
        features = operands[1].shape[params["dimension_numbers"].rhs_spec[0]]
        count = 2 * results[0].size * operands[1].size // max(features, 1)
    elif name == "triangular_solve":
        count = results[0].size * operands[0].shape[-1]
    elif name in _FACTORISATIONS:
        count = round(_FACTORISATIONS[name] * operands[0].size * min(operands[0].shape[-2:]))
    else:
        return 0
    return count * (4 if any(x.dtype.kind == "c" for x in operands) else 1)


def is_matrix(x: Any) -> bool:
    """Says whether an array of this type has two axes or more that are longer than 1."""
    return sum(size > 1 for size in x.shape) > 1


def is_opaque(equation: JaxprEqn) -> bool:
    """Says whether it is a kernel, a callback or another library's primitive."""
    rule: Any = equation.primitive.impl
    while isinstance(rule, functools.partial):
        rule = rule.func
    package = (getattr(rule, "__module__", None) or "jax").partition(".")[0]
    return equation.primitive.name in _OPAQUE or package not in _OWN_PACKAGES


def heavy_parts(equation: JaxprEqn, trips: int = 1) -> Iterator[tuple[JaxprEqn, int]]:
    """Yields the heavy or opaque equations in and below `equation`, and how often each runs."""
    if flops(equation) or is_opaque(equation):
        yield equation, trips
        return
    name, params = equation.primitive.name, equation.params
    # A linear solve's other bodies run only in derivatives.
    params = {"solve": params["jaxprs"].solve} if name == "custom_linear_solve" else params
    for body in jaxprs_in_params(params):
        for inner in body.eqns:
            yield from heavy_parts(inner, trips * (params["length"] if name == "scan" else 1))
