"""An ordinary checkpoint, in one safetensors file or in shards, read one tensor at a time."""

import dataclasses
import itertools
import os
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from tqdm import tqdm

from flyte_jax._files import hugging_face
from flyte_jax._files.atomic import PathLike
from flyte_jax._files.names import Filter
from flyte_jax._files.storage import holds_tree
from flyte_jax._files.tensor_file import TensorFile, open_tensors

T = TypeVar("T")

_NAMES = reprlib.Repr()  # It shows the first few of a list.
_NAMES.maxstring = 200


@dataclasses.dataclass(frozen=True)
class ChosenTensors:
    """The chosen tensors of a checkpoint.

    Attributes:
      shards: The file that holds each tensor, in the order of their names.
      nbytes: The size of those tensors together.
      metadata: The entries of all the files that hold them.
      files: Every file of the checkpoint, whether it is read or not.
      excluded: The number of tensors that the filter left out.
      skipped: A sentence for each other kind of tensor that is left out.
    """

    shards: Mapping[str, PathLike]
    nbytes: int
    metadata: dict[str, str]
    files: frozenset[PathLike]
    excluded: int
    skipped: Sequence[str]

    def map(self, function: Callable[[TensorFile, str], T]) -> dict[str, T]:
        """Returns `function(file, name)` for each tensor, and shows a progress bar."""
        results = {}
        with progress_bar(self.nbytes) as progress:
            for shard, names in itertools.groupby(self.shards, self.shards.__getitem__):
                with open_tensors(shard) as file:
                    for name in names:
                        results[name] = function(file, name)
                        progress.update(file.sizes[name])
        return results


def open_checkpoint(path: PathLike, filter: Filter) -> ChosenTensors:
    """Finds the tensors that `filter` takes, and checks their files' headers before any is read.

    Args:
      path: A safetensors file, an index of shards, or a folder with either.
      filter: Which tensors to take. A shard that holds none of them need not exist.
    """
    path = hugging_face.find_weights(path)
    if hugging_face.is_index(path):
        return _open_shards(path, filter)
    with open_tensors(path) as file:
        _check_ordinary(file)
        names = sorted(filter.select(file.sizes)) if file.sizes else []
        nbytes, excluded = sum(file.sizes[name] for name in names), len(file.sizes) - len(names)
    skipped = [note] if (note := hugging_face.other_shards(path)) else []
    shards = dict.fromkeys(names, path)
    return ChosenTensors(shards, nbytes, file.metadata, frozenset([path]), excluded, skipped)


def _open_shards(index: PathLike, filter: Filter) -> ChosenTensors:
    listed = hugging_face.read_index(index)
    chosen = sorted(filter.select(listed))
    sizes: dict[PathLike, Mapping[str, int]] = {}
    metadata: dict[str, str] = {}
    for name in chosen:
        if (shard := listed[name]) in sizes:
            continue
        if not os.path.exists(shard):
            raise FileNotFoundError(
                f"The shard {shard} is missing. {index} lists it for tensor {name!r}. Copy or "
                "download it."
            )
        with open_tensors(shard) as file:
            _check_ordinary(file)
            sizes[shard], metadata = file.sizes, metadata | file.metadata

    held = {name: shard for shard, own in sizes.items() for name in own}
    absent = [name for name in chosen if name not in sizes[listed[name]]]
    for name in absent:
        # Of tied tensors, only one is saved. Anything more is a sign of two checkpoints.
        own = sizes[listed[name]]
        if name in held or (own and not any(listed.get(x) == listed[name] for x in own)):
            raise ValueError(
                f"{listed[name]} lacks tensor {name!r}, but {index} lists it there. They are of "
                "different checkpoints. Copy or download both again."
            )
    skipped = [
        f"Left out {len(names)} tensor{'s' * (len(names) > 1)} {reason}: {_NAMES.repr(names)}."
        for names, reason in [
            (absent, f"that {index} lists but no shard holds, as happens with tied weights"),
            (sorted(held.keys() - listed), f"that a shard holds but {index} does not list"),
        ]
        if names
    ]
    shards = {name: listed[name] for name in chosen if name not in absent}
    nbytes = sum(sizes[shard][name] for name, shard in shards.items())
    files = frozenset([index, *listed.values()])
    return ChosenTensors(shards, nbytes, metadata, files, len(listed) - len(chosen), skipped)


def is_ordinary(path: PathLike) -> bool:
    """Whether the file, index or folder `path` is something other than a file of flytes."""
    path = hugging_face.find_weights(path)
    if hugging_face.is_index(path):
        return True
    with open_tensors(path) as file:
        return not holds_tree(file)


def progress_bar(nbytes: int) -> Any:
    return tqdm(total=nbytes, unit="B", unit_scale=True, leave=False)


def _check_ordinary(file: TensorFile) -> None:
    if holds_tree(file):
        raise ValueError(f"{file.path} is a flyte-jax file already. Run `restore` on it first.")
