"""Writes a safetensors file one tensor at a time. The library needs them all in memory at once.

The header comes first in the file, but is known last. So tensors go to a scratch file as they
arrive, and move behind the header at the end. The bytes are those that the library would write.
"""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Iterator
from typing import IO, Any, NamedTuple

import numpy as np

from flyte_jax._files import atomic
from flyte_jax._files.atomic import PathLike
from flyte_jax._files.tensor_file import DTYPES, MAX_HEADER_BYTES, header_too_large

_CODES = {dtype: code for code, dtype in DTYPES.items()}
_RANKS = {dtype: rank for rank, dtype in enumerate(DTYPES.values())}
_COPY_BYTES = 2**20


class _Entry(NamedTuple):
    name: str
    dtype: np.dtype
    shape: tuple[int, ...]
    nbytes: int


class TensorStream:
    """A file that is being written. `metadata` may be filled until its `with` block ends."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self.metadata: dict[str, str] = {}
        self._scratch = scratch
        self._entries: list[_Entry] = []

    def add(self, name: str, tensor: np.ndarray) -> None:
        self._scratch.write(np.ravel(tensor).view(np.uint8).data)
        self._entries.append(_Entry(name, tensor.dtype, tensor.shape, tensor.nbytes))

    def _layout(self) -> tuple[bytes, dict[str, int]]:
        """Returns the header, and the offset of each tensor behind it."""
        # Wide types come first, which aligns every tensor.
        entries = sorted(self._entries, key=lambda entry: (-_RANKS[entry.dtype], entry.name))
        starts = list(itertools.accumulate((entry.nbytes for entry in entries), initial=0))
        header: dict[str, Any] = {"__metadata__": self.metadata} if self.metadata else {}
        for entry, span in zip(entries, itertools.pairwise(starts), strict=True):
            code = _CODES[entry.dtype]
            header[entry.name] = {"dtype": code, "shape": entry.shape, "data_offsets": span}
        text = json.dumps(header, ensure_ascii=False, separators=(",", ":")).encode()
        offsets = {entry.name: start for entry, start in zip(entries, starts, strict=False)}
        return text + b" " * (-len(text) % 8), offsets

    def _finish(self, path: PathLike, output: IO[bytes]) -> None:
        header, offsets = self._layout()
        if len(header) > MAX_HEADER_BYTES:
            raise header_too_large(path)
        output.write(len(header).to_bytes(8, "little") + header)
        end = self._scratch.tell()
        # From the last to the first, so that the scratch file shrinks as the output grows.
        for entry in reversed(self._entries):
            end = self._scratch.seek(end - entry.nbytes)
            output.seek(8 + len(header) + offsets[entry.name])
            while block := self._scratch.read(_COPY_BYTES):
                output.write(block)
            self._scratch.truncate(end)


@contextlib.contextmanager
def stream_tensors(path: PathLike, overwrite: bool = True) -> Iterator[TensorStream]:
    """Yields a stream, whose tensors become the file `path` in one step if the block succeeds."""
    with (
        atomic.draft_file(path, overwrite=overwrite) as draft,
        tempfile.TemporaryFile(dir=draft.parent) as scratch,
    ):
        yield (stream := TensorStream(scratch))
        with open(draft, "wb") as output:
            stream._finish(path, output)
