"""Evaluates a jaxpr that was traced on floats, on views that may hold flytes."""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Literal

from flyte_jax._lift.equations import Links, bind, context_of, opened
from flyte_jax._lift.recorder import Recorder
from flyte_jax._ops.view import View
from pallas_kernels.gemm.problem import Precision

Apply = Callable[["Interpreter", JaxprEqn, list[View], Links], list[View]]


@dataclasses.dataclass(frozen=True)
class Interpreter:
    """What evaluates a jaxpr. A rule calls it again for the body of its equation.

    Attributes:
      apply: Returns the results of one equation.
      precision: The precision of the products.
      recorder: Collects the report of `explain_lift`. Otherwise it is None.
    """

    apply: Apply
    precision: Precision
    recorder: Recorder | None = None

    def call(self, function: Callable[..., Sequence[Any]], operands: Sequence[View]) -> list[View]:
        """Traces `function`, from arrays to a list of arrays, and evaluates it on `operands`."""
        return self.evaluate(jax.make_jaxpr(function)(*(x.type for x in operands)), operands)

    def evaluate(self, closed_jaxpr: Any, operands: Sequence[View]) -> list[View]:
        jaxpr, constants = opened(closed_jaxpr)
        inputs = [*map(View, constants), *operands]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
        links = Links.of(jaxpr)

        def read(atom: Any) -> View:
            return View(atom.val) if isinstance(atom, Literal) else values[atom]

        for equation in jaxpr.eqns:
            noting = self.recorder.inside(equation) if self.recorder else contextlib.nullcontext()
            with context_of(equation), noting:
                results = self.apply(self, equation, list(map(read, equation.invars)), links)
            values.update(zip(equation.outvars, results, strict=True))
            for atom in equation.invars:  # Outside `jit`, this frees the memory.
                if not isinstance(atom, Literal) and links.last_reader(atom) is equation:
                    values.pop(atom, None)
        return list(map(read, jaxpr.outvars))

    def decode(self, views: Sequence[View], reason: str) -> list[Any]:
        """Returns `views` as ordinary arrays. `reason` completes "It is decoded because"."""
        if self.recorder:
            self.recorder.decoded(views, reason)
        return [view.array() for view in views]

    def run_decoded(
        self, equation: JaxprEqn, operands: Sequence[View], reason: str = "", why: str = ""
    ) -> list[View]:
        """Runs `equation` as it is. `reason` is that of `decode`, and `why` says why it stays."""
        name = equation.primitive.name
        if self.recorder:
            self.recorder.left(equation, why or f"lift has no rule for {name}.")
        return list(map(View, bind(equation, self.decode(operands, reason or f"{name} reads it"))))
