"""Trees of arrays in Orbax folders, stored flat under the names of their paths.

Orbax reads a folder's path as a glob pattern, and TensorStore reads it as a URL, so characters
such as `[` break them. They are given a temporary symbolic link, and never the user's path.
"""

import os
import re
import tempfile
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from flyte_jax.internal import named_leaves

_STAMP = "commit_success.txt"  # Orbax only looks whether this exists.
_INDEX, _PROCESS_0 = "manifest.ocdbt", "ocdbt.process_0"


def write(folder: Path, tree: Any) -> dict[str, int]:
    """Writes `tree` to a new folder, and returns the CRC-32 of each file by its relative path."""
    arrays = jax.tree.map(np.asarray, dict(named_leaves(tree)))
    with tempfile.TemporaryDirectory() as links:
        (parent := Path(links, "parent")).symlink_to(folder.parent.resolve())
        try:
            with _checkpointer() as checkpointer:
                checkpointer.save(parent / folder.name, arrays)
        except MemoryError:
            raise
        except Exception as error:  # Orbax and TensorStore raise many kinds, and the bare one too.
            raise OSError(_brief(error)) from error
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.name != _STAMP)
    return {path.relative_to(folder).as_posix(): _checksum(path) for path in files}


def read(folder: Path, like: Any, checksums: dict[str, int]) -> Any:
    """Returns the tree in `folder`, which must have the paths, shapes and types of `like`."""
    for name, checksum in dict(checksums).items():
        if not (folder / name).is_file() or _checksum(folder / name) != checksum:
            raise ValueError(f"{folder.name}/{name} is missing or fails its checksum")
    entries = list(folder.resolve().iterdir())
    if _INDEX not in checksums:
        # Version 1, written under a path with brackets: Orbax's glob found no process's files to
        # index. Those of the only process are a whole store, with an index of their own.
        entries += (folder / _PROCESS_0).resolve().glob("*")
    with tempfile.TemporaryDirectory() as links:
        for name, entry in {entry.name: entry for entry in entries}.items():
            Path(links, name).symlink_to(entry)
        try:
            with _checkpointer() as checkpointer:
                arrays = dict(named_leaves(checkpointer.restore(links)))
        except MemoryError:
            raise
        except Exception as error:
            raise ValueError(f"Orbax cannot read {folder.name} ({_brief(error)})") from error
    check_like(arrays, like)
    leaves = [arrays[name] for name, _ in named_leaves(like)]
    return jax.tree.unflatten(jax.tree.structure(like), leaves)


def check_like(arrays: dict[str, Any], like: Any) -> None:
    """Raises ValueError unless `arrays` has the names, shapes and types of the tree `like`."""
    expected = dict(named_leaves(like))
    for name in sorted(arrays.keys() | expected.keys()):
        if (found := _type(arrays.get(name))) != (needed := _type(expected.get(name))):
            raise ValueError(f"{name} is {found}, but by the config it is {needed}")


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # Here, because it takes seconds to import.

    # Each array is whole on this host, so Orbax is not to wait for the other processes.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _brief(error: Exception) -> str:
    """Returns the system's own words for a failure, if TensorStore's long message has its code."""
    code = re.search(r"os_error_code='(\d+)'", str(error))
    return os.strerror(int(code[1])) if code else str(error)[:200]


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _type(array: Any) -> str:
    return "absent" if array is None else f"{array.dtype}{list(array.shape)}"
