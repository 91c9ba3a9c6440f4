"""The Hierarchical Reasoning Model (arXiv 2506.21734): a fast L level and a slow H level."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from hrm.config import Config, Level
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
from hrm.tiers.memory import Plan


def parameters(config: Config) -> dict[str, Parameter]:
    slow = levels.parameters(config, "H", config.H_layers)
    return slow | levels.parameters(config, "L", config.L_layers)


def counts(config: Config) -> Counts:
    return Counts(
        l_blocks=config.H_cycles * config.L_cycles * config.L_layers,
        h_blocks=config.H_cycles * config.H_layers,
        handovers=2 * config.H_cycles,
    )


def segment(params: Params, config: Config, plan: Plan, latents: Latents, x: jax.Array) -> Latents:
    """Runs `H_cycles` cycles. Only the last update of each level has a derivative."""

    passed_to = functools.partial(levels.hand_over, config, plan)

    def update(params: Params, level: Level, state: jax.Array, injection: jax.Array) -> jax.Array:
        return levels.run(params[f"{level}_level"], config, plan, level, state + injection)

    def cycle(last_params: Params, last_x: jax.Array, z_H: jax.Array, z_L: jax.Array) -> Latents:
        """Updates z_L `L_cycles` times, then z_H. The last two updates read the `last_` values."""
        from_H = passed_to("L", z_H)
        injection = from_H + frozen_x
        z_L = levels.repeat(config.L_cycles - 1, lambda z: update(frozen, "L", z, injection), z_L)
        z_L = update(last_params, "L", z_L, from_H + last_x)
        return Latents(update(last_params, "H", z_H, passed_to("H", z_L)), z_L)

    # Stopping the gradient on the way in keeps the early updates from being linearised at all.
    frozen, frozen_x, latents = lax.stop_gradient((params, x, latents))
    latents = levels.repeat(config.H_cycles - 1, lambda z: cycle(frozen, frozen_x, *z), latents)
    return cycle(params, x, *latents)


def halts(config: Config, outputs: Outputs) -> jax.Array:
    return outputs.q_halt > outputs.q_continue


def halting_loss(
    config: Config,
    outputs: Outputs,
    is_exact: jax.Array,
    is_last: jax.Array,
    look_ahead: Callable[[], Outputs],
) -> Sums:
    """Q-learning with no target network: the value of going on is read from one more segment."""
    halt = q_loss(outputs.q_halt, is_exact)
    if config.halt_max_steps > 1:
        go_on = q_loss(outputs.q_continue, continue_target(look_ahead(), is_last))
    else:
        go_on = jnp.zeros_like(halt)
    return {"q_halt_loss": halt, "q_continue_loss": go_on}


def continue_target(following: Outputs, is_last: jax.Array) -> jax.Array:
    """Returns each row's value of going on, from 0 to 1, given the next segment's outputs."""
    _, q_halt, q_continue = following
    return jax.nn.sigmoid(jnp.where(is_last, q_halt, jnp.maximum(q_halt, q_continue)))


def check(config: Config) -> None:
    if not config.H_layers:
        raise ValueError(
            "Got H_layers=0, as in a TRM, but the HRM's H level has blocks of its own. Use at "
            "least 1, or architecture='trm'."
        )
    if config.mlp_t:
        raise ValueError(
            "Got mlp_t=True, but the HRM has attention, and no MLP in its place. Use a TRM, or "
            "a model that was trained with `mlp_t: False`."
        )


ARCHITECTURE = Architecture(
    parameters,
    counts,
    segment,
    halts,
    halting_loss,
    check,
    ignores={"no_ACT_continue": False},
    needs_positions=True,
)
