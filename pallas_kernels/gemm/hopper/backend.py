"""The Hopper back end of the product: which scheme and config it takes."""

from collections.abc import Iterator
from typing import NamedTuple

import jax

from pallas_kernels import dispatch
from pallas_kernels.gemm import schemes
from pallas_kernels.gemm.hopper import tuning
from pallas_kernels.gemm.hopper.cost import estimate
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.problem import Matrix, Problem
from pallas_kernels.gemm.request import (
    Call,
    Explanation,
    GemmBackend,
    Request,
    kernel_drawback,
    kernel_obstacle,
)
from pallas_kernels.gemm.schemes.base import SplitScheme
from pallas_kernels.hardware import Device


class Plan(NamedTuple):
    """The schedule that runs, and a few sentences on why."""

    schedule: Schedule
    reason: str


def schemes_for(problem: Problem, request: Request, device: Device) -> list[SplitScheme]:
    """Returns the kernel's schemes that keep the precision and can run the named strategy."""
    return [
        scheme
        for scheme in schemes.within_contract(problem, request.precision, device)
        if isinstance(scheme, SplitScheme) and request.strategy in (None, *scheme.packer.strategies)
    ]


def plan(call: Call, device: Device) -> Plan:
    """Returns the fastest schedule within the contract.

    Raises:
      ValueError: The caller gave a config that does not fit.
    """
    plans = [_plan_scheme(call, s, device) for s in schemes_for(call.problem, call.request, device)]
    if not (fitting := {s.scheme: (s, reason) for s, reason in plans if not s.obstacle}):
        schedule, _ = plans[0]
        raise ValueError(f"{schedule.config} does not fit these operands: {schedule.obstacle}.")
    estimates = {s.scheme: estimate(s, device.cores) for s, _ in fitting.values()}
    schedule, reason = fitting[min(estimates, key=estimates.__getitem__)]
    return Plan(schedule, f"{schemes.justify(estimates)} {reason}")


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
    return Explanation(
        "mosaic_gpu", reason, config.strategy, config, schedule.storage.smem_bytes, scheme
    )


def _describe_unaligned(schedule: Schedule) -> Iterator[str]:
    """Yields a sentence for each operand that TMA cannot copy as it is, unless it is packed."""
    for route, pads in zip((schedule.left, schedule.right), schedule.storage.pads, strict=True):
        if route.unaligned:
            yield f"{'AB'[route.index]} is not aligned, and cp.async reads it in place."
        elif pads and not route.packs:
            yield f"{'AB'[route.index]} is padded on every call."


def _run(call: Call, device: Device, a: Matrix, b: Matrix) -> jax.Array:
    from pallas_kernels.gemm.hopper import kernel  # Here, because Pallas takes a second to import.

    return kernel.gemm(a, b, plan(call, device)[0], device.cores)


HOPPER = GemmBackend(
    "mosaic_gpu", _run, dispatch.HOPPER, kernel_obstacle, kernel_drawback, explain=_explain
)
