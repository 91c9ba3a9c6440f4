"""The checksums in `dataset.json`, which tell whether a split is as it was built."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from flyte_jax.internal import printable

FIELD = "sha256"


def of_json(value: Any) -> str:
    """Returns the SHA-256 of a JSON value, whatever the layout of the file that held it."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def of_split(
    fields: Mapping[str, Any], identifiers_digest: str, arrays: Iterable[Path]
) -> dict[str, str]:
    """Returns the checksums of a split's files by name, given its `dataset.json`'s fields."""
    return _of_description(fields, identifiers_digest) | {x.name: _of_file(x) for x in arrays}


def _of_description(fields: Mapping[str, Any], identifiers_digest: str) -> dict[str, str]:
    return {
        "dataset.json": of_json({name: fields[name] for name in sorted(fields) if name != FIELD}),
        "../identifiers.json": identifiers_digest,
    }


def _of_file(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def changes(
    folder: Path, fields: Mapping[str, Any], identifiers_digest: str, arrays: Iterable[Path]
) -> str | None:
    """Names the files that differ from their checksums, if any do. It reads each file whole."""
    if FIELD not in fields:
        return None
    stored = fields[FIELD] if isinstance(fields[FIELD], dict) else {}
    found = of_split(fields, identifiers_digest, arrays)
    if not (changed := [name for name in found if found[name] != stored.get(name)]):
        return None
    return (
        f"In {printable(folder)}, {printable(', '.join(changed))} "
        f"{'has' if len(changed) == 1 else 'have'} changed since the dataset was built, so "
        f'results may be wrong. Copy or build it again, or delete "{FIELD}" from dataset.json if '
        "the change is meant."
    )
