"""An ordinary checkpoint, in one safetensors file or in shards, read one tensor at a time."""

import collections
import dataclasses
import itertools
import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from tqdm import tqdm

from flyte_jax._files import hugging_face
from flyte_jax._files.atomic import PathLike
from flyte_jax._files.names import Filter
from flyte_jax._files.storage import holds_tree
from flyte_jax._files.tensor_file import TensorFile, open_tensors

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class ChosenTensors:
    """The chosen tensors of a checkpoint.

    Attributes:
      shards: The file that holds each tensor, in the order of their names.
      nbytes: The size of those tensors together.
      metadata: The entries of all the files that hold them.
      files: Every file of the checkpoint, whether it is read or not.
    """

    shards: Mapping[str, PathLike]
    nbytes: int
    metadata: dict[str, str]
    files: frozenset[PathLike]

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
    listed: Mapping[str, PathLike]
    if hugging_face.is_index(path):
        listed = hugging_face.read_index(path)
    else:
        with open_tensors(path) as file:
            _check_ordinary(file)
            listed = dict.fromkeys(file.sizes, path)
            if not listed:
                return ChosenTensors({}, 0, file.metadata, frozenset([path]))

    shards = {name: listed[name] for name in sorted(filter.select(listed))}
    names_in = collections.defaultdict(list)
    for name, shard in shards.items():
        names_in[shard].append(name)
    nbytes = 0
    metadata: dict[str, str] = {}
    for shard, names in names_in.items():
        if not os.path.exists(shard):
            raise FileNotFoundError(
                f"The shard {shard} is missing. {path} lists it for tensor {names[0]!r}. Copy or "
                "download it."
            )
        with open_tensors(shard) as file:
            _check_ordinary(file)
            _check_agreement(file, names, path, listed)
            nbytes += sum(file.sizes[name] for name in names)
            metadata |= file.metadata
    return ChosenTensors(shards, nbytes, metadata, frozenset([path, *listed.values()]))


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


def _check_agreement(
    shard: TensorFile, names: list[str], index: PathLike, listed: Mapping[str, PathLike]
) -> None:
    remedy = "They are of different checkpoints. Copy or download both again."
    if absent := [name for name in names if name not in shard.sizes]:
        raise ValueError(f"{shard.path} lacks tensor {absent[0]!r}, but {index} lists it. {remedy}")
    if extra := [name for name in shard.sizes if name not in listed]:
        raise ValueError(f"{shard.path} has tensor {extra[0]!r}, but {index} lacks it. {remedy}")
