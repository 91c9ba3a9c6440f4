"""The one place that picks a back end for an operation, and gives its reason.

An operation lists its back ends, the preferred first and XLA last, and describes its work to them
as a static *problem*. `choose` reads those and the device, and `Choice.run` does what was chosen.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, get_args

import jax
from jax import lax

from pallas_kernels import hardware, platforms
from pallas_kernels.hardware import Device

Implementation = Literal["mosaic_gpu", "mosaic_gpu_mma", "mosaic_tpu", "xla"]
Objection = Callable[[Any, Device], str | None]  # From a problem and a device to a reason, or None.

_MOSAIC_GPU_JAX = (0, 11, 2)


def no_objection(problem: Any, device: Device) -> None:
    return None


@dataclasses.dataclass(frozen=True)
class Target:
    """The devices that a back end's kernels are written for.

    Attributes:
      description: Their name in a message, such as "a Hopper GPU".
      example: One of them. A named kernel is traced for it where none of its platform is at hand,
        so that any machine can lower or interpret the kernel.
      obstacle: Says why a device is not one of them, if it is not.
    """

    description: str
    example: Device
    obstacle: Callable[[Device], str | None]


@dataclasses.dataclass(frozen=True)
class Backend:
    """One way to run an operation.

    Attributes:
      name: What `implementation=` calls it.
      run: `run(problem, device, *arrays)` returns the operation's result.
      target: Its devices. None for XLA, which runs on all.
      obstacle: Says why it cannot run a problem on one of them, if it cannot.
      drawback: Says why it should run only if it is named, if so.
    """

    name: str
    run: Callable[..., Any]
    target: Target | None = None
    obstacle: Objection = no_objection
    drawback: Objection = no_objection


@dataclasses.dataclass(frozen=True)
class Choice:
    """A back end, the device that it was chosen for, and the reason as a sentence.

    `fallback` serves the other platforms, because only lowering shows the platform for certain.
    It is None if the caller named the kernel, or if the back end runs everywhere.
    """

    backend: Backend
    device: Device
    reason: str
    fallback: Backend | None = None

    def run(self, problem: Any, *arrays: Any) -> Any:
        """Returns the result of the operation on `arrays`, which may be pytrees."""
        chosen = functools.partial(self.backend.run, problem, self.device)
        if (target := self.backend.target) is None:
            return chosen(*arrays)
        platform = target.example.platform
        if self.fallback is None:
            message = _refusal(self.backend.name, _wrong_platform(target, "{}"))
            return platforms.only_for(platform, message, chosen, *arrays)
        fallback = functools.partial(self.fallback.run, problem, hardware.OTHER_PLATFORM)
        return lax.platform_dependent(*arrays, default=fallback, **{platform: chosen})

    def check_platform(self, device: Device) -> None:
        """Raises as lowering for `device` would, if the caller named another platform's kernel."""
        if (target := self.backend.target) and target.example.platform != device.platform:
            raise cannot_run(self.backend.name, _wrong_platform(target, device.platform))


def choose(backends: Sequence[Backend], problem: Any, device: Device, named: str | None) -> Choice:
    """Returns the back end that is `named`, or else the first to which nothing objects.

    Raises:
      ValueError: The named back end cannot run this problem, or not on this kind of device.
    """
    *kernels, xla = backends
    if named == xla.name:
        return Choice(xla, device, "The caller named XLA.")
    if named is not None:
        return _named(kernels, problem, device, named)
    objections = []
    # Where none can run, the reasons that matter are those of the device's own platform.
    for backend in [backend for backend in kernels if _is_for(backend, device)] or kernels[:1]:
        objection = _obstacle(backend, problem, device) or backend.drawback(problem, device)
        if not objection:
            return Choice(backend, device, f"{backend.name} is the fastest on {device.name}.", xla)
        objections.append(objection)
    reasons = ", and because ".join(dict.fromkeys(objections))
    return Choice(xla, device, f"XLA runs because {reasons}.")


def check_implementation(implementation: str | None) -> None:
    if implementation not in (*get_args(Implementation), None):
        raise ValueError(f"Unknown {implementation=}. Use one of {get_args(Implementation)}.")


def cannot_run(implementation: str, obstacle: str) -> ValueError:
    return ValueError(_refusal(implementation, obstacle))


def _named(kernels: Sequence[Backend], problem: Any, device: Device, named: str) -> Choice:
    backend = next((backend for backend in kernels if backend.name == named), None)
    if backend is None or backend.target is None:
        raise cannot_run(named, "this operation has no such kernel")
    if not _is_for(backend, device):
        device = backend.target.example
    if obstacle := _obstacle(backend, problem, device):
        raise cannot_run(named, obstacle)
    return Choice(backend, device, f"The caller named {named}.")


def _is_for(backend: Backend, device: Device) -> bool:
    return backend.target is None or backend.target.example.platform == device.platform


def _obstacle(backend: Backend, problem: Any, device: Device) -> str | None:
    of_device = backend.target.obstacle(device) if backend.target else None
    return backend.obstacle(problem, device) or of_device


def _refusal(implementation: str, obstacle: str) -> str:
    return (
        f"{implementation=} cannot run here: {obstacle}. Leave out the implementation and its "
        "options, and the fastest that applies will run."
    )


def _wrong_platform(target: Target, platform: str) -> str:
    return f"the kernels need {target.description}, and this is for {platform}"


def _old_jax() -> str | None:
    if jax.__version_info__ < _MOSAIC_GPU_JAX:
        return f"the kernels need jax 0.11.2 or newer, and this is {jax.__version__}"
    return None


def _foreign(device: Device) -> str | None:
    if device.is_foreign:
        return f"Mosaic compiles for JAX's default device, and {device.name} is unlike it"
    return None


def _not_hopper(device: Device) -> str | None:
    needs = "the wgmma kernels need a Hopper GPU (compute capability 9.0)"
    other = f"{needs}, and this is {device.name}"
    # Neither older nor newer GPUs have `wgmma`.
    return _old_jax() or (other if device.capability != hardware.HOPPER else _foreign(device))


def _before_ampere(device: Device) -> str | None:
    older = f"the mma kernel needs compute capability 8.0 or later, and this is {device.name}"
    return _old_jax() or (older if device.capability < hardware.AMPERE else _foreign(device))


def _not_tpu(device: Device) -> str | None:
    is_tpu = device.platform == "tpu"
    return None if is_tpu else f"the kernels need a TPU, and this is {device.name}"


def untimed(problem: Any, device: Device) -> str:
    """The drawback of every TPU kernel."""
    return "the TPU kernels have never been timed, and run only if they are named"


HOPPER = Target("a Hopper GPU", hardware.H100, _not_hopper)
AMPERE = Target("an NVIDIA GPU from Ampere on", hardware.H100, _before_ampere)
TPU = Target("a TPU", Device("tpu", "TPU"), _not_tpu)
