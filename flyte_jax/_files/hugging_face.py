"""A Hugging Face folder: which file holds its weights, and the index of its shards."""

import contextlib
import json
import os
import re
import reprlib
from pathlib import Path
from typing import Any

from flyte_jax._files.atomic import PathLike
from flyte_jax._files.excerpt import excerpt

_MAX_INDEX_BYTES = 100_000_000  # As for a safetensors header.
_SHARD = re.compile(r"-\d+-of-(\d+)(\.\w+)?\.safetensors$")
# The first of these that a folder has decides. The first two are in the order of transformers.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "[!.]*.safetensors.index.json",
    "[!.]*.safetensors.index.*.json",  # The index of a variant, such as "fp32".
    "[!.]*.safetensors",
)


def find_weights(path: PathLike) -> PathLike:
    """Returns the safetensors file or the index in the folder `path`. A file is its own answer."""
    if not os.path.isdir(path):
        return path
    names = next(filter(None, (sorted(Path(path).glob(pattern)) for pattern in _WEIGHTS)), [])
    if not names:
        raise ValueError(
            f"{path} is a folder with no .safetensors file. Name the model's own folder, and "
            "export weights of any other kind, such as pytorch_model.bin, as safetensors."
        )
    if shard := next((name for name in names if _SHARD.search(name.name)), None):
        raise ValueError(
            f"{path} is a folder with the shard {shard.name}, but no model.safetensors.index.json. "
            "Copy or download the index too."
        )
    if len(names) > 1:
        raise ValueError(
            f"{path} is a folder with several checkpoints, such as {names[0].name} and "
            f"{names[1].name}. Name one of them."
        )
    return names[0]


def is_index(path: PathLike) -> bool:
    return Path(path).suffix.lower() == ".json" and os.path.isfile(path)


def other_shards(path: PathLike) -> str | None:
    """If the file `path` is one shard of several, returns a sentence on what the others hold."""
    shard = Path(path)
    for index in sorted(shard.parent.glob("[!.]*.safetensors.index*.json")):
        with contextlib.suppress(OSError, ValueError):  # The caller did not ask for this index.
            holders = list(read_index(index).values())
            if shard in holders and (count := len(holders) - holders.count(shard)):
                return (
                    f"Left out {count} of {len(holders)} tensors, which are in other shards than "
                    f"{shard.name}. To read them all, name {index}."
                )
    if (match := _SHARD.search(shard.name)) and int(match[1]) > 1:
        return (
            f"Left out the tensors of the other shards: {shard.name} is one of {int(match[1])}. To "
            "read them all, name their index or its folder."
        )
    return None


def read_index(path: PathLike) -> dict[str, Path]:
    """Returns the shard that holds each tensor. Every shard is an entry of the index's folder."""
    match _read_json(path):
        case {"weight_map": dict(shards)} if shards:
            return {name: _shard_path(path, name, shard) for name, shard in shards.items()}
    raise ValueError(
        f'{path} is not an index of shards: it lists no tensors under "weight_map". Name '
        "model.safetensors.index.json, a .safetensors file, or their folder."
    )


def _read_json(path: PathLike) -> Any:
    if (size := os.path.getsize(path)) > _MAX_INDEX_BYTES:
        raise ValueError(
            f"{path} has {size:,} bytes, but the limit for an index is {_MAX_INDEX_BYTES:,}. Name "
            "model.safetensors.index.json."
        )
    content = Path(path).read_bytes()
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON ({error}). {excerpt(path)}") from None


def _shard_path(index: PathLike, tensor: str, shard: Any) -> Path:
    # Links are followed, because the Hugging Face cache keeps each file as one. A link is the
    # choice of the folder's owner, whereas an index may come from anyone.
    name = shard.removeprefix("./") if isinstance(shard, str) else ""
    if name in ("", ".", "..") or re.search(r"[/\\:\x00\ud800-\udfff]", name):
        raise ValueError(
            f"{index} puts tensor {tensor!r} in {reprlib.repr(shard)}, which is not the name of a "
            "file in its own folder. Put the shards beside the index, and list their bare names."
        )
    return Path(index).parent / name
