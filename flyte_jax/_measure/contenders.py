"""The ways to multiply a case: `fj.matmul`, and XLA's products of the same values as floats."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from flyte_jax._measure.cases import Case, Operand, values

BF16X3 = jax.lax.DotAlgorithmPreset.BF16_BF16_F32_X3

# Where XLA's own dot runs, the error is XLA's.
_XLA_TOLERANCES = {"float32 arithmetic": 5e-6, "complex64 arithmetic": 1e-5, "one TF32 pass": 2e-3}


def _same(x: Operand) -> Operand:
    return x


class Contender(NamedTuple):
    """A product, the error that shows it is broken, and the form in which it keeps its operands."""

    multiply: Callable[[Any, Any], jax.Array]
    tolerance: float
    keep: Callable[[Operand], Operand] = _same
    implementation: str = "xla"


def ours(case: Case, **options: Any) -> Contender:
    """Returns `fj.matmul` at the case's precision and with these options, or raises as it would."""
    with jax.enable_x64(case.is_wide):
        choice = case.explain(**options)
    ran = " ".join(filter(None, [choice.implementation, choice.strategy]))
    multiply = functools.partial(case.multiply, **options)
    is_xlas_dot = choice.implementation == "xla" and not case.is_wide
    tolerance = max(case.tolerance, _XLA_TOLERANCES.get(choice.scheme, 0) * is_xlas_dot)
    return Contender(multiply, tolerance, _same, f"{ran}, {choice.scheme}")


def dot(case: Case, precision: Any) -> Callable[[Any, Any], jax.Array]:
    """Returns `jnp.matmul` at `precision`, for plain operands in the case's stored order."""
    sums = case.problem.sum_dtype
    matmul = functools.partial(jnp.matmul, precision=precision, preferred_element_type=sums)
    return lambda a, b: matmul(*case.oriented(a, b))


def float32_products(case: Case, tensor_cores: bool) -> dict[str, Contender]:
    """Returns XLA's products of float32 operands, by name. The first is float32 arithmetic."""
    products = {"XLA float32": Contender(dot(case, "highest"), 1e-5, values)}
    if tensor_cores:
        products["XLA TF32"] = Contender(dot(case, "default"), 2e-3, values)
    if tensor_cores and not case.is_complex:
        products["XLA bf16x3"] = Contender(dot(case, BF16X3), 2e-4, values)
    return products
