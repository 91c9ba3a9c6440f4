"""`dot_general`, with the arguments of `jax.lax.dot_general`."""

from typing import Any, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flyte_jax._array import FlyteArray, as_matrix, is_flyte
from flyte_jax._ops import contraction
from flyte_jax._ops.view import View
from pallas_kernels.gemm.problem import Precision


def dot_general(
    a: FlyteArray | ArrayLike,
    b: FlyteArray | ArrayLike,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: Precision | lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: jax.NamedSharding | jax.P | None = None,
) -> jax.Array:
    """`jax.lax.dot_general` for flytes and ordinary floats, computed by `fj.matmul`.

    It fits the `dot_general=` of Flax's layers. Flyte weights in those layers need `fj.lift`.

    Args:
      a: The left operand.
      b: The right operand.
      dimension_numbers: `((a_contracted, b_contracted), (a_batch, b_batch))`.
      precision: One of `fj.matmul`'s. JAX's `HIGHEST` means "highest", and its lower ones "high",
        even the one that JAX calls "tensorfloat32". None follows `jax.default_matmul_precision`
        in the same way.
      preferred_element_type: The type of the result. By default the decoded types are promoted.
      out_sharding: The sharding of the result over Explicit mesh axes.

    Returns:
      An array with the batch axes, then the other axes of `a`, then those of `b`.
    """
    x, y = View.of(checked_operand(a, "a")), View.of(checked_operand(b, "b"))
    with jax.numpy_dtype_promotion("standard"):
        promoted = jnp.result_type(x.type, y.type)
    dtype = promoted if preferred_element_type is None else preferred_element_type

    def on_floats(x: jax.Array, y: jax.Array) -> jax.Array:
        return lax.dot_general(x, y, dimension_numbers, "default", dtype, out_sharding=out_sharding)

    (result,) = jax.make_jaxpr(on_floats)(x.type, y.type).out_avals  # JAX checks the arguments.
    plan = contraction.plan(x, y, dimension_numbers, result, as_precision(precision))
    return plan.run(x, y).array()


def checked_operand(x: FlyteArray | ArrayLike, name: str) -> FlyteArray | jax.Array:
    """Returns `x` as a flyte or a JAX array, or raises if `matmul` would refuse its type."""
    matrix = as_matrix(x, name)
    return x if is_flyte(x) else jnp.asarray(matrix.planes[0])  # type: ignore[return-value]


def as_precision(precision: Any) -> Precision:
    """Returns our name for one of ours, one of JAX's, or None."""
    if precision is None:
        is_highest = jax.config.jax_default_matmul_precision in ("highest", "float32")
        return "highest" if is_highest else "high"
    if precision in get_args(Precision) and precision != "tensorfloat32":  # That is JAX's name too.
        return precision
    try:
        pair = precision if isinstance(precision, tuple | list) else [precision]
        return "highest" if lax.Precision.HIGHEST in list(map(lax.Precision, pair)) else "high"
    except ValueError:
        raise ValueError(
            f"Got {precision=}. Use one of {get_args(Precision)}, or a jax.lax.Precision. For a "
            "dot algorithm, call jax.lax.dot_general on decoded values."
        ) from None
