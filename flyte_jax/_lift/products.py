"""The rules for products: which go to `matmul`, and at what precision."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from flyte_jax._array import FlyteArray, as_matrix
from flyte_jax._formats import flyte16
from flyte_jax._lift.equations import Links, is_symbolic, types
from flyte_jax._lift.interpreter import Interpreter
from flyte_jax._ops import contraction
from flyte_jax._ops.view import View
from flyte_jax._product import sharding
from flyte_jax._product.operands import explain, multiply
from flyte_jax._product.primitive import product_p
from pallas_kernels.gemm.problem import Matrix
from pallas_kernels.gemm.request import Explanation

_COPIED = "a product needs its axes in another order"


def dot_general(
    lift: Interpreter, equation: JaxprEqn, operands: list[View], links: Links
) -> list[View]:
    # A jaxpr's literals are Python numbers.
    a, b = operands = [x if x.is_flyte else x.holding(jnp.asarray(x.stored)) for x in operands]
    (result,) = types(equation.outvars)
    symmetry = _symmetry(equation, links)
    if obstacle := _obstacle(equation, a.is_flyte or b.is_flyte, is_gram=symmetry is not None):
        if lift.recorder:
            left = Explanation("xla", f"It is left as it is, because {obstacle}.")
            lift.recorder.multiplied(equation, operands, None, left)
        return lift.run_decoded(equation, operands, f"a product reads it, and {obstacle}")

    numbers = equation.params["dimension_numbers"]
    precision = "highest" if _names_highest(equation) else lift.precision
    if symmetry:
        # One pass multiplies float16 values exactly.
        precision = "tensorfloat32" if a.type.dtype == result.dtype == jnp.float16 else precision
        plan, b = contraction.plan_gram(a, numbers, result, precision, symmetry), a
    else:
        plan = contraction.plan(a, b, numbers, result, precision, _is_swapped(equation, links))
    if lift.recorder:
        lift.recorder.multiplied(
            equation, operands, precision, plan.explain(a, b, lift.recorder.device)
        )
        copied = [x for x, side in zip(operands, plan.sides, strict=True) if side.is_copied]
        lift.recorder.copied(copied, _COPIED)
    return [plan.run(a, b)]


def is_needless_cast(equation: JaxprEqn, links: Links) -> bool:
    """Says whether it widens bfloat16 to float32 only for products, which can read the 16 bits."""
    if equation.primitive.name != "convert_element_type":
        return False

    def only_multiplies(reader: JaxprEqn | None) -> bool:
        if reader is None or reader.primitive.name not in ("transpose", "dot_general"):
            return False
        if reader.primitive.name == "dot_general":
            return not _obstacle(reader)
        return all(map(only_multiplies, links.readers[reader.outvars[0]]))

    before, after = types([*equation.invars, *equation.outvars])
    widens = after.dtype == jnp.float32 and after.update(dtype=jnp.dtype(jnp.bfloat16)) == before
    return widens and all(map(only_multiplies, links.readers[equation.outvars[0]]))


def widened(view: View) -> View:
    """Returns bfloat16 values as a flyte16. Its tap adds up the products' gradients in float32."""
    narrow = jnp.asarray(view.stored)
    return view.holding(FlyteArray(flyte16, [narrow], tap=narrow.astype(jnp.float32)))


def _symmetry(equation: JaxprEqn, links: Links) -> contraction.Symmetry | None:
    """Says whether it multiplies a matrix by its own transpose, and if so, by which."""

    def origin(atom: Any, contracted: Sequence[int], batch: Sequence[int]) -> tuple[Any, bool]:
        """Returns the array under any transpositions, its axes by role, and if it is conjugated."""
        free = [axis for axis in range(atom.aval.ndim) if axis not in (*contracted, *batch)]
        roles, is_conjugate = [list(contracted), list(batch), free], False
        while (source := links.source(atom)) and source.primitive.name in ("transpose", "conj"):
            (atom,), order = source.invars, source.params.get("permutation", range(atom.aval.ndim))
            roles = [[order[axis] for axis in axes] for axes in roles]
            is_conjugate ^= source.primitive.name == "conj"
        return (id(atom), roles), is_conjugate

    contracted, batch = equation.params["dimension_numbers"]
    (a, a_conjugate), (b, b_conjugate) = map(origin, equation.invars, contracted, batch)
    left, _ = types(equation.invars)
    rows = (size for axis, size in enumerate(left.shape) if axis not in (*contracted[0], *batch[0]))
    if a != b or is_symbolic([left]) or math.prod(rows) < 2:
        return None
    return "symmetric" if a_conjugate == b_conjugate else "hermitian"


def _obstacle(equation: JaxprEqn, has_flytes: bool = False, is_gram: bool = False) -> str | None:
    """Says why a product does not go to `matmul`, if it does not."""
    a, b, result = involved = types([*equation.invars, *equation.outvars])
    if not all(jnp.issubdtype(x.dtype, jnp.inexact) for x in involved):
        return "it is not of floats"
    if "c" in (a.dtype.kind, b.dtype.kind) and result.dtype.kind != "c":
        return "it drops the imaginary part of its result"
    if not isinstance(equation.params["precision"], tuple | None):
        return "it names a dot algorithm"
    if any(map(_is_partial_sum, involved)):
        return "its sharding is reduced or unreduced"
    if is_symbolic(involved) and _names_highest(equation):
        return "its shape is symbolic"
    if has_flytes:
        return None
    if max(a.dtype.itemsize, b.dtype.itemsize) <= 2 and not is_gram:
        return "neither operand is wider than 16 bits"
    return "its result is weakly typed" if result.weak_type else None


def _names_highest(equation: JaxprEqn) -> bool:
    return lax.Precision.HIGHEST in (equation.params["precision"] or ())


def _is_partial_sum(x: Any) -> bool:
    return any(axes.unreduced or axes.reduced for axes in (x.sharding.spec, x.manual_axis_type))


def _is_swapped(equation: JaxprEqn, links: Links) -> bool:
    """Whether the result is next transposed to end in an axis of the left operand.

    JAX writes a weight's gradient as `(g.T @ x).T`. XLA folds that transposition into its own
    products, but would copy a kernel's result.
    """
    (result,) = equation.outvars
    axes = list(range(types([result])[0].ndim))
    while (reader := links.last_reader(result)) and reader.primitive.name == "transpose":
        (result,), axes = reader.outvars, [axes[axis] for axis in reader.params["permutation"]]
    if axes == sorted(axes):
        return False
    (contracted, _), (batch, _) = equation.params["dimension_numbers"]
    left, _ = types(equation.invars)
    return len(batch) <= axes[-1] < left.ndim - len(contracted)


def _flyte_matmul(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    """The function called `fj.matmul` itself, on what it saw as floats. Its options hold."""
    traced, request = equation.params["tree"].unflatten(operands), equation.params["request"]
    (result,) = types(equation.outvars)
    a, b = (_as_stored(lift, matrix) for matrix in traced)
    if lift.recorder:
        views = [matrix.planes[0] for matrix in traced]
        explanation = explain(a, b, result.dtype, request, lift.recorder.device)
        lift.recorder.multiplied(equation, views, request.precision, explanation)
    out = multiply(a, b, result.dtype, request)
    return [View(sharding.place(out, result.sharding.mesh, result.sharding.spec))]


def _as_stored(lift: Interpreter, traced: Any) -> Matrix:
    """Returns the matrix for one whose leaves are views."""
    if traced.is_flyte:
        return jax.tree.map(View.array, traced, is_leaf=lambda x: isinstance(x, View))
    (view,) = traced.planes
    if view.order not in ((), (1, 0)):
        if lift.recorder:
            lift.recorder.copied([view], _COPIED)
        view = view.materialised()
    matrix = as_matrix(view.stored, "an operand")
    return matrix.mT if traced.transposed != bool(view.order) else matrix


RULES = {product_p.name: _flyte_matmul}
