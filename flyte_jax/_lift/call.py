"""One call of a lifted function: from any arguments to a flat list of views, and back."""

import dataclasses
import gc
import operator
import types
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.tree_util import KeyPath

from flyte_jax._array import FlyteArray, is_flyte
from flyte_jax._lift import changes
from flyte_jax._lift.interpreter import Interpreter
from flyte_jax._lift.outline import Node, Slot, build, outline
from flyte_jax._ops.view import View


class _Outcome(NamedTuple):
    """What tracing shows. It holds no tracer, so that it may outlive the trace.

    Attributes:
      result: The outline of the result. Its slots count the outputs of the trace.
      returned: How many outputs the result has. The others are arrays stored in the arguments.
      arguments: The outline of the arguments afterwards, if the function has changed them. Its
        slots count the inputs, and then the outputs.
    """

    result: Any
    returned: int
    arguments: Node | None = None


@dataclasses.dataclass(frozen=True)
class Call:
    """A function and its arguments.

    Attributes:
      given: The outline of the function, its arguments and its keywords.
      leaves: The flytes and arrays in the outline's slots.
      names: Their names in messages, such as "args[0]['kernel']".
    """

    given: Node
    leaves: list[Any]
    names: list[str]

    @classmethod
    def of(cls, function: Any, args: Any, kwargs: Any, traced: Any) -> Self:
        """Takes out the leaves whose types are among `traced`."""
        leaves, names = [], []

        def take(path: KeyPath, leaf: Any) -> Any:
            if not isinstance(leaf, traced):
                return leaf
            leaves.append(leaf)
            names.append(
                ("function", "args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])
            )
            return Slot(len(leaves) - 1)

        return cls(outline((function, args, kwargs), take, lambda x: x, is_flyte), leaves, names)

    def run(self, lift: Interpreter, operands: Sequence[View]) -> Any:
        """Returns the result on `operands`, which stand for the leaves, and applies any changes.

        The interpreter of `explain_lift` only records, so it changes no argument.
        """
        outcomes = []

        def flat(*inputs: jax.Array) -> list[jax.Array]:
            outputs, outcome = self._trace(inputs)
            outcomes.append(outcome)
            return outputs

        views = lift.call(flat, operands)
        result, returned, arguments = outcomes[0]
        # A jaxpr's literals are Python numbers.
        arrays = list(map(jnp.asarray, lift.decode(views[:returned], "the function returns it")))

        def fill(new: Slot, old: Slot | None) -> Any:
            if (index := new.index - len(self.leaves)) < 0:
                return self.leaves[new.index]
            if old is None or not is_flyte(self.leaves[old.index]):
                return arrays[index] if index < returned else jnp.asarray(views[index].array())
            if views[index].is_flyte:  # Its elements have at most moved, so nothing needs rounding.
                return views[index].materialised().stored
            if index >= returned:
                raise ValueError(_not_returned(self.names[old.index]))
            return self.leaves[old.index]

        if arguments and not lift.recorder:
            changes.write_back(arguments, self.given, fill)
        return build(result, arrays, {})

    def _trace(self, inputs: Sequence[jax.Array]) -> tuple[list[jax.Array], _Outcome]:
        """Calls the function on a copy of the arguments, and returns the arrays that it made."""
        copies: dict[Node, Any] = {}
        copy = build(self.given, inputs, copies)
        leaves, structure = jax.tree.flatten(copy)
        result = _call(*copy)

        passed = set(map(id, leaves))
        outputs: list[jax.Array] = []
        slots = {id(x): Slot(i) for i, x in enumerate(inputs)}

        def output(_: KeyPath, leaf: Any) -> Any:
            if not isinstance(leaf, jax.Array):
                return leaf if id(leaf) in passed else _without_tracers(leaf)
            slots.setdefault(id(leaf), Slot(len(inputs) + len(outputs)))
            outputs.append(leaf)
            return Slot(len(outputs) - 1)

        def stored(path: KeyPath, leaf: Any) -> Any:
            part = slots.get(id(leaf)) or output(path, leaf)
            return slots.get(id(leaf), part)

        outcome = _Outcome(outline(result, output), len(outputs))
        new_leaves, new_structure = jax.tree.flatten(copy)
        if operator.eq(new_structure, structure) and all(map(operator.is_, new_leaves, leaves)):
            return outputs, outcome
        origins = {id(container): node for node, container in copies.items()}
        arguments = outline(copy, stored, lambda container: origins.get(id(container)))
        return outputs, outcome._replace(arguments=arguments)


def _call(function: Any, args: Any, kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except (TypeError, ValueError) as error:
        if FlyteArray.__name__ in str(error):
            error.add_note(
                "In fj.lift, the flytes among the arguments are ordinary arrays, and need no "
                "fj.decode. A flyte that the function closes over is not lifted: pass it in."
            )
        raise


def _without_tracers(leaf: Any) -> Any:
    """Returns a leaf that leaves the trace as it is, or raises if it would take a tracer along."""
    unvisited, seen = [leaf], set()
    while unvisited:
        x = unvisited.pop()
        if isinstance(x, jax.core.Tracer):
            raise TypeError(
                f"The lifted function puts out a {type(leaf).__name__} that holds traced arrays, "
                "but is not a pytree. Use a tuple or a dict, or register the class with "
                "jax.tree_util.register_dataclass."
            )
        if id(x) not in seen and not isinstance(x, type | types.ModuleType | jax.Array):
            seen.add(id(x))
            is_function = isinstance(x, types.FunctionType)  # Its globals are not its own.
            unvisited += [x.__closure__, x.__defaults__] if is_function else gc.get_referents(x)
    return leaf


def _not_returned(name: str) -> str:
    return (
        f"The lifted function changes the flyte {name} in place, and does not return it. Storing "
        "the new values needs a rounding key. Return the changed argument too, and pass that "
        "result to fj.encode_like(new, old, key=key)."
    )
