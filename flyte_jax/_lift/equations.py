"""Reading and running the parts of a jaxpr, in the same way on every supported release of JAX."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Self

import jax
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn, Literal


class Links(NamedTuple):
    """How the equations of a jaxpr hang together.

    Attributes:
      sources: The equation that defines each variable, unless it is an input.
      readers: The equations that read each variable, in order. None stands for the outputs.
    """

    sources: dict[Any, JaxprEqn]
    readers: dict[Any, list[JaxprEqn | None]]

    @classmethod
    def of(cls, jaxpr: Any) -> Self:
        readers = collections.defaultdict(list)
        for reader, atoms in [*((x, x.invars) for x in jaxpr.eqns), (None, jaxpr.outvars)]:
            for atom in atoms:
                if not isinstance(atom, Literal):
                    readers[atom].append(reader)
        return cls({var: x for x in jaxpr.eqns for var in x.outvars}, readers)

    def source(self, atom: Any) -> JaxprEqn | None:
        return None if isinstance(atom, Literal) else self.sources.get(atom)

    def last_reader(self, var: Any) -> JaxprEqn | None:
        return (self.readers[var] or [None])[-1]


def bind(equation: JaxprEqn, operands: Sequence[Any], **changed: Any) -> list[Any]:
    """Returns the results of `equation` on `operands`, with any `changed` parameters."""
    primitive = equation.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(equation.params | changed))
    return list(results) if primitive.multiple_results else [results]


@contextlib.contextmanager
def context_of(equation: JaxprEqn) -> Iterator[None]:
    """Restores the mesh, the name scopes and the line of source under which it was traced."""
    source = equation.source_info
    scopes = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=scopes), equation.ctx.manager:
        yield


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Returns a jaxpr and its constants. Before JAX 0.11 some are wrapped in a ClosedJaxpr."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def types(atoms: Sequence[Any]) -> list[Any]:
    return [atom.aval for atom in atoms]


def is_symbolic(array_types: Sequence[Any]) -> bool:
    """Says whether any of them has a size that `jax.export` leaves open."""
    return any(jax.export.is_symbolic_dim(size) for x in array_types for size in x.shape)
