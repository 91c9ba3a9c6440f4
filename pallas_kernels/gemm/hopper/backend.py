"""The Hopper back end of the product: its scheme, its config and its guard's fallback."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
from jax import lax

from pallas_kernels import dispatch
from pallas_kernels.gemm import schemes, xla
from pallas_kernels.gemm.hopper import tuning
from pallas_kernels.gemm.hopper.cost import GUARD_MICROSECONDS, estimate
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.problem import Matrix, Problem, product_shape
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

_MARGIN = 1.1  # By which a kernel must beat XLA's dot on plain floats, since estimates are rough.
_TOO_SHORT = 3 * GUARD_MICROSECONDS  # For a product to gain from a guarded scheme.
_SHORTEST = 6  # Microseconds, of any product in the kernels.


class Plan(NamedTuple):
    """The schedule that runs, its estimated microseconds, and a few sentences on why."""

    schedule: Schedule
    microseconds: float
    reason: str


class Fallback(NamedTuple):
    """What runs when a guard refuses the operands: a scheme's name, and its product."""

    name: str
    multiply: Callable[[Matrix, Matrix], jax.Array]


def schemes_for(problem: Problem, request: Request, device: Device) -> list[SplitScheme]:
    """Returns the kernel's schemes that keep the precision and can run the named strategy.

    A named strategy rules out a guard, so that all four strategies can be compared on one scheme.
    """

    def suits(scheme: SplitScheme) -> bool:
        strategy = request.strategy
        return strategy is None or (strategy in scheme.packer.strategies and not scheme.guard)

    candidates = schemes.within_contract(problem, request.precision, device)
    return [scheme for scheme in candidates if isinstance(scheme, SplitScheme) and suits(scheme)]


def plan(call: Call, device: Device, guarded: bool = True) -> Plan:
    """Returns the fastest schedule within the contract. It has a guard only if `guarded` allows.

    Raises:
      ValueError: The caller gave a config that does not fit.
    """
    candidates = schemes_for(call.problem, call.request, device)
    plans = [_plan_scheme(call, scheme, device) for scheme in candidates if not scheme.guard]
    # Planning takes a tenth of a second for each scheme, so it leaves out those that cannot win.
    is_short = any(not s.obstacle and estimate(s, device.cores) < _TOO_SHORT for s, _ in plans)
    if guarded and not is_short:
        plans += [_plan_scheme(call, scheme, device) for scheme in candidates if scheme.guard]
    if not (fitting := {s.scheme: (s, reason) for s, reason in plans if not s.obstacle}):
        schedule, _ = plans[0]
        raise ValueError(f"{schedule.config} does not fit these operands: {schedule.obstacle}.")
    estimates = {s.scheme: estimate(s, device.cores) for s, _ in fitting.values()}
    best = min(estimates, key=estimates.__getitem__)
    schedule, reason = fitting[best]
    return Plan(schedule, estimates[best], f"{schemes.justify(estimates)} {reason}")


def fallback(call: Call, device: Device) -> Fallback:
    """Returns the fastest product that is right on any data. It is a kernel if one was named."""
    without_config = call._replace(request=Request(call.request.precision))
    schedule, microseconds, _ = plan(without_config, device, guarded=False)
    dot, dot_microseconds = xla.fastest_dot(call, device)
    if call.request.named or microseconds < dot_microseconds:
        return Fallback(schedule.scheme.name, functools.partial(multiply, schedule, device))
    dtype = call.problem.out_dtype
    return Fallback(dot.name, lambda a, b: dot.multiply(a, b, dtype).astype(dtype))


def multiply(schedule: Schedule, device: Device, a: Matrix, b: Matrix) -> jax.Array:
    """Returns `a @ b` by a schedule that has no guard."""
    from pallas_kernels.gemm.hopper import kernel  # Here, because Pallas takes a second to import.

    return kernel.gemm(a, b, schedule, device.cores)


def multiply_guarded(
    schedule: Schedule,
    device: Device,
    operands: Sequence[Matrix],
    otherwise: Callable[[], jax.Array],
    finish: Callable[[jax.Array], jax.Array] = lambda product: product,
) -> jax.Array:
    """Returns `finish` of the product if the guard accepts the packed operands, else `otherwise()`.

    The result is flattened.
    """
    from pallas_kernels.gemm.hopper import kernel

    a, b = kernel.pack(operands[0], operands[1], schedule, device.cores)
    guard, of_a, of_b = schedule.scheme.guard, a.evidence, b.evidence
    assert guard is not None and of_a is not None and of_b is not None  # noqa: PT018
    # Flat results have one layout. XLA would pick its own dot's, and copy the kernel's result.
    return lax.cond(
        guard.accepts(of_a, of_b, schedule.problem.k),
        lambda: finish(kernel.gemm(a, b, schedule, device.cores)).ravel(),
        lambda: otherwise().ravel(),
    )


def loses_to_xla(call: Call, device: Device, microseconds: Callable[[], float]) -> str | None:
    """Says so if one of XLA's own dots is about as fast as kernels that take `microseconds()`."""
    dot, limit = xla.fastest_dot(call, device)
    limit *= 1 / _MARGIN if call.problem.is_plain else _MARGIN
    if limit < _SHORTEST or limit < microseconds():
        return f"the kernels would be no faster than {dot.name} at this size"
    return None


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


def describe(chosen: Plan, fallback: str) -> Explanation:
    """Returns the explanation of a plan, with the name of its guard's fallback if it has one."""
    schedule, config = chosen.schedule, chosen.schedule.config
    sentences = [chosen.reason, *_describe_unaligned(schedule)]
    if fallback:
        sentences.append(f"If the guard refuses the data, it multiplies in {fallback}.")
    facts = config.strategy, config, schedule.storage.smem_bytes, schedule.scheme.name, fallback
    return Explanation("mosaic_gpu", " ".join(sentences), *facts)


def _describe_unaligned(schedule: Schedule) -> Iterator[str]:
    """Yields a sentence for each operand that TMA cannot copy as it is, unless it is packed."""
    for route, pads in zip((schedule.left, schedule.right), schedule.storage.pads, strict=True):
        if route.unaligned:
            yield f"{'AB'[route.index]} is not aligned, and cp.async reads it in place."
        elif pads and not route.packs:
            yield f"{'AB'[route.index]} is padded on every call."


def _drawback(call: Call, device: Device) -> str | None:
    if drawback := kernel_drawback(call, device):
        return drawback
    if call.request.precision in ("fast", "high"):  # XLA has no dot at that accuracy.
        return None
    return loses_to_xla(call, device, lambda: plan(call, device).microseconds)


def _explain(call: Call, device: Device) -> Explanation:
    chosen = plan(call, device)
    return describe(chosen, fallback(call, device).name if chosen.schedule.scheme.guard else "")


def _run(call: Call, device: Device, a: Matrix, b: Matrix) -> jax.Array:
    schedule = plan(call, device).schedule
    if not schedule.scheme.guard:
        return multiply(schedule, device, a, b)
    out = multiply_guarded(schedule, device, (a, b), lambda: fallback(call, device).multiply(a, b))
    return out.reshape(product_shape(a, b))


HOPPER = GemmBackend(
    "mosaic_gpu", _run, dispatch.HOPPER, kernel_obstacle, _drawback, explain=_explain
)
