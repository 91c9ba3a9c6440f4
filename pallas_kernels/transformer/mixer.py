"""Token mixing: a gated MLP along the positions, then the residual sum and a norm along them."""

import jax

from pallas_kernels.rowwise.rms_norm import residual_rms_norm
from pallas_kernels.rowwise.swiglu import swiglu
from pallas_kernels.transformer.needs import LayerShape, Needs
from pallas_kernels.transformer.operands import Projection, ResidualStream
from pallas_kernels.transformer.plan import LayerKernels


def mix_and_norm(
    kernels: LayerKernels, h: ResidualStream, gate_up: Projection, down: Projection, eps: float
) -> ResidualStream:
    """Returns what `mlp_and_norm` would with the last two axes swapped, before and after.

    `h` and the result are (batch, positions, hidden). `gate_up` is (2 × intermediate, positions),
    the gate first, and `down` is (positions, intermediate).
    """
    y = _twin(h, gate_up, down, eps)
    return ResidualStream(y, y)


def needs(shape: LayerShape) -> Needs:
    return Needs("mixer", [], "token mixing has no kernel", [(0, 0)])


def _twin(h: ResidualStream, gate_up: Projection, down: Projection, eps: float) -> jax.Array:
    """XLA fuses the transposes with the norm, where a row kernel would need padded copies."""
    mixed = down(swiglu(gate_up(h.branch.mT), implementation="xla"))
    return residual_rms_norm(mixed, h.skip.mT, eps=eps, implementation="xla").mT
