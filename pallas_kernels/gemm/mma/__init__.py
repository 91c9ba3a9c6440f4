"""The `mma` back end of the product: few rows times a weight, on any GPU from Ampere on."""

import dataclasses

import jax

from pallas_kernels import dispatch
from pallas_kernels.gemm.mma.schedule import Schedule
from pallas_kernels.gemm.problem import Matrix, Problem
from pallas_kernels.gemm.request import (
    Call,
    Explanation,
    GemmBackend,
    kernel_drawback,
    three_pass_obstacle,
)
from pallas_kernels.hardware import Device

_MOST_ROWS = 128  # Beyond it the arithmetic takes longer than reading the weight.


def _swaps(problem: Problem) -> bool:
    """Whether to make the transposed product, so that the larger operand is the one streamed."""
    return problem.n < problem.m


def plan(problem: Problem, device: Device) -> Schedule:
    """Returns the schedule of the product, or of the transposed one if that is what runs."""
    if _swaps(problem):
        problem = dataclasses.replace(problem, m=problem.n, n=problem.m, a=problem.b, b=problem.a)
    return Schedule.of(problem, device)


def _obstacle(call: Call, device: Device) -> str | None:
    m, n = call.problem.m, call.problem.n
    too_large = f"the mma kernel makes at most {_MOST_ROWS} rows or columns, not {m} × {n}"
    return three_pass_obstacle(call, device) or (too_large if min(m, n) > _MOST_ROWS else None)


def _drawback(call: Call, device: Device) -> str | None:
    if call.request.precision == "tensorfloat32" and call.problem.is_plain:
        return "one TF32 pass reads the same bytes"
    return kernel_drawback(call, device)


def _explain(call: Call, device: Device) -> Explanation:
    schedule = plan(call.problem, device)
    scheme, copies = schedule.scheme.name, "TMA" if schedule.by_tma else "cp.async"
    reason = (
        f"It multiplies in {scheme}, with block_m={schedule.block_m}, block_n={schedule.block_n}, "
        f"block_k={schedule.block_k} and split_k={schedule.splits}, through {schedule.stages} "
        f"stages that {copies} fills."
    )
    if not schedule.b_is_aligned:
        reason += f" {'BA'[_swaps(call.problem)]} is not aligned, and cp.async reads it in place."
    return Explanation("mosaic_gpu_mma", reason, smem_bytes=schedule.smem_bytes, scheme=scheme)


def _run(call: Call, device: Device, a: Matrix, b: Matrix) -> jax.Array:
    from pallas_kernels.gemm.mma import kernel  # Here, because Pallas takes a second to import.

    schedule = plan(call.problem, device)
    if _swaps(call.problem):
        return kernel.gemm(b.mT, a.mT, schedule).mT
    return kernel.gemm(a, b, schedule)


MMA = GemmBackend("mosaic_gpu_mma", _run, dispatch.AMPERE, _obstacle, _drawback, explain=_explain)
