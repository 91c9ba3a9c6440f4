"""Carries what a lifted function did to its copy of the arguments over to the caller's objects.

`before` is the outline of the caller's arguments, in which a node's source is the caller's object.
`after` is the outline of the copy once the function has run, in which a node's source is the node
of `before` that it was built from, or None if the function made it.
"""

from collections.abc import Callable
from typing import Any

import jax

from flyte_jax import _nnx
from flyte_jax._lift.outline import Node, Slot

# Returns the value for a slot of `after`, given the slot of `before` in that place, or None.
Fill = Callable[[Slot, Slot | None], Any]


def write_back(after: Node, before: Node, fill: Fill) -> None:
    """Makes the caller's objects as `after` describes them. If `fill` raises, none is changed."""
    edits: list[tuple[Node, Any]] = []
    _restore(after, before, fill, {}, edits)
    for node, new in edits:
        _overwrite(node.source, new)


def _restore(part: Any, old: Any, fill: Fill, done: dict[Node, Any], edits: list[Any]) -> Any:
    """Returns what the caller should hold in the place of `part`, where it now holds `old`."""
    if isinstance(part, Slot):
        return fill(part, old if isinstance(old, Slot) else None)
    if not isinstance(part, Node):
        return part
    if part not in done:
        old = part.source or old
        olds = dict(zip(old.keys, old.children, strict=True)) if isinstance(old, Node) else {}
        items = zip(part.keys, part.children, strict=True)
        children = [_restore(x, olds.get(key), fill, done, edits) for key, x in items]
        if part.source is None:
            done[part] = part.structure.unflatten(children)
        else:
            done[part] = old.source
            if not _has_same_children(part, old, fill):
                edits.append((old, part.structure.unflatten(children)))
    return done[part]


def _has_same_children(new: Node, old: Node, fill: Fill) -> bool:
    def is_same(x: Any, y: Any) -> bool:
        if isinstance(x, Slot) and isinstance(y, Slot):
            return fill(x, y) is fill(y, y)
        if isinstance(x, Node) and isinstance(y, Node):  # Flattening may make a new container.
            return x.source is y if x.source else _has_same_children(x, y, fill)
        return x is y

    return new.structure == old.structure and all(map(is_same, new.children, old.children))


def _overwrite(target: Any, new: Any) -> None:
    """Gives `target` the contents of `new`, a container of the same type."""
    if _nnx.is_variable(target):
        target.update_from_state(new)  # It refuses a variable that belongs to an outer trace.
    elif isinstance(target, dict):
        for key in target.keys() - new.keys():
            del target[key]
        target.update(new)
    elif isinstance(target, list):
        target[:] = new
    else:
        # An object may have attributes that flattening leaves out. A copy shows which those are.
        kept = _attributes(target).keys() - _attributes(jax.tree.map(lambda x: x, target)).keys()
        for name in _attributes(target).keys() - _attributes(new).keys() - kept:
            object.__delattr__(target, name)
        for name, value in _attributes(new).items():
            object.__setattr__(target, name, value)


def _attributes(x: Any) -> dict[str, Any]:
    state: Any = object.__getstate__(x)  # With slots, it is a pair of dictionaries.
    parts = state if isinstance(state, tuple) else [state]
    return {name: value for part in parts for name, value in (part or {}).items()}
