"""`View`: a flyte or an array, with a transposition that has not been carried out."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax

from flyte_jax._array import is_flyte, transpose_source
from flyte_jax._ops.encoding import decode

_decode = jax.jit(decode)  # A model's biases and scales then share one trace for each shape.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class View:
    """The value `stored.transpose(axes)`. A product reads `stored` as it lies.

    Attributes:
      stored: A `FlyteArray`, or any JAX value.
      order: The permutation of the last axes, without the first ones that stay in place. So it
        still holds when `scan` takes the first axis off, or adds one.
      sources: For `explain_lift`, the names of the arguments that the elements come from.
      is_part: For `explain_lift`, whether it has only some of their elements.
    """

    stored: Any
    order: tuple[int, ...] = dataclasses.field(default=(), metadata={"static": True})
    sources: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})
    is_part: bool = dataclasses.field(default=False, metadata={"static": True})

    @classmethod
    def of(cls, x: Any) -> View:
        """Returns a view of `x`, or of the flyte that `x` is the traced transposition of."""
        if is_flyte(x) and (source := transpose_source(x)) is not None:
            return cls.of(source).transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))
        return cls(x)

    @property
    def is_flyte(self) -> bool:
        return is_flyte(self.stored)

    @property
    def axes(self) -> tuple[int, ...]:
        """For each axis of the value, the axis of `stored` that it is."""
        kept = self.stored.ndim - len(self.order)
        return (*range(kept), *(kept + axis for axis in self.order))

    @property
    def type(self) -> Any:
        """The JAX type of `array()`."""
        stored = jax.typeof(jax.tree.leaves(self.stored)[0])
        if self.is_flyte:
            stored = stored.update(dtype=self.stored.dtype)
        if not self.order:
            return stored
        spec = stored.sharding.spec
        spec = spec.update(partitions=[spec.partitions[axis] for axis in self.axes])
        shape = tuple(stored.shape[axis] for axis in self.axes)
        return stored.update(shape=shape, sharding=stored.sharding.update(spec=spec))

    def holding(self, stored: Any) -> View:
        return dataclasses.replace(self, stored=stored)

    def transpose(self, permutation: Sequence[int]) -> View:
        axes = [self.axes[axis] for axis in permutation]
        kept = next((i for i, axis in enumerate(axes) if axis != i), len(axes))
        return dataclasses.replace(self, order=tuple(axis - kept for axis in axes[kept:]))

    def in_stored_order(self, per_axis: Sequence[Any]) -> list[Any]:
        """Rearranges an item for each axis of the value into one for each axis of `stored`."""
        return [per_axis[self.axes.index(axis)] for axis in range(len(per_axis))]

    def materialised(self) -> View:
        """Returns the same value with the transposition carried out. A flyte stays one."""
        if not self.order:
            return self
        stored = jax.tree.map(lambda leaf: lax.transpose(leaf, self.axes), self.stored)
        return dataclasses.replace(self, stored=stored, order=())

    def array(self) -> Any:
        """Returns the value as an ordinary array."""
        stored = self.materialised().stored
        return _decode(stored) if self.is_flyte else stored
