"""`load`: a saved tree, or an ordinary checkpoint as flytes."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from flyte_jax import _nnx
from flyte_jax._array import is_flyte
from flyte_jax._files import hugging_face
from flyte_jax._files.atomic import PathLike
from flyte_jax._files.checkpoint import is_ordinary, open_checkpoint
from flyte_jax._files.chunks import round_leaf, round_tensor
from flyte_jax._files.names import Filter, Patterns, named_leaves
from flyte_jax._files.storage import TreeReader
from flyte_jax._files.structure import is_function
from flyte_jax._files.tensor_file import open_tensors
from flyte_jax._formats import Format, as_format


def load(
    path: PathLike,
    format: Format | str | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    *,
    like: Any = None,
) -> Any:
    """Returns the tree that `save` wrote, or with a `format` an ordinary checkpoint's tensors too.

    The arrays are on the default device. While `jax_enable_x64` is off, 64-bit arrays stay NumPy
    arrays, because JAX would narrow them. 6-bit floats always do.

    Args:
      path: A file from `save` or `flyte-jax convert`. With a `format`, also an ordinary safetensors
        file, an index of shards, or a Hugging Face folder. Those give a flat dictionary.
      format: A format, or its name, in which floats of 16 bits or more come back. Scalars stay as
        they are, and so does a tensor in which a finite value would round to infinity.
      include: A shell pattern, or several. Only the tensors whose names match one are read. In a
        saved tree, a name is the keys joined with dots.
      exclude: Patterns of tensors that are not read. Such a tensor is absent from a dictionary, and
        None in a list or tuple.
      like: A pytree whose structure the result takes, such as a fresh training state or the result
        of `jax.eval_shape`. Its leaves must have the names and shapes of those that are read.
        Types and formats are the file's.

    Raises:
      ValueError: A file is truncated, corrupt, of another kind or of a newer version, a pattern
        matches no tensor, or `like` does not fit.
      FileNotFoundError: The file, or a shard, is missing.
    """
    tree = _load(path, format, Filter(include, exclude))
    return tree if like is None else _restructured(tree, like, path)


def _load(path: PathLike, format: Format | str | None, filter: Filter) -> Any:
    if format is None:
        if os.path.isdir(path):
            raise ValueError(
                f"{path} is a folder. Name a file that fj.save wrote, or pass format=fj.flyte24 "
                "to read a Hugging Face checkpoint."
            )
        return _load_tree(path, filter, None)
    rounded_to = as_format(format)
    if not is_ordinary(path):
        return _load_tree(hugging_face.find_weights(path), filter, rounded_to)
    checkpoint = open_checkpoint(path, filter)
    for sentence in checkpoint.skipped:
        warnings.warn(sentence, stacklevel=3)
    return checkpoint.map(
        lambda file, name: _to_device(round_tensor(file, name, rounded_to, widen=True)[1])
    )


def _restructured(tree: Any, like: Any, path: PathLike) -> Any:
    """Returns the leaves of `tree` in the containers of `like`, matched by their dotted names."""
    stored, wanted = named_leaves(tree, is_flyte), named_leaves(like, is_flyte)
    found = dict(stored)
    remedy = "Pass a `like` with the structure of the tree that was saved."
    if len(found) < len(stored):
        raise ValueError(f"Two leaves of {path} have the same dotted name. Load it without `like`.")

    def take(name: str, model: Any) -> Any:
        if is_function(model):
            return model
        if name not in found:
            raise ValueError(f"`like` has the leaf {name!r}, but {path} does not. {remedy}")
        leaf = found.pop(name)
        if (shape := getattr(leaf, "shape", ())) != (expected := getattr(model, "shape", ())):
            raise ValueError(
                f"{name!r} has shape {shape} in {path}, but {expected} in `like`. {remedy}"
            )
        return leaf

    leaves = [take(name, model) for name, model in wanted]
    if found:
        raise ValueError(f"{path} has the leaf {min(found)!r}, but `like` does not. {remedy}")
    return _nnx.shared_like(jax.tree.unflatten(jax.tree.structure(like, is_flyte), leaves), like)


def _load_tree(path: PathLike, filter: Filter, format: Format | None) -> Any:
    def read(unread: Callable[[], Any]) -> Any:
        return _to_device(unread() if format is None else round_leaf(unread(), format))

    with open_tensors(path) as file:
        tree = TreeReader(file).unread_tree()
        arrays = [(name, leaf) for name, leaf in named_leaves(tree) if callable(leaf)]
        chosen = filter.select([name for name, _ in arrays])
        return _fill(tree, read, {leaf for name, leaf in arrays if name not in chosen})


def _fill(node: Any, read: Callable[[Any], Any], left_out: set[Any]) -> Any:
    """Reads the arrays of an unread tree. `jax.tree.map` would sort its dictionaries."""

    def is_left_out(node: Any) -> bool:
        return callable(node) and node in left_out

    if isinstance(node, dict):
        return {key: _fill(x, read, left_out) for key, x in node.items() if not is_left_out(x)}
    if isinstance(node, list | tuple):
        return type(node)([_fill(x, read, left_out) for x in node])
    if is_left_out(node):
        return None
    return read(node) if callable(node) else node


def _to_device(leaf: Any) -> Any:
    def put(array: Any) -> Any:
        if isinstance(array, np.ndarray):
            would_narrow = jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype
            if would_narrow or array.dtype.name.startswith("float6"):  # jax 0.10 cannot place it.
                return array
        return jax.device_put(array)

    return jax.tree.map(put, leaf)
