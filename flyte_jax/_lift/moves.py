"""The rules for equations that only move elements: a flyte's planes move, and it stays a flyte."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from flyte_jax._array import FlyteArray
from flyte_jax._formats import Format
from flyte_jax._lift.equations import bind, types
from flyte_jax._lift.interpreter import Interpreter
from flyte_jax._ops.contraction import reshape
from flyte_jax._ops.view import View
from pallas_kernels import hardware
from pallas_kernels.bits import bitcast

_Bind = Callable[[JaxprEqn, Sequence[Any]], list[jax.Array]]


def _transpose(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    return [operands[0].transpose(equation.params["permutation"])]


def _cast(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    (view,), (result,) = operands, types(equation.outvars)
    if result == view.type:
        return operands
    if result == view.type.update(dtype=jnp.dtype(jnp.bfloat16)) and view.type.dtype == jnp.float32:
        return [view.holding(view.stored.astype(jnp.bfloat16))]
    return lift.run_decoded(equation, operands, f"it is cast to {result.dtype}")


def _identity(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    """For primitives that treat all axes alike, so that a transposition can go on waiting."""
    return [jax.tree.map(lambda leaf: bind(equation, [leaf])[0], operands[0])]


def _barrier(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    return lax.optimization_barrier(operands)


def _device_put(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    def put(i: int, leaf: jax.Array) -> jax.Array:
        own = {name: per_operand[i : i + 1] for name, per_operand in equation.params.items()}
        return bind(equation, [leaf], **own)[0]

    views = _materialise(lift, equation, operands)
    return [jax.tree.map(functools.partial(put, i), view) for i, view in enumerate(views)]


def _reshape(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    """For primitives that may keep the elements in C order. Those need no copy of a view."""
    view, (result,) = operands[0], types(equation.outvars)
    axes = equation.params.get("broadcast_dimensions", ())
    if equation.primitive.name == "reshape":
        axes = equation.params["dimensions"] or ()
    if list(axes) != sorted(axes) or result.size != view.stored.size or result.size == 0:
        return _move(lift, equation, operands)
    if not view.order:
        return _identity(lift, equation, operands)
    if (order := _stored_order_after_reshape(view, result.shape)) is None:
        return _move(lift, equation, operands)
    shape, names = ([x[i] for i in order] for x in (result.shape, result.sharding.spec.partitions))
    stored = jax.tree.map(lambda x: reshape(x, shape, result.sharding.mesh, names), view.stored)
    reshaped = dataclasses.replace(view, stored=stored, order=())
    return [reshaped.transpose(np.argsort(order).tolist())]


def _stored_order_after_reshape(view: View, shape: Sequence[int]) -> list[int] | None:
    """Returns the axes of `shape` from the slowest in memory, or None if they have no strides."""
    stored = view.stored.shape
    runs: list[tuple[int, int]] = []  # The length and stride of evenly spaced elements, last first.
    for axis in reversed(view.axes):
        length, stride = stored[axis], math.prod(stored[axis + 1 :])
        if runs and math.prod(runs[-1]) == stride:
            runs[-1] = runs[-1][0] * length, runs[-1][1]
        elif length > 1:
            runs.append((length, stride))
    strides = {}
    for axis in reversed([axis for axis, length in enumerate(shape) if length > 1]):
        length, strides[axis] = runs.pop(0)
        if length % shape[axis]:
            return None
        if length > shape[axis]:
            runs.insert(0, (length // shape[axis], strides[axis] * shape[axis]))
    # Axes of length 1 go first, where a product takes them as its batch.
    return sorted(range(len(shape)), key=lambda axis: -strides.get(axis, math.inf))


def _gather(lift: Interpreter, equation: JaxprEqn, operands: list[View]) -> list[View]:
    mode, fill = equation.params["mode"], equation.params["fill_value"]
    if mode in (lax.GatherScatterMode.CLIP, lax.GatherScatterMode.PROMISE_IN_BOUNDS):
        return _move(lift, equation, operands)
    fills = _fill_of_planes(operands[0].stored.format, fill)
    if mode != lax.GatherScatterMode.FILL_OR_DROP or fills is None:
        return lift.run_decoded(equation, operands, f"gather fills with {fill}, not NaN or 0")
    per_leaf = [functools.partial(_gather_or_fill, fill=fill) for fill in fills]
    return _move(lift, equation, operands, per_leaf=per_leaf)


def _gather_or_fill(equation: JaxprEqn, operands: Sequence[Any], fill: Any) -> list[jax.Array]:
    """Runs a gather on one leaf, with `fill` for the indices that are out of bounds."""
    leaf, indices = operands
    # With AVX512-BF16, jax 0.11 flushes bfloat16 subnormals where it selects the fill, and a zero
    # above a negative low byte decodes to NaN. The barrier keeps the selection among integers.
    may_flush = jax.__version_info__[:2] == (0, 11) and hardware.target(leaf).platform == "cpu"
    if not (may_flush and leaf.dtype == jnp.bfloat16):
        return bind(equation, operands, fill_value=fill)
    fill_bits = np.array(fill, jnp.bfloat16).view(np.uint16).item()
    (gathered,) = bind(equation, [bitcast(leaf, jnp.uint16), indices], fill_value=fill_bits)
    return [bitcast(lax.optimization_barrier(gathered), jnp.bfloat16)]


def _fill_of_planes(format: Format, fill: Any) -> list[Any] | None:
    """Returns what each plane holds for NaN or 0, and then 0 for the tap."""
    zeros = [0] * len(format.plane_dtypes)
    if fill is None or np.isnan(fill):
        return [np.nan if format.dtype == jnp.float32 else 0x7FF80000, *zeros]
    return [0, *zeros] if fill == 0 and not np.signbit(fill) else None


def _move(
    lift: Interpreter,
    equation: JaxprEqn,
    operands: list[View],
    moved: slice = slice(1),
    per_leaf: Sequence[_Bind] = (),
) -> list[View]:
    """Runs `equation` on each leaf of the `moved` operands. The others are indices.

    `per_leaf` holds a function for each leaf, to run it in place of `bind`.
    """
    name, views = equation.primitive.name, operands[moved]
    formats = {view.stored.format if view.is_flyte else None for view in views}
    if len(formats) > 1 or (format := formats.pop()) is None:
        return lift.run_decoded(equation, operands, f"{name} joins it with another type")
    flytes = [view.stored for view in _materialise(lift, equation, views)]
    arrays = [None if view.is_flyte else view.array() for view in operands]

    def move(leaves: Sequence[Any], run: _Bind) -> list[jax.Array]:
        arrays[moved] = leaves
        return run(equation, arrays)

    runs = itertools.chain(per_leaf, itertools.repeat(bind))
    results = zip(*map(move, zip(*_leaves_alike(flytes), strict=True), runs), strict=True)
    sources = tuple(dict.fromkeys(source for view in views for source in view.sources))
    shrinks = sum(x.size for x in types(equation.outvars)) < min(w.size for w in flytes)
    is_part = bool(sources) and (shrinks or name == "gather" or all(x.is_part for x in views))
    count = len(format.plane_dtypes)
    return [View(FlyteArray(format, x[:count], *x[count:]), (), sources, is_part) for x in results]


def _leaves_alike(flytes: Sequence[FlyteArray]) -> list[list[jax.Array]]:
    """Returns the leaves of each flyte, with a tap for every one if any has a tap."""
    leaves = [jax.tree.leaves(w) for w in flytes]
    count, dtype = max(map(len, leaves)), flytes[0].format.dtype
    return [x if len(x) == count else [*x, jnp.zeros_like(x[0], dtype)] for x in leaves]


def _materialise(lift: Interpreter, equation: JaxprEqn, views: Sequence[View]) -> list[View]:
    if lift.recorder and equation.primitive.name not in _SELECTIONS:
        copied = [x for x in views if x.order or equation.primitive.name in _COPIES]
        lift.recorder.copied(copied, f"{equation.primitive.name} moves its planes")
    return [view.materialised() for view in views]


_SELECTIONS = "slice", "dynamic_slice", "gather"
_COPIES = (
    *("split", "unstack", "rev", "tile", "concatenate", "stack", "select_n"),
    *("dynamic_update_slice", "all_gather", "all_gather_invariant", "all_to_all", "ppermute"),
)

RULES = {
    **dict.fromkeys((*_SELECTIONS, *_COPIES, "sharding_constraint", "reshard"), _move),
    **dict.fromkeys(("concatenate", "stack"), functools.partial(_move, moved=slice(None))),
    **dict.fromkeys(("reshape", "squeeze", "broadcast_in_dim"), _reshape),
    **dict.fromkeys(("copy", "name", "pvary", "stop_gradient"), _identity),
    "convert_element_type": _cast,
    "device_put": _device_put,
    "dynamic_update_slice": functools.partial(_move, moved=slice(2)),
    "gather": _gather,
    "optimization_barrier": _barrier,
    "select_n": functools.partial(_move, moved=slice(1, None)),
    "transpose": _transpose,
}
