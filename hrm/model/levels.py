"""A level of a model: a stack of blocks, which an architecture applies again and again.

"L" and "H" here are the model's fast and slow level. The plan says in which memory tier each runs.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

import jax
from jax import lax

from hrm.config import Config, Level
from hrm.model import layers
from hrm.model.architecture import Parameter, Params
from hrm.tiers.memory import Plan
from pallas_kernels.transformer import TAPS

State = TypeVar("State")


def parameters(config: Config, level: Level, blocks: int) -> dict[str, Parameter]:
    """Returns the matrices of a level of `blocks` blocks, under the authors' names."""
    width = config.hidden_size
    attention = {
        "self_attn.qkv_proj": Parameter.matrix(3 * width, width),
        "self_attn.o_proj": Parameter.matrix(width, width),
    }
    block = _mlp("mlp_t", config.positions, config.mixer_size) if config.mixer_size else attention
    block |= _mlp("mlp", width, config.intermediate_size)
    block = {f"{name}.weight": matrix for name, matrix in block.items()}
    if config.local_mixing:
        block["local.taps"] = Parameter((TAPS, width), std=TAPS**-0.5)
    return {
        f"{level}_level.layers.{i}.{name}": x for i in range(blocks) for name, x in block.items()
    }


@functools.partial(jax.jit, static_argnums=(1, 2, 3))  # A level is traced once, however often used.
def run(stack: Params, config: Config, plan: Plan, level: Level, h: jax.Array) -> jax.Array:
    """Applies the blocks of a `stack`, such as `params["L_level"]`, with the kernels of `level`.

    `h` and the result are (batch, positions, hidden_size).
    """

    def apply(blocks: Params, h: jax.Array) -> jax.Array:
        kernels = plan.L if level == "L" else plan.H
        return kernels.run(functools.partial(layers.stack, blocks, config), h)

    return (jax.checkpoint(apply) if config.remat else apply)(stack["layers"], h)


def hand_over(config: Config, plan: Plan, level: Level, state: jax.Array) -> jax.Array:
    """Returns the other level's `state` as `level` reads it: in its tier, and of its type."""
    return plan.hand_over(state).astype(config.dtype(level))


def repeat(
    times: int, function: Callable[[State], State], state: State, unroll: bool = False
) -> State:
    """Applies `function` `times` times: in a loop, which saves compilation, unless `unroll`."""
    if times > 1 and not unroll:
        return lax.fori_loop(0, times, lambda _, state: function(state), state)
    for _ in range(times):
        state = function(state)
    return state


def _mlp(name: str, width: int, inner: int) -> dict[str, Parameter]:
    return {
        f"{name}.gate_up_proj": Parameter.matrix(2 * inner, width),
        f"{name}.down_proj": Parameter.matrix(width, inner),
    }
