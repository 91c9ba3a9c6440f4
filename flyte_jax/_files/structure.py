"""A tree's containers and Python scalars as JSON, and back. The caller deals with its arrays.

Only dictionaries, lists and tuples keep their types. Any other pytree, such as a named tuple, is
stored as a dictionary of its children. It could only come back by importing what the file names,
and a file must never choose the code that runs.
"""

import json
import reprlib
from collections.abc import Callable, Iterable
from typing import Any

import jax

from flyte_jax._array import is_flyte
from flyte_jax._files.names import dotted_name
from flyte_jax._files.tensor_file import CorruptError

Keys = tuple[str | int, ...]

MAX_DEPTH = 100


def to_json(tree: Any, leaf_to_json: Callable[[Any, Keys], Any], keys: Keys = ()) -> Any:
    if len(keys) > MAX_DEPTH:
        raise ValueError(
            f"Cannot save {place(keys[:3])}: it contains itself, or is nested more than "
            f"{MAX_DEPTH} deep. Flatten it."
        )

    def child(key: str | int) -> Any:
        return to_json(tree[key], leaf_to_json, (*keys, key))

    if tree is None or type(tree) in (bool, int):
        return tree
    if type(tree) is str:
        return _text(tree, keys)
    if type(tree) is float:
        return {"float": repr(tree)}  # JSON has no NaN or infinity.
    if type(tree) in (list, tuple):
        return {type(tree).__name__: [child(i) for i in range(len(tree))]}
    if type(tree) is dict:
        if not _are_keys(tree):
            raise TypeError(
                f"Cannot save {place(keys)}, whose keys are {reprlib.repr(list(tree))}. Make them "
                "all str or all int."
            )
        return {"dict": [[_text(key, keys), child(key)] for key in tree]}
    if is_flyte(tree) or jax.tree_util.all_leaves([tree]):
        return leaf_to_json(tree, keys)
    return to_json(_children(tree, keys), leaf_to_json, keys)


def is_function(leaf: Any) -> bool:
    """Says whether a leaf is code, such as the activation of an Equinox layer."""
    return callable(leaf) and jax.tree_util.all_leaves([leaf])


def _children(node: Any, keys: Keys) -> dict[str, Any]:
    """Returns the children of a pytree by name. Its functions are left for `like` to supply."""
    items = jax.tree.leaves_with_path(node, is_leaf=lambda child: child is not node)
    children = {dotted_name(path): None if is_function(x) else x for path, x in items}
    if len(children) < len(items):
        raise ValueError(f"Cannot save {place(keys)}: two of its keys print alike. Rename one.")
    return children


def from_json(node: Any, leaf_from_json: Callable[[Any], Any], depth: int = 0) -> Any:
    if depth > MAX_DEPTH:
        raise CorruptError(f"its tree is nested more than {MAX_DEPTH} deep")

    def child(node: Any) -> Any:
        return from_json(node, leaf_from_json, depth + 1)

    match node:
        case None | bool() | int() | str():
            return node
        case {"float": str(text)} if _is_float(text):
            return float(text)
        case {"list": list(items)}:
            return list(map(child, items))
        case {"tuple": list(items)}:
            return tuple(map(child, items))
        case {"dict": list(items)} if _are_items(items):
            return {key: child(value) for key, value in items}
    return leaf_from_json(node)


def place(keys: Keys) -> str:
    return "tree" + "".join(f"[{key!r}]" for key in keys)


def _are_keys(keys: Iterable[Any]) -> bool:
    return set(map(type, keys)) in (set(), {str}, {int})  # JAX cannot sort a mixture.


def _are_items(items: list[Any]) -> bool:
    keys = [item[0] for item in items if type(item) is list and len(item) == 2]
    return _are_keys(keys) and len(set(keys)) == len(items)


def _is_float(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _text(text: str | int, keys: Keys) -> str | int:
    if json.loads(json.dumps(text)) != text:
        raise ValueError(
            f"Cannot save {text!a} in {place(keys)}: JSON would merge its two surrogates. Write "
            "them as the one character that they stand for."
        )
    return text
