"""The codec for tensors on the host. It works in chunks, so that only the result takes memory."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from flyte_jax._array import FlyteArray
from flyte_jax._codec.host import decode_on_host
from flyte_jax._files.tensor_file import TensorFile
from flyte_jax._formats import Format
from flyte_jax._ops.encoding import encode

_CHUNK = 2**16

Leaf = FlyteArray | np.ndarray


@dataclasses.dataclass(frozen=True)
class TensorSummary:
    """One tensor, as an ordinary checkpoint holds it and as a file of flytes does."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype
    stored_as: Format | np.dtype
    errors: Sequence[float] = ()  # The worst absolute and relative errors, where they are known.
    overflows: bool = False  # Left as it was, because a finite value would become infinite.


def round_tensor(
    file: TensorFile, name: str, format: Format, widen: bool = False
) -> tuple[TensorSummary, Leaf]:
    """Reads a tensor, as a flyte if it holds floats that are wider than `format` and fit in it.

    With `widen`, narrower floats of at least 16 bits become flytes too. A scalar never does.
    """
    dtype, shape = file.spec(name)
    row = TensorSummary(name, shape, dtype, dtype)
    if not (shape and _is_encoded(dtype, format, widen)):
        return row, file.read(name)
    if rounded := _round(functools.partial(file.read_part, name), shape, format):
        return dataclasses.replace(row, stored_as=format, errors=rounded[1]), rounded[0]
    return dataclasses.replace(row, overflows=True), file.read(name)


def round_leaf(leaf: Leaf, format: Format) -> Leaf:
    """`round_tensor` with `widen`, for an array in memory. A flyte is only ever narrowed."""
    if isinstance(leaf, FlyteArray):
        is_encoded = leaf.format.itemsize > format.itemsize
    else:
        is_encoded = leaf.ndim > 0 and _is_encoded(leaf.dtype, format, widen=True)
    if not is_encoded:
        return leaf
    rounded = _round(functools.partial(_part, leaf), leaf.shape, format)
    return rounded[0] if rounded else leaf


def decode(w: FlyteArray, dtype: np.dtype) -> np.ndarray:
    values = np.empty(w.size, dtype)
    for start in range(0, w.size, _CHUNK):
        values[start : start + _CHUNK] = _part(w, start, start + _CHUNK)
    return values.reshape(w.shape)


def _is_encoded(dtype: np.dtype, format: Format, widen: bool) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize > (
        1 if widen else format.itemsize
    )


def _round(
    read: Callable[[int, int], np.ndarray], shape: tuple[int, ...], format: Format
) -> tuple[FlyteArray, list[float]] | None:
    """Returns the nearest flyte and its worst errors, or None if a finite value would overflow.

    `read(start, stop)` gives those elements of the flattened tensor.
    """
    size, errors = math.prod(shape), np.zeros(2)
    planes = [np.empty(size, dtype) for dtype in format.plane_dtypes]
    for start in range(0, size, _CHUNK):
        stop = min(start + _CHUNK, size)
        values = read(start, stop)
        padded = np.pad(values, (0, _CHUNK - values.size))  # So that the codec compiles once.
        with jax.enable_x64(True):
            parts = [np.asarray(x)[: values.size] for x in jax.tree.leaves(encode(padded, format))]
        errors = np.maximum(errors, _worst_errors(values, decode_on_host(format, parts)))
        if np.isinf(errors[0]):
            return None
        for plane, part in zip(planes, parts, strict=True):
            plane[start:stop] = part
    return FlyteArray(format, [plane.reshape(shape) for plane in planes]), errors.tolist()


def _worst_errors(exact: np.ndarray, rounded: np.ndarray) -> tuple[float, float]:
    with np.errstate(invalid="ignore"):  # Infinities and zeros give NaN, which `fmax` passes over.
        error = np.abs(rounded - exact)
        return np.fmax.reduce(error, initial=0), np.fmax.reduce(error / np.abs(exact), initial=0)


def _part(leaf: Leaf, start: int, stop: int) -> np.ndarray:
    parts = [array.reshape(-1)[start:stop] for array in jax.tree.leaves(leaf)]
    return decode_on_host(leaf.format, parts) if isinstance(leaf, FlyteArray) else parts[0]
