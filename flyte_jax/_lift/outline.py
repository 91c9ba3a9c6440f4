"""A pytree with its arrays taken out, so that it can be built again around other arrays.

A treedef would not do. An outline knows which object each node came from, and a node that the tree
holds in two places, such as a tied NNX `Param`, is one node.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.tree_util import KeyPath


@dataclasses.dataclass(frozen=True)
class Slot:
    """The place of an array, which is the one at `index` in a list that is kept apart."""

    index: int


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """One container of a pytree.

    Attributes:
      structure: The treedef of this level alone.
      keys: The key of each child.
      children: Each is a `Node`, a `Slot`, or a leaf that is not an array.
      source: What `outline` was told to remember of the container.
    """

    structure: Any
    keys: tuple[Any, ...]
    children: tuple[Any, ...]
    source: Any


def outline(
    tree: Any,
    take: Callable[[KeyPath, Any], Any],
    remember: Callable[[Any], Any] = lambda _: None,
    is_leaf: Callable[[Any], bool] = lambda _: False,
) -> Any:
    """Returns the outline of `tree`.

    Args:
      tree: A pytree.
      take: `take(path, leaf)` returns what stands for a leaf: a `Slot`, or the leaf itself.
      remember: Returns the `source` of a node, given its container.
      is_leaf: Says whether a container counts as a leaf.
    """
    seen: dict[int, tuple[Node, Any]] = {}  # Holding a container keeps its id from being reused.

    # It is given itself, since a closure that named itself would keep `tree` until a collection.
    def visit(again: Any, path: KeyPath, x: Any) -> Any:
        if is_leaf(x) or jax.tree_util.all_leaves([x]):
            return take(path, x)
        if id(x) not in seen:
            items, structure = jax.tree.flatten_with_path(x, is_leaf=lambda child: child is not x)
            keys = tuple(key for (key,), _ in items)
            children = tuple(again(again, path + key, child) for key, child in items)
            seen[id(x)] = Node(structure, keys, children, remember(x)), x
        return seen[id(x)][0]

    return visit(visit, (), tree)


def build(part: Any, arrays: Sequence[Any], built: dict[Node, Any]) -> Any:
    """Returns a new pytree with `arrays` in its slots, and notes each container in `built`."""
    if isinstance(part, Slot):
        return arrays[part.index]
    if not isinstance(part, Node):
        return part
    if part not in built:
        built[part] = part.structure.unflatten([build(x, arrays, built) for x in part.children])
    return built[part]
