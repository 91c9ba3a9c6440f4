"""`lift` and `explain_lift`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from flyte_jax._array import FlyteArray, is_flyte, unpack
from flyte_jax._formats import check_x64
from flyte_jax._lift import rules
from flyte_jax._lift.call import Call
from flyte_jax._lift.interpreter import Interpreter
from flyte_jax._lift.recorder import Recorder
from flyte_jax._lift.report import Report
from flyte_jax._ops.view import View
from pallas_kernels import hardware
from pallas_kernels.gemm.problem import Precision
from pallas_kernels.gemm.request import Request


def lift(function: Callable[..., Any], precision: Precision = "high") -> Callable[..., Any]:
    """Returns `function` for arguments that hold flytes, with its products on `fj.matmul`.

    `function` is traced on ordinary floats in the flytes' places, so it may be any JAX code,
    `jax.grad` and optax included. Products then read the flytes as they are stored, and whatever
    else reads one gets its decoded values. It is traced on every call: put `jax.jit` around it.

    Args:
      function: Its arguments and results are pytrees, in which leaves other than flytes and JAX
        arrays pass as they are. It may itself be a pytree that holds flytes, as an Equinox or NNX
        module is.
      precision: That of `fj.matmul`, for products of flytes, real floats and complex numbers. A
        product that names `HIGHEST` takes "highest", and one that names a dot algorithm stays.

    Returns:
      A function with the same arguments and results. A flyte that it was given comes back decoded.
      What it changes in place, such as an NNX module, changes for the caller too. A flyte cannot
      change without a rounding key, so it must return a changed one for `fj.encode_like`, or else
      it raises a ValueError.
    """
    interpreter = Interpreter(rules.apply, _checked(function, precision))

    @functools.wraps(function, updated=())
    def lifted(*args: Any, **kwargs: Any) -> Any:
        call = Call.of(function, args, kwargs, FlyteArray | jax.Array)
        return call.run(interpreter, list(map(_as_view, call.leaves)))

    return lifted


def explain_lift(
    function: Callable[..., Any],
    *args: Any,
    precision: Precision = "high",
    device: str | None = None,
    **kwargs: Any,
) -> Report:
    """Says what `lift(function, precision)(*args, **kwargs)` does, without running it.

    Only shapes, types and placements are read, so the arguments may come from `jax.eval_shape`.
    `device` names a card that need not be here, such as "NVIDIA H100 80GB HBM3".

    Returns:
      A report, which prints as a summary. Its `kernel_share` is the share of the arithmetic that
      reaches the kernels. It lists all `products`, the heavy `others`, and the flyte `weights`.
    """
    recorder = Recorder(None if device is None else hardware.named(device))
    interpreter = Interpreter(rules.apply, _checked(function, precision), recorder)
    call = Call.of(function, args, kwargs, FlyteArray | jax.Array | jax.ShapeDtypeStruct)

    def as_named_view(leaf: Any, name: str) -> View:
        return dataclasses.replace(_as_view(leaf), sources=(name,) if is_flyte(leaf) else ())

    def run(leaves: list[Any]) -> None:
        call.run(interpreter, list(map(as_named_view, leaves, call.names)))

    # Attention chooses its back end while the function is traced.
    with hardware.tracing_for(recorder.device) if recorder.device else contextlib.nullcontext():
        jax.eval_shape(run, call.leaves)
    named = zip(call.names, call.leaves, strict=True)
    flytes = {name: leaf for name, leaf in named if is_flyte(leaf)}
    return recorder.report(flytes, recorder.device or hardware.target(call.leaves))


def _as_view(leaf: Any) -> View:
    view = View.of(leaf)
    if not view.is_flyte:
        return view
    check_x64(leaf.format)
    # Unpacking checks the planes, and tells `fj.grad` that what follows knows them for bit fields.
    return view.holding(FlyteArray(leaf.format, *unpack(view.stored)))


def _checked(function: Any, precision: Precision) -> Precision:
    if not callable(function):
        raise TypeError(f"Expected a function, but got {type(function).__name__}. Pass it first.")
    return Request(precision).precision
