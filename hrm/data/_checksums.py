"""The checksums in `dataset.json`, which tell whether a split is as it was built."""

import hashlib
import json
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from flyte_jax.internal import printable

FIELD = "sha256"

# A larger file has a second checksum, of a sample, so that opening it need not read all of it.
_MAX_WHOLE_BYTES = 2**28
_SAMPLE_BLOCKS, _SAMPLE_BLOCK_BYTES = 256, 2**16


def of_json(value: Any) -> str:
    """Returns the SHA-256 of a JSON value, whatever the layout of the file that held it."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def of_split(
    fields: Mapping[str, Any], identifiers_digest: str, arrays: Iterable[Path]
) -> dict[str, str]:
    """Returns the checksums of a split's files by name, given its `dataset.json`'s fields."""
    checksums = _of_description(fields, identifiers_digest)
    for path in arrays:
        checksums[path.name] = _of_file(path)
        if path.stat().st_size > _MAX_WHOLE_BYTES:
            checksums[_sample_name(path)] = _of_sample(path)
    return checksums


def _of_description(fields: Mapping[str, Any], identifiers_digest: str) -> dict[str, str]:
    return {
        "dataset.json": of_json({name: fields[name] for name in sorted(fields) if name != FIELD}),
        "../identifiers.json": identifiers_digest,
    }


def _of_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _sample_name(path: Path) -> str:
    return f"{path.name} (sampled)"


def _of_sample(path: Path) -> str:
    """Returns the SHA-256 of evenly spaced blocks, from a file's first byte to its last."""
    digest, last_start = hashlib.sha256(), max(path.stat().st_size - _SAMPLE_BLOCK_BYTES, 0)
    with path.open("rb") as stream:
        for index in range(_SAMPLE_BLOCKS):
            stream.seek(index * last_start // (_SAMPLE_BLOCKS - 1))
            digest.update(stream.read(_SAMPLE_BLOCK_BYTES))
    return digest.hexdigest()


def warn_of_changes(
    folder: Path, fields: Mapping[str, Any], identifiers_digest: str, arrays: Iterable[Path]
) -> None:
    """Warns of the files that differ from their checksums, if the split has any."""
    if FIELD not in fields:
        return
    stored = fields[FIELD] if isinstance(fields[FIELD], dict) else {}
    found = _of_description(fields, identifiers_digest)
    for path in arrays:
        if _sample_name(path) in stored:
            found[_sample_name(path)] = _of_sample(path)
        else:
            found[path.name] = _of_file(path)
    if changed := [name for name in found if found[name] != stored.get(name)]:
        warnings.warn(
            f"In {printable(folder)}, {printable(', '.join(changed))} "
            f"{'has' if len(changed) == 1 else 'have'} changed since the dataset was built, so "
            f'results may be wrong. Copy or build it again, or delete "{FIELD}" from dataset.json '
            "if the change is meant.",
            stacklevel=3,
        )
