"""What `explain_lift` returns, and the summary that it prints."""

import collections
import dataclasses
import math
import os
import textwrap
from collections.abc import Iterator, Sequence

from flyte_jax._formats import Format
from pallas_kernels.dispatch import Implementation
from pallas_kernels.gemm.problem import Precision

HIDDEN = "Its work is hidden inside a kernel or another library's primitive."

_SHOWN, _WIDTH = 4, 100  # The entries in each part of a summary, and its columns.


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
      flops: Its floating-point operations, in all steps of any `scan` around it.
    """

    operands: tuple[str, ...]
    weights: tuple[str, ...]
    precision: Precision | None
    implementation: Implementation
    scheme: str
    fallback: str
    reason: str
    source: str
    flops: int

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
        return f"{self.name}, {describe(self.format, self.shape)}: {fate}"


@dataclasses.dataclass(frozen=True)
class Operation:
    """A heavy operation that is no product of the function's own, and that stays as it is.

    Attributes:
      name: Its primitive, such as "cholesky".
      operands: The types and shapes of its first operands.
      reason: Why it stays.
      source: The line of the function's code that it comes from.
      flops: An estimate of its floating-point operations. It is 0 if they are hidden from us.
    """

    name: str
    operands: tuple[str, ...]
    reason: str
    source: str
    flops: int


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """What becomes of a lifted function on a `device`. Printing it gives a summary."""

    device: str
    products: tuple[Product, ...]
    others: tuple[Operation, ...]
    weights: tuple[Weight, ...]

    @property
    def kernel_share(self) -> float:
        """The share of the arithmetic that runs on our kernels. A while loop counts as one step."""
        return self._share(sum(x.flops for x in self.products if x.implementation != "xla"))

    def _share(self, flops: int) -> float:
        total = sum(x.flops for x in self.products) + sum(x.flops for x in self.others)
        return flops / (total or 1)

    def __repr__(self) -> str:
        on_kernels = sum(product.implementation != "xla" for product in self.products)
        lines = [
            f"On {self.device}, {self.kernel_share:.0%} of the arithmetic reaches the kernels"
            + (f", in {on_kernels} of {len(self.products)} products." if self.products else "."),
            *_section("The heaviest operations that do not:", self._left_out()),
            *_section("The largest weights that are decoded or copied whole:", self._copies()),
            "For the whole lists, read the report's products, others and weights.",
        ]
        return "\n".join(lines)

    def _left_out(self) -> list[tuple[str, str]]:
        """Returns a heading and a reason for each kind of operation in XLA, the heaviest first."""
        products = (
            Operation("product", x.operands, x.reason, x.source, x.flops)
            for x in self.products
            if x.implementation == "xla"
        )
        flops: collections.Counter[Operation] = collections.Counter()
        for operation in *products, *self.others:
            flops[dataclasses.replace(operation, flops=0)] += operation.flops
        # What is hidden may be the heaviest of all, so it comes first.
        ranked = sorted(flops.items(), key=lambda item: (item[0].reason != HIDDEN, -item[1]))
        return [
            (
                f"{'?' if x.reason == HIDDEN else f'{self._share(count):.0%}'} {x.name} of "
                f"{' and '.join(x.operands)}{', at ' * bool(x.source)}{os.path.basename(x.source)}",
                x.reason,
            )
            for x, count in ranked
        ]

    def _copies(self) -> list[tuple[str, str]]:
        whole = [w for w in self.weights if (w.decoded or w.copied) and len(w.shape) > 1]
        return [
            (f"{w.name}, {describe(w.format, w.shape)}", f"Because {(w.decoded + w.copied)[0]}.")
            for w in sorted(whole, key=lambda w: -math.prod(w.shape))
        ]


def describe(kind: object, shape: Sequence[int]) -> str:
    """Returns a type such as "flyte24[768,2304]"."""
    return f"{kind}[{','.join(map(str, shape))}]"


def _section(title: str, entries: Sequence[tuple[str, str]]) -> Iterator[str]:
    yield from [title] if entries else []
    for heading, reason in entries[:_SHOWN]:
        yield textwrap.fill(heading, _WIDTH, initial_indent=" " * 2, subsequent_indent=" " * 4)
        yield textwrap.indent(textwrap.fill(reason, _WIDTH - 6, max_lines=2), " " * 6)
    if len(entries) > _SHOWN:
        yield f"  and {len(entries) - _SHOWN} more"
