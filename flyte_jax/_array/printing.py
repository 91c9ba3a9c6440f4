"""The text of a flyte. Error messages and callbacks ask for it, so it runs nothing in JAX."""

import sys
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from flyte_jax._codec.host import decode_on_host
from flyte_jax._formats import Format


def describe(format: Format, planes: Sequence[Any]) -> str:
    """Returns a flyte's format and shape, and its values if the planes hold any."""
    if not hasattr(planes[0], "shape"):
        return f"FlyteArray({format}, planes={planes})"
    start = f"FlyteArray({format}, shape={planes[0].shape}"
    types = [(plane.dtype, plane.shape) for plane in planes if _can_fetch(plane)]
    if types != [(dtype, planes[0].shape) for dtype in format.plane_dtypes]:
        return f"{start})"
    values = _values(format, [np.asarray(plane) for plane in planes])
    return f"{start}, values=\n{values})" if "\n" in values else f"{start}, values={values})"


def _values(format: Format, planes: list[np.ndarray]) -> str:
    """Prints as NumPy does, and decodes only the corners that NumPy shows of a large array."""
    options = np.get_printoptions()
    is_large, edge = planes[0].size > options["threshold"], options["edgeitems"]
    if is_large and planes[0].ndim:
        # Each long axis keeps one element more than is shown, for NumPy to replace with dots.
        kept = [
            np.r_[: edge + 1, n - edge : n] if n > 2 * edge else range(n) for n in planes[0].shape
        ]
        planes = [plane[np.ix_(*kept)] for plane in planes]
    threshold = 0 if is_large else sys.maxsize
    return np.array2string(decode_on_host(format, planes), separator=", ", threshold=threshold)


def _can_fetch(plane: Any) -> bool:
    if isinstance(plane, jax.Array) and not isinstance(plane, jax.core.Tracer):
        return not plane.is_deleted() and (plane.is_fully_addressable or plane.is_fully_replicated)
    return isinstance(plane, np.ndarray | np.generic)
