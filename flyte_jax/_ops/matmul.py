"""`matmul` and `explain`."""

import jax
from jax.typing import ArrayLike, DTypeLike

from flyte_jax._array import FlyteArray, as_matrix
from flyte_jax._product import operands
from pallas_kernels import hardware
from pallas_kernels.dispatch import Implementation
from pallas_kernels.gemm.config import Config, Strategy
from pallas_kernels.gemm.problem import Precision
from pallas_kernels.gemm.request import Explanation, Request


def matmul(
    a: FlyteArray | ArrayLike,
    b: FlyteArray | ArrayLike,
    *,
    precision: Precision = "high",
    out_dtype: DTypeLike | None = None,
    strategy: Strategy | None = None,
    implementation: Implementation | None = None,
    config: Config | None = None,
) -> jax.Array:
    """Returns `a @ b` for flytes, floats and complex numbers, with the shapes of `jnp.matmul`.

    A strategy, implementation or config that is named either runs or raises.

    Args:
      a: The left operand.
      b: The right operand.
      precision: "tensorfloat32" has TF32's accuracy, "high" a relative error of at most 5e-6 (1e-5
        with a float32 operand), and "highest" float32's accuracy. Each holds on any data. "fast" is
        "high" without its guard, and can be wrong on ill-scaled data. See docs/guides/precision.md.
      out_dtype: The type of the result. By default it is that of the sums: float32, or float64 if
        an operand decodes to it, or the complex type of that width.
      strategy: Where the kernel converts each operand, such as "kern_a_pack_b".
      implementation: "mosaic_gpu", "mosaic_gpu_mma", "mosaic_tpu" or "xla". None picks the fastest
        that applies.
      config: The kernel's parameters, from `explain` or the tuner.
    """
    request = Request(precision, implementation, strategy, config)
    return operands.multiply(as_matrix(a, "a"), as_matrix(b, "b"), out_dtype, request)


def explain(
    a: FlyteArray | ArrayLike | jax.ShapeDtypeStruct,
    b: FlyteArray | ArrayLike | jax.ShapeDtypeStruct,
    *,
    precision: Precision = "high",
    out_dtype: DTypeLike | None = None,
    strategy: Strategy | None = None,
    implementation: Implementation | None = None,
    config: Config | None = None,
    device: str | None = None,
) -> Explanation:
    """Says what `matmul` runs on each device for these arguments, and why, or raises as it would.

    The result has `implementation`, `scheme`, `fallback`, `strategy`, `config`, `smem_bytes` and
    `reason`. Only shapes, types and placements are read, so the operands may be tracers or come
    from `jax.eval_shape`. `device` names a card that need not be here, such as "NVIDIA H200".
    """
    request = Request(precision, implementation, strategy, config)
    card = None if device is None else hardware.named(device)
    return operands.explain(as_matrix(a, "a"), as_matrix(b, "b"), out_dtype, request, card)
