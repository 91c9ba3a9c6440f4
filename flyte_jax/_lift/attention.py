"""The rule for `fj.dot_product_attention` on the kernels: keys and values stay flytes."""

from typing import Any

import jax
from jax.extend.core import JaxprEqn

from flyte_jax._array import as_matrix
from flyte_jax._lift.interpreter import Interpreter
from flyte_jax._ops.view import View
from pallas_kernels.attention import operation
from pallas_kernels.gemm.problem import Matrix
from pallas_kernels.gemm.request import Explanation

_HOW = Explanation("mosaic_gpu", "It is fused attention.", scheme="three bfloat16 passes")


def _attention(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    traced = equation.params["tree"].unflatten(operands)
    query, key, value = traced[0][:3]
    if lift.recorder:
        lift.recorder.multiplied(equation, [query, key.planes[0], value.planes[0]], "high", _HOW)

    def as_stored(x: Any) -> Any:
        if isinstance(x, View):
            return lift.decode([x], "attention reads it")[0]
        if x.is_flyte or not x.planes[0].is_flyte:
            return jax.tree.map(View.array, x, is_leaf=lambda leaf: isinstance(leaf, View))
        return as_matrix(x.planes[0].materialised().stored, "a key or a value")

    stored = jax.tree.map(as_stored, traced, is_leaf=lambda x: isinstance(x, View | Matrix))
    return list(map(View, operation.bind(equation.params["call"], *stored)))


RULES = {operation.attention_p.name: _attention}
