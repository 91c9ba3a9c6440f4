"""The Tiny Recursive Model (arXiv 2510.04871): one stack of blocks updates both states.

Its weights are the L level's. An update of `z_H` still runs as the H level: in that level's type,
and in the memory tier that the plan gives it.
"""

import functools
from collections.abc import Callable

import jax
from jax import lax

from hrm.config import Config
from hrm.model import levels
from hrm.model.architecture import (
    Architecture,
    Counts,
    Latents,
    Outputs,
    Parameter,
    Params,
    Sums,
    q_loss,
)
from hrm.model.architectures import hrm
from hrm.tiers.memory import Plan


def parameters(config: Config) -> dict[str, Parameter]:
    return levels.parameters(config, "L", config.L_layers)


def counts(config: Config) -> Counts:
    return hrm.counts(config)._replace(h_blocks=config.H_cycles * config.L_layers)


def segment(params: Params, config: Config, plan: Plan, latents: Latents, x: jax.Array) -> Latents:
    """Runs `H_cycles` cycles. The whole last one has a derivative."""
    passed_to = functools.partial(levels.hand_over, config, plan)

    def cycle(params: Params, x: jax.Array, latents: Latents, unroll: bool = False) -> Latents:
        """Updates z_L `L_cycles` times, then z_H."""
        update = functools.partial(levels.run, params["L_level"], config, plan)
        injection = passed_to("L", latents.z_H) + x
        z_L = levels.repeat(
            config.L_cycles, lambda z: update("L", z + injection), latents.z_L, unroll
        )
        return Latents(update("H", latents.z_H + passed_to("H", z_L)), z_L)

    # Stopping the gradient on the way in keeps the early cycles from being linearised at all.
    frozen, frozen_x, latents = lax.stop_gradient((params, x, latents))
    latents = levels.repeat(config.H_cycles - 1, lambda z: cycle(frozen, frozen_x, z), latents)
    # A loop copies all that it keeps for the gradient into stacked arrays. With `remat` that is
    # little, and the loop keeps XLA from recomputing all passes at once.
    return cycle(params, x, latents, unroll=not config.remat)


def halts(config: Config, outputs: Outputs) -> jax.Array:
    return outputs.q_halt > 0 if config.no_ACT_continue else hrm.halts(config, outputs)


def halting_loss(
    config: Config,
    outputs: Outputs,
    is_exact: jax.Array,
    is_last: jax.Array,
    look_ahead: Callable[[], Outputs],
) -> Sums:
    """`q_halt` learns whether the answer is right, which needs no further segment."""
    if config.no_ACT_continue:
        return {"q_halt_loss": q_loss(outputs.q_halt, is_exact)}
    return hrm.halting_loss(config, outputs, is_exact, is_last, look_ahead)


ARCHITECTURE = Architecture(
    parameters, counts, segment, halts, halting_loss, ignores={"H_layers": 0}, needs_positions=True
)
