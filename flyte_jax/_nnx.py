"""Flax NNX's variables, which have an identity: layers that hold the same one share a weight.

Mapping over a pytree loses that. Flax is never imported here: without it, a tree has no variables.
"""

import sys
from typing import Any

import jax

from flyte_jax._array import is_flyte


def is_variable(x: Any, kind: str = "Variable") -> bool:
    """Says whether `x` is an instance of the class of `flax.nnx` with the name `kind`."""
    return isinstance(x, getattr(sys.modules.get("flax.nnx"), kind, ()))


def shared_like(tree: Any, like: Any) -> Any:
    """Returns `tree`, which was mapped from `like`, with one variable wherever `like` has one."""
    first: dict[int, Any] = {}

    def share(old: Any, new: Any) -> Any:
        return first.setdefault(id(old), new) if is_variable(old) else new

    return jax.tree.map(share, like, tree, is_leaf=_is_whole)


def refuse_shared_params(tree: Any) -> None:
    """Raises a ValueError if `tree` holds one `nnx.Param` in two places."""
    first: dict[int, Any] = {}
    for path, leaf in jax.tree.leaves_with_path(tree, _is_whole):
        if is_variable(leaf, "Param") and first.setdefault(id(leaf), path) != path:
            one, other = map(jax.tree_util.keystr, (first[id(leaf)], path))
            raise ValueError(
                f"tree{one} and tree{other} share one nnx.Param, which jax.jit would train as two "
                "weights. To keep it one, call `graphdef, state = nnx.split(model)` and encode the "
                "state. Then call `nnx.merge(graphdef, state)` inside the lifted function."
            )


def _is_whole(x: Any) -> bool:
    return is_variable(x) or is_flyte(x)
