"""Collects the report of `explain_lift` while the interpreter runs."""

import collections
import contextlib
from collections.abc import Iterator, Mapping, Sequence

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from flyte_jax._array import FlyteArray
from flyte_jax._lift import arithmetic
from flyte_jax._lift.equations import types
from flyte_jax._lift.report import HIDDEN, Operation, Product, Report, Weight, describe
from flyte_jax._ops.view import View
from pallas_kernels.gemm.problem import Precision
from pallas_kernels.gemm.request import Explanation
from pallas_kernels.hardware import Device


class Recorder:
    """Collects what the interpreter does. `device` is one that the caller has named."""

    def __init__(self, device: Device | None) -> None:
        self.device = device
        self._trips, self._line = 1, ""
        self._others: list[Operation] = []
        self._products: list[Product] = []
        self._decoded: dict[str, list[str]] = collections.defaultdict(list)
        self._copied: dict[str, list[str]] = collections.defaultdict(list)

    def multiplied(
        self,
        equation: JaxprEqn,
        operands: Sequence[View],
        precision: Precision | None,
        how: Explanation,
    ) -> None:
        described = tuple(
            describe(x.stored.format if x.is_flyte else x.type.dtype, x.type.shape)
            for x in operands
        )
        weights = tuple(name for x in operands if precision for name in x.sources)
        source = self._source(equation)
        flops = self._trips * arithmetic.flops(equation)
        facts = how.implementation, how.scheme, how.fallback, how.reason
        self._products.append(Product(described, weights, precision, *facts, source, flops))

    def left(self, equation: JaxprEqn, reason: str) -> None:
        """Notes the heavy parts of an equation that runs as it is."""
        for part, trips in arithmetic.heavy_parts(equation, self._trips):
            if (name := part.primitive.name) == "dot_general" and part is equation:
                continue  # `multiplied` has it.
            arrays = [x for x in types(part.invars) if getattr(x, "ndim", 0)]
            if not arithmetic.flops(part) and not any(map(arithmetic.is_matrix, arrays)):
                continue  # Such as a check of a flag.
            operands = tuple(describe(x.dtype, x.shape) for x in arrays[:2])
            source, flops = self._source(part), arithmetic.flops(part)
            self._others.append(
                Operation(name, operands, reason if flops else HIDDEN, source, trips * flops)
            )

    @contextlib.contextmanager
    def repeating(self, trips: int) -> Iterator[None]:
        """Counts the arithmetic that is recorded meanwhile so many times."""
        outer, self._trips = self._trips, self._trips * trips
        yield
        self._trips = outer

    @contextlib.contextmanager
    def inside(self, equation: JaxprEqn) -> Iterator[None]:
        """Lends the equation's line to its body, which has none if it is JAX's own code."""
        outer, self._line = self._line, self._source(equation)
        yield
        self._line = outer

    def _source(self, equation: JaxprEqn) -> str:
        return source_info_util.summarize(equation.source_info) or self._line

    def decoded(self, views: Sequence[View], reason: str) -> None:
        for name in _whole_flytes(views):
            self._decoded[name].append(reason)

    def copied(self, views: Sequence[View], reason: str) -> None:
        for name in _whole_flytes(views):
            self._copied[name].append(reason)

    def report(self, flytes: Mapping[str, FlyteArray], device: Device) -> Report:
        def weight(name: str, w: FlyteArray) -> Weight:
            products = sum(name in product.weights for product in self._products)
            decoded, copied = (tuple(dict.fromkeys(x[name])) for x in (self._decoded, self._copied))
            return Weight(name, w.format, w.shape, products, decoded, copied)

        weights = tuple(map(weight, flytes, flytes.values()))
        return Report(device.name, tuple(self._products), tuple(self._others), weights)


def _whole_flytes(views: Sequence[View]) -> Iterator[str]:
    return (name for x in views if x.is_flyte and not x.is_part for name in x.sources)
