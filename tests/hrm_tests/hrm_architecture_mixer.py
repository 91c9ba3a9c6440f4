"""A toy architecture in one file: a segment is one matrix that mixes the positions."""

import jax.numpy as jnp

from hrm.model import layers
from hrm.model.architecture import Architecture, Counts, Parameter, q_loss


def parameters(config):
    return {"mix.weight": Parameter.matrix(config.positions, config.positions)}


def segment(params, config, plan, latents, x):
    mixed = layers.linear(params["mix"], x.swapaxes(1, 2)).swapaxes(1, 2)
    return latents._replace(z_H=mixed)


def halting_loss(config, outputs, is_exact, is_last, look_ahead):
    return {"toy_halt_loss": q_loss(outputs.q_halt, is_exact)}


ARCHITECTURE = Architecture(
    parameters=parameters,
    counts=lambda config: Counts(l_blocks=0, h_blocks=0, handovers=0),
    segment=segment,
    halts=lambda config, outputs: jnp.ones_like(outputs.q_halt, bool),
    halting_loss=halting_loss,
)
