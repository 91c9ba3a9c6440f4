"""The rule for `cholesky`, `lu` and `triangular_solve`.

Each becomes a primitive that is lowered to the blocked form. To differentiate, transpose or batch
that primitive is to do so to JAX's own, and to lift the result.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Primitive
from jax.interpreters import ad, batching, mlir

from flyte_jax._lift.equations import Links, is_symbolic, types
from flyte_jax._lift.interpreter import Interpreter
from flyte_jax._linalg import choice
from flyte_jax._ops.view import View
from pallas_kernels import hardware, platforms
from pallas_kernels.gemm.request import Explanation
from pallas_kernels.gemm.schemes.float16_three import ThreePasses


@dataclasses.dataclass(frozen=True)
class _Original:
    """One of JAX's primitives with its parameters, and how it was lifted."""

    primitive: Primitive
    options: tuple[tuple[str, bool], ...]
    lift: Interpreter
    device: hardware.Device
    is_symmetric: bool

    def __call__(self, *operands: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(self.primitive.bind(*operands, **dict(self.options)))

    def blocked(self, *operands: jax.Array) -> list[jax.Array]:
        options = dict(self.options) | ({"is_symmetric": True} if self.is_symmetric else {})
        return jax.tree.leaves(choice.run(self.primitive.name, self.device, *operands, **options))

    def lifted(self, function: Callable[..., Any], *operands: jax.Array) -> list[jax.Array]:
        return [view.array() for view in self.lift.call(function, list(map(View, operands)))]


def factorise(
    lift: Interpreter, equation: JaxprEqn, operands: list[View], links: Links
) -> list[View]:
    name = equation.primitive.name
    device = (lift.recorder and lift.recorder.device) or hardware.target(operands)
    given = types(equation.invars)
    if objection := (
        "its shape is symbolic" if is_symbolic(given) else choice.objection(name, given, device)
    ):
        return lift.run_decoded(
            equation, operands, why=f"It is left as it is, because {objection}."
        )
    arrays = lift.decode(operands, f"{name} reads it")
    if lift.recorder:
        reason = f"It is a blocked {name}, whose products run on the kernels."
        how = Explanation("mosaic_gpu", reason, scheme=ThreePasses.name, fallback=f"XLA's {name}")
        lift.recorder.multiplied(equation, list(map(View, arrays)), "highest", how)
    plain = dataclasses.replace(lift, recorder=None)
    is_symmetric = name == "cholesky" and _is_symmetrised(equation.invars[0], links)
    options = tuple(equation.params.items())
    original = _Original(equation.primitive, options, plain, device, is_symmetric)
    return list(map(View, blocked_p.bind(*arrays, original=original)))


def _is_symmetrised(atom: Any, links: Links) -> bool:
    """Says whether it is (x + x.T) / c, as `jnp.linalg.cholesky` makes its operand."""

    def made_by(name: str, atom: Any) -> JaxprEqn | None:
        return source if (source := links.source(atom)) and source.primitive.name == name else None

    mean = made_by("div", atom)
    total = mean and isinstance(mean.invars[1], Literal) and made_by("add", mean.invars[0])
    if not (total and (turned := made_by("transpose", total.invars[1]))):
        return False
    rank = atom.aval.ndim
    swaps_last_axes = turned.params["permutation"] == (*range(rank - 2), rank - 1, rank - 2)
    return swaps_last_axes and turned.invars[0] is total.invars[0]


def _result_types(*operands: Any, original: _Original) -> list[Any]:
    results, _ = original.primitive.abstract_eval(*operands, **dict(original.options))
    return jax.tree.leaves(results)


def _on_its_platform(*operands: jax.Array, original: _Original) -> list[jax.Array]:
    blocked = {original.device.platform: original.blocked}
    return lax.platform_dependent(*operands, default=original, **blocked)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], original: _Original) -> Any:
    moving = {i: x for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)}

    def jvp(*arrays: jax.Array) -> list[jax.Array]:
        given = dict(zip(moving, arrays[len(primals) :], strict=True))
        directions = [given.get(i, zero) for i, zero in enumerate(tangents)]
        rule = ad.primitive_jvps[original.primitive]
        results, changes = rule(arrays[: len(primals)], directions, **dict(original.options))
        return [*jax.tree.leaves(results), jax.tree.leaves(changes)[0]]  # Pivots have no tangent.

    *results, tangent = original.lifted(jvp, *primals, *moving.values())
    return results, [tangent, *(ad.Zero(jax.typeof(x).to_tangent_aval()) for x in results[1:])]


def _transpose(cotangents: Sequence[Any], a: jax.Array, b: Any, original: _Original) -> Any:
    """Only a triangular solve is linear, in `b`. Its transposition solves with `a` transposed."""
    options = tuple((name, value != (name == "transpose_a")) for name, value in original.options)
    transposed = dataclasses.replace(original, options=options)
    return None, *blocked_p.bind(a, ad.instantiate_zeros(cotangents[0]), original=transposed)


def _batch(operands: Sequence[Any], axes: Sequence[int | None], original: _Original) -> Any:
    results = original.lifted(jax.vmap(original, tuple(axes)), *operands)
    return results, [0] * len(results)


blocked_p = Primitive("flyte_blocked")
blocked_p.multiple_results = True
blocked_p.def_impl(functools.partial(platforms.evaluate_by_jit, blocked_p))
blocked_p.def_abstract_eval(_result_types)
mlir.register_lowering(blocked_p, platforms.lower_unvarying(_on_its_platform))
ad.primitive_jvps[blocked_p] = _jvp
ad.primitive_transposes[blocked_p] = _transpose
batching.primitive_batchers[blocked_p] = _batch

RULES = dict.fromkeys(choice.BLOCKED, factorise)
