"""The XLA back end of the product, for the devices and types that the kernels do not serve."""

import functools

import jax
from jax import lax

from pallas_kernels.gemm import cpu, schemes, triangle
from pallas_kernels.gemm.problem import Matrix, Problem
from pallas_kernels.gemm.request import Call, Explanation, GemmBackend
from pallas_kernels.gemm.schemes.base import XlaScheme
from pallas_kernels.gemm.schemes.floats import FloatArithmetic, Tensorfloat32, float_dot
from pallas_kernels.hardware import Device

# An H100's rates in a microsecond. Only their ratios matter, and other cards' are alike.
_HBM_BYTES = 2.8e6
_MULTIPLY_ADDS = {
    "int8": 7.8e8,
    "bfloat16": 3.9e8,
    "float16": 3.9e8,
    "tensorfloat32": 2.1e8,
    "float32": 2.55e7,
}
_FLOAT64_MULTIPLY_ADDS = 3.1e7  # On cards for graphics, it is a 32nd of that at most.
_LAUNCH_MICROSECONDS = 2.5
_FEWEST_OUTPUTS = 2**21  # Of a product that has a tile for every SM.


def estimate(scheme: XlaScheme, problem: Problem, device: Device) -> float:
    """Returns the microseconds that `scheme` takes in XLA, well enough to rank schemes."""
    work = scheme.work(problem)
    float64 = _FLOAT64_MULTIPLY_ADDS / (1 if device.has_fast_float64 else 32)
    rate = _MULTIPLY_ADDS.get(work.arithmetic, float64)
    arithmetic = work.passes * problem.outputs * problem.k / rate
    gemms = max(arithmetic, work.streamed / _HBM_BYTES)
    return gemms + copy_microseconds(work.traffic, work.launches)


def copy_microseconds(traffic: int, launches: int) -> float:
    """Returns the time of kernels that do nothing but move so many bytes."""
    return traffic / _HBM_BYTES + launches * _LAUNCH_MICROSECONDS


def fastest_dot(call: Call, device: Device) -> tuple[XlaScheme, float]:
    """Returns the fastest of XLA's own dots that keeps the precision, and its microseconds."""
    kinds = FloatArithmetic, Tensorfloat32
    dots = [(s, time) for s, time in _estimates(call, device).items() if isinstance(s, kinds)]
    return min(dots, key=lambda dot: dot[1])


def _estimates(call: Call, device: Device) -> dict[XlaScheme, float]:
    precision = "highest" if call.problem.passes_gain_nothing else call.request.precision
    candidates = schemes.within_contract(call.problem, precision, device)
    return {
        scheme: estimate(scheme, call.problem, device)
        for scheme in candidates
        if isinstance(scheme, XlaScheme)
    }


def _fastest_scheme(call: Call, device: Device) -> XlaScheme:
    estimates = _estimates(call, device)
    return min(estimates, key=estimates.__getitem__)


def _explain(call: Call, device: Device) -> Explanation:
    if call.on_mixed_mesh or device.platform == "cpu":
        return Explanation("xla", "", scheme=FloatArithmetic(call.problem.sum_dtype).name)
    reason = schemes.justify(_estimates(call, device))
    return Explanation("xla", reason, scheme=_fastest_scheme(call, device).name)


def _run(call: Call, device: Device, a: Matrix, b: Matrix) -> jax.Array:
    out_dtype = call.problem.out_dtype
    if call.on_mixed_mesh:
        return float_dot(a, b).astype(out_dtype)  # A loop would gather its K.
    scheme = _fastest_scheme(call, device)

    def multiply(a: Matrix, b: Matrix) -> jax.Array:
        return lax.platform_dependent(
            a,
            b,
            cpu=lambda a, b: cpu.gemm(a, b).astype(out_dtype),
            default=lambda a, b: scheme.multiply(a, b, out_dtype).astype(out_dtype),
        )

    if not call.problem.is_gram:
        return multiply(a, b)
    pays = functools.partial(_is_worth_skipping, scheme, device)
    by_halves = functools.partial(triangle.by_halves, multiply, pays)
    is_float64 = isinstance(scheme, FloatArithmetic) and call.problem.is_wide
    if not is_float64 or not pays(triangle.quarter(a)):
        return by_halves(a)
    return lax.platform_dependent(
        a, cuda=lambda a: triangle.by_syrk(a).astype(out_dtype), default=by_halves
    )


def _is_worth_skipping(scheme: XlaScheme, device: Device, quarter: Problem) -> bool:
    """Says whether a quarter of a Gram product takes longer than the copies that leave it out."""
    copied = 2 * quarter.operand_bytes + 8 * quarter.outputs * quarter.sum_dtype.itemsize
    is_longer = estimate(scheme, quarter, device) > 1.5 * copy_microseconds(copied, launches=4)
    return is_longer and quarter.outputs >= _FEWEST_OUTPUTS


XLA = GemmBackend("xla", _run, explain=_explain)
