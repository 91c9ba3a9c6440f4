"""What `explain_lift` returns, and how it is collected."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from flyte_jax._array import FlyteArray
from flyte_jax._formats import Format
from flyte_jax._ops.view import View
from pallas_kernels.dispatch import Implementation
from pallas_kernels.gemm.problem import Precision
from pallas_kernels.gemm.request import Explanation


@dataclasses.dataclass(frozen=True)
class Product:
    """One product of a lifted function. One in a loop is listed once.

    Attributes:
      operands: The format or type, and the shape, of each operand, as in "flyte24[768,2304]".
      weights: The names of the flytes that it reads without decoding them first.
      precision: That of `fj.matmul`, or None if the product is left as it is.
      implementation: The back end that runs it.
      scheme: How that multiplies.
      fallback: The scheme that runs instead if the guard refuses the data. Empty with no guard.
      reason: Why.
      source: The line of the function's code that it comes from.
    """

    operands: tuple[str, ...]
    weights: tuple[str, ...]
    precision: Precision | None
    implementation: Implementation
    scheme: str
    fallback: str
    reason: str
    source: str

    def __str__(self) -> str:
        how = ", ".join(filter(None, (self.implementation, self.precision, self.scheme)))
        return f"{' by '.join(self.operands)}: {how}. {self.reason}"


@dataclasses.dataclass(frozen=True)
class Weight:
    """One flyte among the arguments of a lifted function.

    Attributes:
      name: Its path, as in "args[0]['kernel']".
      format: Its format.
      shape: Its shape.
      products: How many products read it as a flyte.
      decoded: Why it is decoded whole. Empty if it never is, or only rows or slices of it are.
      copied: Why its planes are copied whole. Empty if they never are.
    """

    name: str
    format: Format
    shape: tuple[int, ...]
    products: int
    decoded: tuple[str, ...]
    copied: tuple[str, ...]

    def __str__(self) -> str:
        fates = [f"read by {self.products} product{'s' * (self.products > 1)}"] * bool(
            self.products
        )
        for verb, reasons in (("decoded whole", self.decoded), ("copied", self.copied)):
            fates += [f"{verb} because {', '.join(reasons)}"] * bool(reasons)
        fate = "; ".join(fates) or "never decoded whole"
        return f"{self.name}, {_describe(self.format, self.shape)}: {fate}"


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """The `products` of a lifted function in their order, and its `weights`. Print it."""

    products: tuple[Product, ...]
    weights: tuple[Weight, ...]

    def __repr__(self) -> str:
        counts = collections.Counter(map(str, self.products))
        products = [f"  {count} of {product}" for product, count in counts.items()]
        return "\n".join(["Products:", *products, "Weights:", *(f"  {x}" for x in self.weights)])


class Recorder:
    """Collects what the interpreter does."""

    def __init__(self) -> None:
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
            _describe(x.stored.format if x.is_flyte else x.type.dtype, x.type.shape)
            for x in operands
        )
        weights = tuple(name for x in operands if precision for name in x.sources)
        source = source_info_util.summarize(equation.source_info)
        facts = how.implementation, how.scheme, how.fallback, how.reason
        self._products.append(Product(described, weights, precision, *facts, source))

    def decoded(self, views: Sequence[View], reason: str) -> None:
        for name in _whole_flytes(views):
            self._decoded[name].append(reason)

    def copied(self, views: Sequence[View], reason: str) -> None:
        for name in _whole_flytes(views):
            self._copied[name].append(reason)

    def report(self, flytes: Mapping[str, FlyteArray]) -> Report:
        def weight(name: str, w: FlyteArray) -> Weight:
            products = sum(name in product.weights for product in self._products)
            decoded, copied = (tuple(dict.fromkeys(x[name])) for x in (self._decoded, self._copied))
            return Weight(name, w.format, w.shape, products, decoded, copied)

        return Report(tuple(self._products), tuple(map(weight, flytes, flytes.values())))


def _whole_flytes(views: Sequence[View]) -> Iterator[str]:
    return (name for x in views if x.is_flyte and not x.is_part for name in x.sources)


def _describe(kind: object, shape: Sequence[int]) -> str:
    return f"{kind}[{','.join(map(str, shape))}]"
