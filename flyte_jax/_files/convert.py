"""From an ordinary safetensors checkpoint to a saved tree of flytes, and back.

Each tensor is written before the next is read, so memory does not grow with the checkpoint.
"""

import json
import os
import re
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

import jax
import numpy as np

from flyte_jax._array import FlyteArray
from flyte_jax._files import chunks, hugging_face
from flyte_jax._files.atomic import PathLike, check_writable
from flyte_jax._files.checkpoint import ChosenTensors, progress_bar
from flyte_jax._files.chunks import Leaf, TensorSummary, round_tensor
from flyte_jax._files.names import Filter, named_leaves
from flyte_jax._files.storage import METADATA_KEY, TreeReader, TreeWriter
from flyte_jax._files.structure import to_json
from flyte_jax._files.tensor_file import DTYPES, CorruptError, TensorFile, open_tensors
from flyte_jax._files.tensor_stream import stream_tensors
from flyte_jax._formats import Format

Arrays = list[tuple[str, Callable[[], Any]]]  # Each array's name, and the function that reads it.


def convert(
    checkpoint: ChosenTensors, target: PathLike, format: Format, overwrite: bool
) -> list[TensorSummary]:
    """Writes `checkpoint` to `target` as flytes, and returns a row for each tensor."""
    with stream_tensors(target, _may_replace(checkpoint.files, target, overwrite)) as output:
        writer, nodes = TreeWriter(output.add), {}

        def write(file: TensorFile, name: str) -> TensorSummary:
            row, leaf = round_tensor(file, name, format)
            nodes[name] = writer.leaf(leaf, (name,))
            return row

        rows = checkpoint.map(write)
        rounded = {
            name: {"dtype": row.dtype.name, "errors": row.errors}
            for name, row in rows.items()
            if row.errors
        }
        root = to_json(rows, lambda row, _: nodes[row.name])
        output.metadata = writer.metadata(
            root, {"metadata": checkpoint.metadata, "rounded": rounded}
        )
    return list(rows.values())


def restore(source: PathLike, target: PathLike, overwrite: bool) -> list[TensorSummary]:
    """Writes the flytes of `source` to `target` as floats, and returns a row for each tensor."""
    overwrite = _may_replace([source], target, overwrite)
    with open_tensors(source) as file, stream_tensors(target, overwrite) as output:
        reader = TreeReader(file)
        arrays, scalars = _split(reader)
        metadata = _origin(reader)[0] | {name: _as_text(value) for name, value in scalars}
        _check_names([name for name, _ in arrays], "__metadata__")
        _check_names([name for name, _ in scalars], METADATA_KEY)
        _check_utf8([*dict(arrays), *metadata, *metadata.values()])
        output.metadata = metadata

        def write(row: TensorSummary, leaf: Leaf) -> None:
            if row.dtype not in DTYPES.values():
                raise ValueError(
                    f"Tensor {row.name!r} has type {row.dtype}, which an ordinary safetensors file "
                    "cannot hold. Read it with fj.load."
                )
            tensor = chunks.decode(leaf, row.dtype) if isinstance(leaf, FlyteArray) else leaf
            output.add(row.name, tensor)

        return _read_all(file, reader, arrays, write)


def forecast(checkpoint: ChosenTensors, format: Format) -> list[TensorSummary]:
    """Returns the rows that `convert` would return, and writes nothing."""
    return list(checkpoint.map(lambda file, name: round_tensor(file, name, format)[0]).values())


def verify(source: PathLike, filter: Filter) -> list[TensorSummary]:
    """Checks the checksums of a file of flytes, and returns a row for each tensor."""
    with open_tensors(hugging_face.find_weights(source)) as file:
        reader = TreeReader(file)
        arrays, _ = _split(reader)
        chosen = filter.select(dict(arrays))
        arrays = [(name, read) for name, read in arrays if name in chosen]
        return _read_all(file, reader, arrays, lambda row, leaf: None)


def _read_all(
    file: TensorFile, reader: TreeReader, arrays: Arrays, use: Callable[[TensorSummary, Leaf], None]
) -> list[TensorSummary]:
    _, rounded = _origin(reader)

    # A function, because a loop's variable would keep each tensor alive while the next is read.
    def visit(name: str, leaf: Any) -> TensorSummary:
        if isinstance(leaf, jax.Array):
            leaf = np.asarray(jax.random.key_data(leaf))
        if isinstance(leaf, FlyteArray):
            dtype, errors = rounded.get(name, (leaf.dtype, ()))
            row = TensorSummary(name, leaf.shape, dtype, leaf.format, errors)
        else:
            row = TensorSummary(name, leaf.shape, leaf.dtype, leaf.dtype)
        use(row, leaf)
        progress.update(leaf.nbytes)
        return row

    with progress_bar(sum(file.sizes.values())) as progress:
        return [visit(name, read()) for name, read in arrays]


def _split(reader: TreeReader) -> tuple[Arrays, list[tuple[str, Any]]]:
    """Returns the arrays of a saved tree, and its Python scalars with their names."""
    leaves = named_leaves(reader.unread_tree())
    arrays = [(name, leaf) for name, leaf in leaves if callable(leaf)]
    return arrays, [(name, leaf) for name, leaf in leaves if not callable(leaf)]


def _origin(reader: TreeReader) -> tuple[dict[str, str], dict[str, tuple[np.dtype, list[float]]]]:
    """Returns the original's metadata, and the type and errors of each tensor that was rounded."""

    def parse(record: Any) -> tuple[np.dtype, list[float]]:
        match record:
            case {"dtype": "float32" | "float64" as dtype, "errors": [float(), float()] as errors}:
                return np.dtype(dtype), list(errors)
        raise CorruptError("its record of a rounded tensor is invalid")

    match reader.origin:
        case None:
            return {}, {}
        case {"metadata": dict(metadata), "rounded": dict(rounded)} if all(
            isinstance(value, str) for value in metadata.values()
        ):
            return metadata, {name: parse(record) for name, record in rounded.items()}
    raise CorruptError("its record of the original is invalid")


def _as_text(scalar: Any) -> str:
    return scalar if isinstance(scalar, str) else json.dumps(scalar)


def _may_replace(sources: Iterable[PathLike], target: PathLike, overwrite: bool) -> bool:
    """Checks `target`, and says whether it may be replaced. An empty file, as from mktemp, may."""
    for source in filter(os.path.exists, sources):
        if os.path.exists(target) and os.path.samefile(source, target):
            raise ValueError(
                f"{target} is the input file, {source}. Choose another name for the output."
            )
    check_writable(target)
    # `convert model-*.safetensors` would otherwise write the first of two shards over the second.
    if not overwrite and os.path.exists(target) and os.path.getsize(target):
        raise FileExistsError(f"{target} exists. Choose another name, or pass --overwrite.")
    return overwrite or os.path.exists(target)


def _check_names(names: list[str], reserved: str) -> None:
    taken = {reserved}
    for name in names:
        if name in taken:
            raise ValueError(
                f"In a flat file, the name {name!r} is reserved or repeated. Rename one of its "
                "keys, with fj.load and fj.save."
            )
        taken.add(name)


def _check_utf8(texts: list[str]) -> None:
    for text in texts:
        if re.search("[\ud800-\udfff]", text):
            raise ValueError(
                f"An ordinary safetensors file needs UTF-8, which cannot hold {reprlib.repr(text)}."
                " Change it, with fj.load and fj.save."
            )
