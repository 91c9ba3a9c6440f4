"""`dot_product_attention`, with the shapes of `jax.nn.dot_product_attention`."""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from flyte_jax._array import FlyteArray, as_matrix, is_flyte
from flyte_jax._ops.dot_general import as_precision
from flyte_jax._ops.encoding import decode
from pallas_kernels import dispatch
from pallas_kernels.attention.operation import attend
from pallas_kernels.attention.problem import Inputs, Options
from pallas_kernels.dispatch import Implementation
from pallas_kernels.gemm.problem import Matrix, Precision


def dot_product_attention(
    query: FlyteArray | ArrayLike,
    key: FlyteArray | ArrayLike,
    value: FlyteArray | ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | jax.Array | None = None,
    is_causal: bool = False,
    precision: Precision | lax.PrecisionLike = "high",
    implementation: Implementation | None = None,
    dtype: DTypeLike | None = None,
    dropout_rate: float | None = None,
    deterministic: bool = False,
    dropout_rng: Any = None,
    broadcast_dropout: bool = True,
    module: Any = None,
    qk_attn_weights_einsum: Any = None,
    attn_weights_value_einsum: Any = None,
) -> jax.Array:
    """Returns softmax(scale · query @ key.T + bias) @ value, without storing the scores.

    It fits the `attention_fn=` of Flax's layers, which pass the arguments from `dtype` on. It
    raises if those ask for dropout, for the attention weights, or for another einsum.

    Args:
      query: (..., queries, heads, size).
      key: (..., keys, key heads, size), floats or a flyte. The key heads must divide the heads.
      value: The same shape as `key`.
      bias: It broadcasts to (..., heads, queries, keys).
      mask: Booleans in the same shape, true where a query may see a key. A query that sees none
        gets zeros.
      scale: By default 1 / √size.
      is_causal: Whether query i sees only the keys up to i.
      precision: "high" has three bfloat16 passes, and "highest" float32 arithmetic. Other names are
        read as `fj.dot_general` reads them, and the lower ones mean "high".
      implementation: "mosaic_gpu" or "xla". None picks the fastest that applies.
      dtype: The type of the result. By default it is the query's.

    Returns:
      An array in the shape of `query`.
    """
    lacking = {
        "dropout_rate": dropout_rate if dropout_rate and not deterministic else None,
        "sow_weights": None if module is None else True,
        "qk_attn_weights_einsum": qk_attn_weights_einsum,
        "attn_weights_value_einsum": attn_weights_value_einsum,
    }
    for name, given in lacking.items():
        if given is not None:
            raise ValueError(
                f"Got {name}={given}, but this attention never has all of its weights at hand. "
                "Leave that out, or use Flax's own attention_fn."
            )
    dispatch.check_implementation(implementation)
    # Flax's layers always pass a dropout rate, and their masks are floats of 0 and 1.
    _check_types(bias, mask if dropout_rate is None else None, scale, dtype)
    q = decode(query) if isinstance(query, FlyteArray) else _operand(query, "query").planes[0]
    k, v = _operand(key, "key"), _operand(value, "value")
    *batch, queries, heads, size = _checked_shape(q.shape, k.shape, v.shape)
    out_dtype = dtype or (query.dtype if hasattr(query, "dtype") else q.dtype)

    is_wide = any(x.dtype in (jnp.float64, jnp.uint32) for x in (q, k.planes[0], v.planes[0]))
    q = q.astype(jnp.float64 if is_wide else jnp.float32)
    if isinstance(scale, jax.Array):
        q, scale = q * scale.astype(q.dtype), 1.0
    pairs = (*batch, heads, queries, k.shape[-3])
    flat = jax.tree.map(lambda x: x.reshape(math.prod(batch), *x.shape[-3:]), Inputs(q, k, v))
    inputs = flat._replace(
        bias=None if bias is None else _for_pairs(jnp.asarray(bias, q.dtype), "bias", pairs),
        mask=None if mask is None else _for_pairs(jnp.asarray(mask, bool), "mask", pairs),
    )
    options = Options(
        max(size, 1) ** -0.5 if scale is None else float(scale),
        bool(is_causal),
        "highest" if as_precision(precision) == "highest" else "high",
        implementation,
    )
    return attend(inputs, options).reshape(q.shape).astype(jax.dtypes.canonicalize_dtype(out_dtype))


def _check_types(
    bias: ArrayLike | None, mask: ArrayLike | None, scale: ArrayLike | None, dtype: DTypeLike | None
) -> None:
    if mask is not None and (given := jnp.asarray(mask).dtype) != jnp.bool:
        raise TypeError(
            f"Got a mask of type {given}. Pass booleans, such as mask != 0. A mask that is added "
            "to the scores is a bias."
        )
    if bias is not None and jnp.iscomplexobj(bias):
        raise TypeError("Got a complex bias. Pass real numbers.")
    if scale is not None and jnp.ndim(scale):
        raise ValueError(f"Got a scale of shape {jnp.shape(scale)}. Pass one number.")
    if dtype is not None and not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"Got dtype={dtype}. Name a float type.")


def _operand(x: FlyteArray | ArrayLike, name: str) -> Matrix:
    """Returns it as planes that the kernels can read."""
    if is_flyte(x):
        return as_matrix(x, name).stored(transposed=False)
    if not jnp.issubdtype((array := jnp.asarray(x)).dtype, jnp.floating):
        raise TypeError(f"Got a {name} of type {array.dtype}. Pass real floats or a flyte.")
    is_read = array.dtype in (jnp.bfloat16, jnp.float64)
    return Matrix((array if is_read else array.astype(jnp.float32),))


def _checked_shape(*shapes: tuple[int, ...]) -> tuple[int, ...]:
    query, key, value = shapes
    got = f"Got a query of shape {query}, a key of {key} and a value of {value}."
    if (
        len(query) < 3
        or key != value
        or (query[:-3], query[-1], len(query)) != (key[:-3], key[-1], len(key))
    ):
        raise ValueError(
            f"{got} Pass (..., queries, heads, size), and twice (..., keys, key heads, size)."
        )
    if not key[-2] or query[-2] % key[-2]:
        raise ValueError(f"{got} Use a number of key heads that divides the query's heads.")
    return query


def _for_pairs(x: jax.Array, name: str, shape: tuple[int, ...]) -> jax.Array:
    """Returns a bias or a mask with one batch axis. It is broadcast only where it must be."""
    sizes = itertools.zip_longest(x.shape[::-1], shape[::-1], fillvalue=1)
    if any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(
            f"Got a {name} of shape {x.shape}. It must broadcast to {shape}, which is "
            "(..., heads, queries, keys)."
        )
    x = x.reshape(((1,) * len(shape) + x.shape)[-len(shape) :])
    batch = x.shape[:-3] if math.prod(x.shape[:-3]) == 1 else shape[:-3]
    own = *x.shape[-3:-1], shape[-1]
    return jnp.broadcast_to(x, (*batch, *own)).reshape(math.prod(batch), *own)
