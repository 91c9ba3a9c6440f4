"""What attention takes: its arrays, and the static facts that decide how it runs."""

import dataclasses
from typing import Literal, NamedTuple

import jax

from pallas_kernels import bits
from pallas_kernels.dispatch import Implementation
from pallas_kernels.gemm.problem import Matrix


class Inputs(NamedTuple):
    """The arrays of attention.

    Attributes:
      query: (batch, queries, heads, size), in the type of the sums.
      key: (batch, keys, key heads, size). Each of its heads serves a group of the query's.
      value: The same shape as `key`.
      bias: (batch, heads, queries, keys), in the query's type. Any but the last may be 1.
      mask: The same, of booleans. It is true where a query may see a key.
    """

    query: jax.Array
    key: Matrix
    value: Matrix
    bias: jax.Array | None = None
    mask: jax.Array | None = None

    def floats(self) -> dict[str, jax.Array]:
        """Returns the arrays that can have a derivative, with flytes decoded."""
        floats = {"query": self.query, "key": _decode(self.key), "value": _decode(self.value)}
        return floats if self.bias is None else floats | {"bias": self.bias}


@dataclasses.dataclass(frozen=True)
class Options:
    """What the caller has named. The scores are `scale` times the products, plus the bias."""

    scale: float
    is_causal: bool = False
    precision: Literal["high", "highest"] = "high"
    implementation: Implementation | None = None


def _decode(x: Matrix) -> jax.Array:
    values = bits.join(x.planes) if x.is_flyte else x.planes[0]
    return values if x.tap is None else _with_tap(values, x.tap)


@jax.custom_jvp
def _with_tap(values: jax.Array, tap: jax.Array) -> jax.Array:
    return values


_with_tap.defjvp(lambda primals, tangents: (_with_tap(*primals), tangents[1]))
