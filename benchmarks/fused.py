"""Times the fused operations in the L tier, in the H tier and in XLA, forward and backward.

python -m benchmarks.fused --shapes=31488x512,16384x4096 --dtypes=bfloat16,float32
"""

import functools
import os
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

import pallas_kernels as pk
from benchmarks import report
from flyte_jax.internal import CompiledCall, checked_error, hopper_gpu, measure_kernels
from pallas_kernels import Tier

_SHAPES = flags.DEFINE_list("shapes", None, "Time these ROWSxCOLUMNS. Default: the HRM's.")
_DTYPES = flags.DEFINE_list("dtypes", "bfloat16", "Time bfloat16, float32, or both.")
_OUT = flags.DEFINE_string("out", None, "Write the results to this JSON file.")

_TOLERANCES = {"bfloat16": 1e-2, "float32": 1e-5}
_ROWS_CHECKED = 64


def _norm(x: jax.Array, residual: jax.Array) -> jax.Array:
    h = x + residual
    return h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 1e-5)


def _swiglu(gate_up: jax.Array) -> jax.Array:
    gate, up = jnp.split(gate_up, 2, -1)
    return jax.nn.silu(gate) * up


class Operation(NamedTuple):
    """Our function, the same in plain JAX, and its shapes in the HRM and in a large model."""

    ours: Callable[..., jax.Array]
    plain: Callable[..., jax.Array]
    inputs: int = 1
    shapes: tuple[str, ...] = ("31488x512", "16384x4096")


_OPERATIONS = {
    "residual_rms_norm": Operation(pk.residual_rms_norm, _norm, inputs=2),
    "swiglu": Operation(pk.swiglu, _swiglu, shapes=("31488x3072", "16384x4096")),
    "softmax": Operation(pk.softmax, jax.nn.softmax),
    "transfer": Operation(pk.transfer, jnp.copy),
}


class RowCase(NamedTuple):
    name: str
    shape: tuple[int, int]
    dtype: str


def _routes(case: RowCase) -> dict[str, Callable[..., jax.Array]]:
    """XLA runs twice, as our twin and as a user would write it. The faster is the baseline."""
    ours, plain, *_ = _OPERATIONS[case.name]

    def in_float32(*inputs: jax.Array) -> jax.Array:
        return plain(*(x.astype(jnp.float32) for x in inputs)).astype(case.dtype)

    kernel = functools.partial(ours, implementation="mosaic_gpu")
    routes: dict[str, Callable[..., jax.Array]] = {
        "l_tier": functools.partial(kernel, tier=Tier.L),
        "h_tier": functools.partial(kernel, tier=Tier.H),
    }
    if case.name == "transfer":
        return routes | {"xla": _copy}
    twin = functools.partial(ours, implementation="xla")
    return routes | {"xla": jax.checkpoint(in_float32), "xla_twin": twin}


def prepare(case: RowCase) -> dict[str, dict[str, CompiledCall]]:
    """Compiles and checks every route in each direction, beside a copy of as many bytes."""
    operation = _OPERATIONS[case.name]
    inputs = [_normal(seed, case.shape, case.dtype) for seed in range(operation.inputs)]
    g = _normal(9, jax.eval_shape(operation.plain, *inputs).shape, case.dtype)
    rows = np.linspace(0, case.shape[0] - 1, _ROWS_CHECKED).astype(np.int32)
    exact = _in_float64(operation.plain, [np.asarray(x)[rows] for x in (*inputs, g)])

    forward, backward = {}, {}
    for route, function in _routes(case).items():
        forward[route] = _call(function, *inputs)
        if case.name != "transfer":  # Whose gradient is the same copy.
            saved = jax.jit(lambda *inputs, f=function: jax.vjp(f, *inputs)[1])(*inputs)
            backward[route] = _call(lambda pull_back, g: pull_back(g)[0], saved, g)

    directions = {"forward": forward, "backward": backward} if backward else {"forward": forward}
    for calls, expected in zip(directions.values(), exact, strict=False):
        for route, call in calls.items():
            checked_error(call()[rows], expected, _TOLERANCES[case.dtype], f"{case} in {route}")
        calls["copy"] = _call(_copy, _normal(0, (_bytes_moved(calls["l_tier"]) // 8,), "float32"))
    return directions


def measure(case: RowCase, directions: dict[str, dict[str, CompiledCall]]) -> Iterator[report.Row]:
    for direction, calls in directions.items():
        times = measure_kernels(calls)
        yield {
            "operation": case.name,
            "direction": direction,
            "shape": "x".join(map(str, case.shape)),
            "dtype": case.dtype,
            **{f"{route}_us": time for route, time in times.items()},
            "l_tier_gb_per_s": _bytes_moved(calls["l_tier"]) / times["l_tier"] / 1e3,
            "l_tier_vs_copy": times["copy"] / times["l_tier"],
            "l_tier_vs_xla": min(times["xla"], times.get("xla_twin", np.inf)) / times["l_tier"],
        }


def _copy(x: jax.Array) -> jax.Array:
    """A copy by a kernel, which the timer sees and XLA cannot remove. It keeps every value."""
    return jnp.maximum(x, jax.lax.optimization_barrier(np.array(-np.inf, x.dtype)))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _normal(seed: int, shape: tuple[int, ...], dtype: str) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, dtype)


def _call(function: Callable[..., jax.Array], *args: Any) -> CompiledCall:
    return CompiledCall(jax.jit(function).lower(*args).compile(), args)


def _bytes_moved(call: CompiledCall) -> int:
    return sum(
        x.size * x.dtype.itemsize for x in jax.tree.leaves((call.args, call.function.out_info))
    )


def _in_float64(plain: Callable[..., jax.Array], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    def both_ways(*arrays: jax.Array) -> tuple[jax.Array, jax.Array]:
        result, pull_back = jax.vjp(plain, *arrays[:-1])
        return result, pull_back(arrays[-1])[0]

    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        return list(map(np.asarray, jax.jit(both_ways)(*(x.astype(np.float64) for x in arrays))))


def _cases() -> Iterator[RowCase]:
    if unknown := set(_DTYPES.value) - set(_TOLERANCES):
        raise ValueError(f"Unknown types {sorted(unknown)}. Choose from {list(_TOLERANCES)}.")
    for name, operation in _OPERATIONS.items():
        for shape in _SHAPES.value or operation.shapes:
            if not (match := re.fullmatch(r"([1-9]\d{0,8})x([1-9]\d{0,8})", shape.strip())):
                raise ValueError(f"{shape!r} is not a shape. Write ROWSxCOLUMNS, as in 31488x512.")
            yield from (RowCase(name, (int(match[1]), int(match[2])), t) for t in _DTYPES.value)


def main(argv: Sequence[str]) -> None:
    with report.one_line_errors(argv, _OUT.value):
        cases = list(_cases())
        hopper_gpu()
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            prepared = list(pool.map(prepare, cases))
        rows = [row for pair in zip(cases, prepared, strict=True) for row in measure(*pair)]
        report.publish(rows, _OUT.value)


if __name__ == "__main__":
    app.run(main)
