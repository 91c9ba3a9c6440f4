"""Which of a layer's operations are fused, and the choice between those kernels and their twins."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import dispatch, hardware
from pallas_kernels.dispatch import Backend, Implementation
from pallas_kernels.gemm.config import Config
from pallas_kernels.hardware import Device
from pallas_kernels.rowwise.apply import mesh_obstacle
from pallas_kernels.rowwise.rms_norm import residual_rms_norm
from pallas_kernels.rowwise.swiglu import swiglu
from pallas_kernels.rowwise.tiling import Tiling

Layers = Callable[["LayerKernels", jax.Array], jax.Array]


class Fusion(NamedTuple):
    """The setting of each fused operation, from one of its options. None runs its twin."""

    attention: int | None = None  # Its stages.
    swiglu: Config | None = None
    norm: Config | None = None
    qkv: Config | None = None
    mixer: int | None = None  # Its stages.
    tail: bool | None = None
    float32_attention: bool | None = None  # All the others are for bfloat16.

    def covers(self, part: str) -> bool:
        """Says whether a fused kernel does the work of a field: its own, or else the tail."""
        return bool(getattr(self, part) or (self.tail and part in ("swiglu", "norm")))


_UNFUSED = Fusion()


@dataclasses.dataclass(frozen=True)
class LayerPlan:
    """The kernels that a layer launches. It is hashable, and names no device.

    Attributes:
      norm_tiling: Of the row kernel that runs where the norm is not fused.
      swiglu_tiling: The same for SwiGLU.
      implementation: The back end that must run, or None for the fastest that applies.
      fusion: The fused kernels, which run on Hopper alone.
    """

    norm_tiling: Tiling
    swiglu_tiling: Tiling
    implementation: Implementation | None
    fusion: Fusion = _UNFUSED

    def __post_init__(self) -> None:
        dispatch.check_implementation(self.implementation)
        if self.implementation == "mosaic_gpu_mma":
            raise dispatch.cannot_run(self.implementation, "it has a kernel for fj.matmul alone")

    def run(self, layers: Layers, h: jax.Array) -> jax.Array:
        """Returns `layers(kernels, h)`, with the kernels that suit the device of `h`.

        `h` is (batch, positions, hidden). One choice serves all the layers, so the program has one
        branch for each back end, however many operations they hold.
        """
        device = hardware.target(h)
        unfused = Fusion(float32_attention=self.fusion.float32_attention)  # That picks for itself.
        if self.fusion == unfused or h.dtype != jnp.bfloat16 or not h.size:
            return layers(LayerKernels(dataclasses.replace(self, fusion=unfused), device), h)
        problem = _LayerProblem(self, layers, mesh_obstacle(h))
        return dispatch.choose(_BACKENDS, problem, device, self.implementation).run(problem, h)

    def norm(self, x: jax.Array, residual: jax.Array, eps: float) -> jax.Array:
        """Returns `residual_rms_norm(x, residual)`, by the planned row kernel."""
        return residual_rms_norm(
            x, residual, eps=eps, tier=self.norm_tiling, implementation=self.implementation
        )

    def swiglu(self, gate_up: jax.Array) -> jax.Array:
        """Returns `swiglu(gate_up)`, by the planned row kernel."""
        return swiglu(gate_up, tier=self.swiglu_tiling, implementation=self.implementation)


class LayerKernels(NamedTuple):
    """A device, and a plan that fuses only what can run on it. Every operation takes one."""

    plan: LayerPlan
    device: Device


class _LayerProblem(NamedTuple):
    plan: LayerPlan
    layers: Layers
    mesh_obstacle: str | None


def _fused(problem: _LayerProblem, device: Device, h: jax.Array) -> jax.Array:
    return problem.layers(LayerKernels(problem.plan, device), h)


def _twins(problem: _LayerProblem, device: Device, h: jax.Array) -> jax.Array:
    plan = dataclasses.replace(problem.plan, implementation="xla", fusion=_UNFUSED)
    return problem.layers(LayerKernels(plan, device), h)


_BACKENDS = (
    Backend("mosaic_gpu", _fused, dispatch.HOPPER, lambda problem, _: problem.mesh_obstacle),
    Backend("xla", _twins),
)
