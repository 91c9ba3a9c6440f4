"""Any `dot_general` as one `matmul`, on operands that stay as they are stored wherever they can.

Axes are known by labels: those of the result by their positions in it, and the contracted ones by
the numbers after those.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flyte_jax._array import as_matrix, is_flyte
from flyte_jax._ops.view import View
from flyte_jax._product import gram, sharding
from flyte_jax._product.operands import explain, multiply
from pallas_kernels.gemm.problem import Matrix, Precision
from pallas_kernels.gemm.request import Explanation, Request
from pallas_kernels.hardware import Device

Labels = tuple[int, ...]
Symmetry = Literal["symmetric", "hermitian"]

_WIDE = jnp.float64, jnp.complex128


class MatrixLayout(NamedTuple):
    """How a stored operand becomes a batch of matrices.

    Attributes:
      groups: For each axis of that batch, the stored axes that are merged into it.
      transposed: Whether its last two axes are the columns and the rows.
      is_copied: Whether the elements change their order.
    """

    groups: tuple[tuple[int, ...], ...]
    transposed: bool
    is_copied: bool


@dataclasses.dataclass(frozen=True)
class Contraction:
    """A `dot_general` of two views, planned as a `matmul`.

    Attributes:
      sides: The two operands, in the order in which they were given.
      swapped: Whether `matmul` takes them in the other order.
      labels: The axes that the result of `matmul` is split into. Contracted ones are then summed.
      sizes: The length of each label's axis.
      result: The JAX type of the result.
      precision: That of `matmul`.
      symmetry: That of the result, if the second operand is the first or its conjugate.
    """

    sides: tuple[MatrixLayout, MatrixLayout]
    swapped: bool
    labels: Labels
    sizes: tuple[int, ...]
    result: Any
    precision: Precision
    symmetry: Symmetry | None = None

    def run(self, a: View, b: View) -> View:
        kept = [label for label in self.labels if label < self.result.ndim]
        return View(_run(self, a.stored, b.stored)).transpose(np.argsort(kept).tolist())

    def explain(self, a: View, b: View, device: Device | None) -> Explanation:
        x, y, out_dtype, request = _matmul_arguments(self, a.stored, b.stored)
        if self.symmetry:
            return gram.explain(x, out_dtype, request, device)
        explanation = explain(x, y, out_dtype, request, device)
        if request.implementation is None:
            return explanation
        reason = "XLA runs because it reads a matrix-vector product's operands in any order."
        return dataclasses.replace(explanation, reason=reason)


def plan(
    a: View,
    b: View,
    dimension_numbers: lax.DotDimensionNumbers,
    result: Any,
    precision: Precision,
    swapped: bool = False,
) -> Contraction:
    """Plans a valid `lax.dot_general` whose result has the JAX type `result`.

    With `swapped`, the result is stored with the free axes of `a` last.
    """
    views = a, b
    labels = _stored_labels(a, b, dimension_numbers, result.ndim)
    size = {
        label: length
        for view, own in zip(views, labels, strict=True)
        for label, length in zip(own, view.stored.shape, strict=True)
    }
    # The axes that both have are ordered as in the operand that it would cost most to copy.
    w = max((1, 0), key=lambda i: (views[i].is_flyte, views[i].stored.size))
    weight, other = labels[w], labels[1 - w]
    batch = [label for label in weight if label in other and label < result.ndim]
    if views[w].is_flyte:
        leading = _leading_labels(weight, other, batch, size)
        batch = leading + [label for label in batch if label not in leading]
    inner = [label for label in weight if label >= result.ndim and label not in batch]
    free = [[label for label in own if label not in batch + inner] for own in labels]

    left, right = (1, 0) if swapped else (0, 1)
    sides = [_side(labels[i], batch, free[i], inner, size, is_right=i == right) for i in (0, 1)]
    out_labels = (*batch, *free[left], *free[right])
    sizes = tuple(size[label] for label in sorted(size))
    return Contraction((sides[0], sides[1]), swapped, out_labels, sizes, result, precision)


def plan_gram(
    a: View, numbers: lax.DotDimensionNumbers, result: Any, precision: Precision, symmetry: Symmetry
) -> Contraction:
    """Plans the product of `a` with itself, over the axes that `numbers` give for the left."""
    (contracted, _), (batch, _) = numbers
    like_floats = a.holding(jax.tree.leaves(a.stored)[0])  # Its free axes must all become rows.
    both = (contracted, contracted), (batch, batch)
    usual = plan(like_floats, like_floats, both, result, precision)
    return dataclasses.replace(usual, symmetry=symmetry)


def _stored_labels(a: View, b: View, numbers: lax.DotDimensionNumbers, rank: int) -> list[Labels]:
    unused = itertools.count(len(numbers[1][0]))
    labels = []
    for view, contracted, batch in zip((a, b), *numbers, strict=True):
        shared = dict(zip(batch, itertools.count())) | dict(zip(contracted, itertools.count(rank)))
        own = [shared[i] if i in shared else next(unused) for i in range(view.stored.ndim)]
        labels.append(tuple(view.in_stored_order(own)))
    return labels


def _leading_labels(
    weight: Labels, other: Labels, batch: Sequence[int], size: dict[int, int]
) -> list[int]:
    """Returns the axes of a weight that lie before the matrices that it ends in.

    As batch axes of `matmul` they save a copy of a weight such as (heads, inputs, outputs).
    """
    long = [label for label in weight if size[label] != 1]
    runs = [list(run) for _, run in itertools.groupby(long, lambda x: (x in batch, x in other))]
    if len(runs) < 3 or runs[-1][0] in batch or runs[-2][0] in batch:
        return []
    leading = list(itertools.chain(*runs[:-2]))
    # A contracted axis among them leaves partial sums, which must be fewer than the weights.
    is_summed = any(label in other and label not in batch for label in leading)
    depth = math.prod(size[label] for label in runs[-2] + runs[-1] if label in other)
    width = math.prod(size[label] for label in other if label not in weight)
    return [] if is_summed and width > depth else leading


def _side(
    own: Labels,
    batch: list[int],
    free: list[int],
    inner: list[int],
    size: dict[int, int],
    is_right: bool,
) -> MatrixLayout:
    long = [label for label in own if size[label] != 1]
    last = next((label for label in reversed(long) if label not in batch), None)
    k_major = last not in free
    groups = [[label] if label in own else [] for label in batch]
    groups += [free, inner] if k_major else [inner, free]
    is_copied = long != [label for label in itertools.chain(*groups) if size[label] != 1]
    axes = tuple(tuple(map(own.index, group)) for group in groups)
    return MatrixLayout(axes, k_major == is_right, is_copied)


@functools.partial(jax.jit, static_argnums=0)
def _run(contraction: Contraction, a: Any, b: Any) -> jax.Array:
    labels, result = contraction.labels, contraction.result
    names = [result.sharding.spec.partitions[i] if i < result.ndim else None for i in labels]
    shape = [contraction.sizes[label] for label in labels]
    x, y, out_dtype, request = _matmul_arguments(contraction, a, b)
    if contraction.symmetry:
        out = gram.gram(x, contraction.symmetry == "hermitian", out_dtype, request)
    else:
        out = multiply(x, y, out_dtype, request)
    out = reshape(out, shape, result.sharding.mesh, names)
    if summed := [axis for axis, label in enumerate(labels) if label >= result.ndim]:
        out = out.sum(summed)
    return out.astype(result.dtype)


def _matmul_arguments(
    contraction: Contraction, a: Any, b: Any
) -> tuple[Matrix, Matrix, Any, Request]:
    dtype = contraction.result.dtype
    if dtype in _WIDE and a.dtype not in _WIDE and b.dtype not in _WIDE:
        # `matmul` sums in the type of the wider operand.
        a, b = (
            (a, b.astype(dtype))
            if is_flyte(a) and not contraction.symmetry
            else (a.astype(dtype), b)
        )
    x, y = map(_matrices, (a, b), contraction.sides)
    x, y = (y, x) if contraction.swapped else (x, y)
    has_partial_sums = max(contraction.labels, default=-1) >= contraction.result.ndim
    # One token's attention reads its cache once. XLA fuses the transposition into that reading.
    is_fused = 1 in (x.shape[-2], y.shape[-1]) and contraction.sides[b.size > a.size].is_copied
    request = Request(contraction.precision, "xla" if is_fused else None)
    return x, y, None if has_partial_sums else dtype, request


def _matrices(x: Any, side: MatrixLayout) -> Matrix:
    def merge(leaf: jax.Array) -> jax.Array:
        placement = jax.typeof(leaf).sharding
        names = [(e,) if isinstance(e, str) else e or () for e in placement.spec.partitions]
        shape = [math.prod(leaf.shape[axis] for axis in group) for group in side.groups]
        merged = [sum((names[axis] for axis in group), ()) or None for group in side.groups]
        return reshape(lax.transpose(leaf, sum(side.groups, ())), shape, placement.mesh, merged)

    matrix = as_matrix(jax.tree.map(merge, x), "an operand")
    return matrix.mT if side.transposed else matrix


def reshape(x: jax.Array, shape: Sequence[int], mesh: Any, names: Sequence[Any]) -> jax.Array:
    """Reshapes `x`, with each new axis divided over the Explicit axes that `names` has for it."""
    spec = jax.P(*names)
    out_sharding = jax.NamedSharding(mesh, spec) if mesh.explicit_axes else None
    return sharding.place(lax.reshape(x, shape, out_sharding=out_sharding), mesh, spec)
