"""`w.at[index].set(values)`, on the leaves of a flyte."""

import dataclasses
from collections.abc import Callable, Sized
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from flyte_jax._codec.encoded import Encoded, as_floats, move, straight_through
from flyte_jax._codec.rounding import round_to_planes
from flyte_jax._formats import Format

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False)
class Indexer(Generic[T]):
    """`w.at`. `put(index, values, options)` returns the new flyte."""

    put: Callable[[Any, Any, dict[str, Any]], T]

    def __getitem__(self, index: Any) -> "Selection[T]":
        return Selection(self.put, index)


@dataclasses.dataclass(frozen=True, eq=False)
class Selection(Generic[T]):
    """`w.at[index]`."""

    put: Callable[[Any, Any, dict[str, Any]], T]
    index: Any

    def set(self, values: Any, **options: Any) -> T:
        """Returns a copy of the flyte, with `values` at the index, rounded to nearest.

        Args:
          values: Real numbers or flytes, which broadcast to the shape of `w[index]`.
          **options: The options of JAX's `set`, such as `mode` and `unique_indices`.
        """
        return self.put(self.index, values, options)


def set_elements(
    old: Encoded, format: Format, index: Any, values: Any, options: dict[str, Any]
) -> Encoded:
    """Returns `old` with `values`, which are numbers or an `Encoded`, written at `index`."""

    def put(old: jax.Array, new: jax.Array) -> jax.Array:
        return old.at[index].set(new, **options)

    def encode(x: Any, is_differentiated: bool) -> Encoded:
        if is_differentiated:
            return straight_through(x, format)
        return Encoded(round_to_planes(x, format, "nearest", None))

    if isinstance(values, Encoded):
        new = values.converted(format)
    else:
        new = encode(as_floats(_integers_as_floats(values, format)), old.tap is not None)
    if options.get("unique_indices") or not _may_repeat(index):
        return move(put, old, new)
    # Of several writes to one element, a GPU could let a different one win in each plane.
    return encode(put(old.values(), new.values()), old.tap is not None or new.tap is not None)


def _integers_as_floats(values: Any, format: Format) -> Any:
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)):
        values = jnp.asarray(values)
        return values.astype(format.dtype) if values.dtype.kind in "biu" else values
    values = np.asarray(values)
    return values.astype(np.float64) if values.dtype.kind in "biu" else values


def _may_repeat(index: Any) -> bool:
    """Whether `index` holds an array of integers. Slices, scalars and masks never repeat."""
    parts = index if isinstance(index, tuple) else (index,)
    arrays = (jnp.asarray(part) for part in parts if isinstance(part, Sized))
    return any(array.size > 1 and array.dtype != bool for array in arrays)
