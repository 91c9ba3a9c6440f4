"""From a recipe to its optimisers, their schedule, and the moving average of the weights."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

import flyte_jax as fj
from hrm import optim
from hrm.model.architecture import Params
from hrm.recipe import Recipe
from hrm.training.muon import muon

_STACKS = "H_level", "L_level"


def optimizer(recipe: Recipe, key: jax.Array) -> optax.GradientTransformation:
    """Returns the optimiser of all weights but the puzzle embedding. `key` rounds its moments.

    A part that the recipe leaves out adds nothing to the state, whose paths checkpoints hold.
    """

    def rate(peak: float) -> Callable[[Any], jax.Array]:
        return lambda earlier_updates: peak * schedule(recipe, earlier_updates + 1)

    transform = optim.adam_atan2(rate(recipe.lr), recipe.beta1, recipe.beta2, recipe.weight_decay)
    if recipe.muon_lr:
        for_blocks = muon(rate(recipe.muon_lr), recipe.muon_momentum, recipe.muon_weight_decay)
        transform = optax.partition({"adam": transform, "muon": for_blocks}, _trainers)
    if recipe.clip_norm:
        transform = optax.chain(optax.clip_by_global_norm(recipe.clip_norm), transform)
    if recipe.moment_format == "float32":
        return transform
    return fj.compress_state(transform, recipe.moment_format, key=key)


def schedule(recipe: Recipe, t: jax.Array) -> jax.Array:
    """Returns the share of their peaks that the learning rates have in update t = 1, 2, ..."""
    return optim.warmup_cosine(t, recipe.lr_warmup_steps, recipe.steps, recipe.lr_min_ratio)


@functools.partial(jax.jit, static_argnames="recipe")
def learning_rate(recipe: Recipe, t: Any) -> jax.Array:
    """Returns Adam-atan2's learning rate in update t = 1, 2, ..."""
    return recipe.lr * schedule(recipe, t)


def move_average(
    recipe: Recipe, average: Params, weights: Params, t: jax.Array, key: jax.Array
) -> Params:
    """Returns the average after update t = 1, 2, ..., which made `weights`."""
    early_share = 9 / (t.astype(jnp.float32) + 9) if recipe.average_warmup else 0
    share = jnp.maximum(1 - recipe.average_decay, early_share)
    changes = jax.tree.map(
        lambda old, new: share * (new - old), *fj.decode_tree((average, weights))
    )
    return fj.apply_updates(average, changes, key=key)


def _trainers(params: Params) -> Params:
    """Returns the name of each weight's optimiser: Muon takes the matrices of the blocks."""

    def trainer(path: jax.tree_util.KeyPath, weight: jax.Array) -> str:
        is_matrix = weight.ndim == 2 and path[-1].key != "taps"
        return "muon" if path[0].key in _STACKS and is_matrix else "adam"

    trainers = jax.tree.map_with_path(trainer, params)
    if "muon" not in jax.tree.leaves(trainers):
        raise ValueError("Got a muon_lr, but the model has no blocks for Muon. Set it to 0.")
    return trainers
