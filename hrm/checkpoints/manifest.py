"""A checkpoint's `checkpoint.json`, with the version of the format and a checksum of itself."""

import json
import zlib
from pathlib import Path
from typing import Any

from flyte_jax.internal import atomic

NAME = "checkpoint.json"
FORMAT_VERSION = 2

_CHECKSUM = "manifest_checksum"


class VersionError(ValueError):
    """The manifest is of a version that this release does not know."""


def write(folder: Path, fields: dict[str, Any]) -> None:
    """Writes `fields` as the manifest of the checkpoint in `folder`."""
    fields = {"format_version": FORMAT_VERSION, **fields}
    text = json.dumps(fields | {_CHECKSUM: _checksum(fields)}, indent=2)
    atomic.write_text(folder / NAME, text + "\n")


def read(folder: Path) -> dict[str, Any]:
    """Returns the fields of a manifest of any version, as the newest version has them."""
    data = (folder / NAME).read_bytes()
    try:
        fields = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{NAME} is not JSON ({error}), and starts with {data[:40]!r}") from None
    if (version := fields["format_version"]) not in (1, FORMAT_VERSION):
        raise VersionError(
            f"The checkpoint {folder} has format version {version!r}, but this release reads "
            f"versions 1 and {FORMAT_VERSION}. Upgrade flyte-jax."
        )
    if version == 1 and _CHECKSUM not in fields:
        return {"fingerprints": {}, **fields}
    if fields.pop(_CHECKSUM) != _checksum(fields):
        raise ValueError(f"{NAME} has been changed since it was written")
    return fields


def _checksum(fields: dict[str, Any]) -> int:
    """Returns a CRC-32 of the values alone: a formatter may reorder keys, or write 4.0 as 4."""
    values = json.loads(json.dumps(fields), parse_int=float)
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())
