"""Ordinary safetensors files: atomic writes, and reads that say what is wrong with a file."""

import contextlib
import io
import itertools
import math
import os
import reprlib
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from safetensors import SafetensorError

from flyte_jax._files import atomic
from flyte_jax._files.atomic import PathLike
from flyte_jax._files.excerpt import excerpt

MAX_HEADER_BYTES = 100_000_000  # The library enforces it, but does not name it in its errors.
_FETCH_AGAIN = "Copy or download it again."

# In the library's order, which decides where each tensor of a file lies.
DTYPES = {
    code: jnp.dtype(name)
    for code, name in {
        **{"BOOL": "bool", "U8": "uint8", "I8": "int8"},
        **{"F8_E5M2": "float8_e5m2", "F8_E4M3": "float8_e4m3fn", "F8_E8M0": "float8_e8m0fnu"},
        **{"F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz"},
        **{"I16": "int16", "U16": "uint16", "F16": "float16", "BF16": "bfloat16"},
        **{"I32": "int32", "U32": "uint32", "F32": "float32"},
        **{"C64": "complex64", "F64": "float64", "I64": "int64", "U64": "uint64"},
    }.items()
}


class CorruptError(Exception):
    """Raised inside `open_tensors`, which adds the file's name and the remedy."""


class TensorFile:
    """An open file, whose tensors are read one at a time."""

    def __init__(self, path: PathLike, stream: io.BufferedReader, handle: Any) -> None:
        self.path = path
        self.metadata: dict[str, str] = handle.metadata() or {}
        self._stream, self._handle = stream, handle
        self.sizes = {name: self._nbytes(name) for name in handle.offset_keys()}
        # The library has checked that the tensors fill the end of the file without gaps.
        start = os.fstat(stream.fileno()).st_size - sum(self.sizes.values())
        offsets = itertools.accumulate(self.sizes.values(), initial=start)
        self._offsets = dict(zip(self.sizes, offsets, strict=False))

    def read(self, name: str) -> np.ndarray:
        dtype, shape = self.spec(name)
        if not dtype.name.startswith("float8"):
            return self._handle.get_tensor(name)
        # The library writes 8-bit floats, but cannot read them into NumPy.
        return self.read_part(name, 0, math.prod(shape)).reshape(shape)

    def read_part(self, name: str, start: int, stop: int) -> np.ndarray:
        """Returns the elements from `start` to `stop` of the flattened tensor."""
        part = np.empty(stop - start, self.spec(name)[0])
        self._stream.seek(self._offsets[name] + start * part.itemsize)
        if self._stream.readinto(part.view(np.uint8).data) != part.nbytes:
            raise CorruptError(f"it was cut short while tensor {name!r} was being read")
        return part

    def spec(self, name: str) -> tuple[np.dtype, tuple[int, ...]]:
        """Returns the type and shape of a tensor."""
        tensor = self._handle.get_slice(name)
        code, shape = tensor.get_dtype(), tensor.get_shape()
        if code not in DTYPES:
            raise ValueError(
                f"Tensor {name!r} of {self.path} has the packed type {code}, which NumPy cannot "
                "hold. Store its bytes as U8."
            )
        if len(shape) > 64 or math.prod(filter(None, shape)) >= 2**60:
            raise CorruptError(f"tensor {name!r} has the impossible shape {reprlib.repr(shape)}")
        return DTYPES[code], tuple(shape)

    def _nbytes(self, name: str) -> int:
        dtype, shape = self.spec(name)
        return dtype.itemsize * math.prod(shape)


@contextlib.contextmanager
def open_tensors(path: PathLike) -> Iterator[TensorFile]:
    """Opens a safetensors file. Damage found inside the `with` block becomes a ValueError."""
    _check_regular(path)
    with open(path, "rb") as stream:
        try:
            # A memory map would keep each tensor resident after its use.
            with safetensors.safe_open(path, "numpy", backend="pread") as handle:
                yield TensorFile(path, stream, handle)
        except SafetensorError as error:
            raise ValueError(_refusal(path, error)) from None
        except CorruptError as error:
            raise ValueError(f"{path} is corrupt: {error}. {_FETCH_AGAIN}") from None


def write_tensors(path: PathLike, tensors: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
    """Replaces `path` in one step with a file of `tensors`, which must be C-contiguous."""
    with atomic.draft_file(path) as draft:
        try:
            safetensors.numpy.save_file(tensors, draft, metadata or None)
        except SafetensorError as error:
            if "header too large" in str(error):
                raise header_too_large(path) from None
            raise OSError(error) from None


def header_too_large(path: PathLike) -> ValueError:
    return ValueError(
        f"The header of {path} would pass the limit of {MAX_HEADER_BYTES:,} bytes. Put long lists "
        "and texts in arrays, or split the tree among files."
    )


def _check_regular(path: PathLike) -> None:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{path} is a folder, a pipe or a device. Name a .safetensors file.")


def _refusal(path: PathLike, error: SafetensorError) -> str:
    return (
        f"{path} is truncated, corrupt or not a safetensors file ({error}). {excerpt(path)} "
        "Export weights of any other kind as safetensors."
    )
