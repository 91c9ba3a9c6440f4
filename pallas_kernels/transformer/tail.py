"""A block's tail: all that follows attention. Rows do not meet in it."""

import jax

from pallas_kernels.transformer import mlp, normed_linear
from pallas_kernels.transformer.operands import Projection, ResidualStream
from pallas_kernels.transformer.plan import LayerKernels


def project_and_mlp(
    kernels: LayerKernels,
    mixed: jax.Array,
    skip: jax.Array,
    weights: tuple[Projection, Projection, Projection],
    eps: float,
    normed: bool = False,
) -> ResidualStream:
    """Returns `mlp_and_norm` of `project_and_norm` of `mixed` and `skip`, each (..., hidden).

    `weights` are the projection, (hidden, hidden), and the MLP's `gate_up` and `down`.
    """
    projection, gate_up, down = weights
    stream = normed_linear.project_and_norm(kernels, mixed, projection, skip, eps)
    return mlp.mlp_and_norm(kernels, stream, gate_up, down, eps, normed)
