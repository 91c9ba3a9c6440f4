"""The Hopper back end of the product: which scheme and config it takes."""

from collections.abc import Iterator

import jax

from pallas_kernels import dispatch
from pallas_kernels.gemm import schemes
from pallas_kernels.gemm.hopper import tuning
from pallas_kernels.gemm.hopper.cost import estimate
from pallas_kernels.gemm.hopper.schedule import Schedule, possible_strategies
from pallas_kernels.gemm.problem import Matrix
from pallas_kernels.gemm.request import (
    Call,
    Explanation,
    GemmBackend,
    kernel_drawback,
    kernel_obstacle,
)
from pallas_kernels.gemm.schemes.base import SplitScheme
from pallas_kernels.hardware import Device


def plan(call: Call, device: Device) -> tuple[Schedule, str]:
    """Returns the fastest schedule within the contract, and the reason for it.

    Raises:
      ValueError: The caller gave a config that does not fit.
    """
    problem, request, _ = call
    plans = [
        _plan_scheme(call, scheme, device)
        for scheme in schemes.within_contract(problem, request.precision, device)
        if isinstance(scheme, SplitScheme)
        and request.strategy in (None, *possible_strategies(scheme))
    ]
    if not (fitting := {s.scheme: (s, reason) for s, reason in plans if not s.obstacle}):
        schedule, _ = plans[0]
        raise ValueError(f"{schedule.config} does not fit these operands: {schedule.obstacle}.")
    estimates = {s.scheme: estimate(s, device.cores) for s, _ in fitting.values()}
    schedule, reason = fitting[min(estimates, key=estimates.__getitem__)]
    return schedule, f"{schemes.justify(estimates)} {reason}"


def _plan_scheme(call: Call, scheme: SplitScheme, device: Device) -> tuple[Schedule, str]:
    problem, request, _ = call
    if config := request.config:
        reason = "The caller gave the config."
    elif config := tuning.look_up(problem, scheme, device, request.strategy):
        reason = f"The config is in the table for {device.name}."
    else:
        config = tuning.guess(problem, scheme, device, request.strategy)
        reason = "The config is the heuristic's: no table has this product."
    return Schedule.of(problem, scheme, config), reason


def _explain(call: Call, device: Device) -> Explanation:
    schedule, reason = plan(call, device)
    reason = " ".join([reason, *_describe_unaligned(schedule)])
    config, scheme = schedule.config, schedule.scheme.name
    return Explanation("mosaic_gpu", reason, config.strategy, config, schedule.smem_bytes, scheme)


def _describe_unaligned(schedule: Schedule) -> Iterator[str]:
    """Yields a sentence for each operand that TMA cannot copy as it is, unless it is packed."""
    for side, pads in zip((schedule.left, schedule.right), schedule.pads, strict=True):
        if side.unaligned:
            yield f"{'AB'[side.index]} is not aligned, and cp.async reads it in place."
        elif pads and not side.packs:
            yield f"{'AB'[side.index]} is padded on every call."


def _run(call: Call, device: Device, a: Matrix, b: Matrix) -> jax.Array:
    from pallas_kernels.gemm.hopper import kernel  # Here, because Pallas takes a second to import.

    return kernel.gemm(a, b, plan(call, device)[0], device.cores)


HOPPER = GemmBackend(
    "mosaic_gpu", _run, dispatch.HOPPER, kernel_obstacle, kernel_drawback, explain=_explain
)
