"""One update of the weights, on one device or on a mesh."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

import flyte_jax as fj
from hrm import parallel, tasks
from hrm.config import Config
from hrm.data import IGNORED
from hrm.model import forward, weights
from hrm.model.architecture import Params, Sums
from hrm.parallel import BY_ROWS, WHOLE
from hrm.recipe import Recipe
from hrm.tasks import Task, sudoku
from hrm.tiers.memory import Plan
from hrm.training import act, losses, updates
from hrm.training.microbatches import accumulate, rows_at_once
from hrm.training.sparse_embedding import sign_sgd


class TrainState(NamedTuple):
    """All that changes in training. Checkpoints hold these names.

    Attributes:
      step: The number of updates so far.
      params: The weights.
      average: The moving average of all but the puzzle embedding, if the recipe keeps one.
      optimizer: The optimisers' state.
      carry: The puzzle that each row is working on, and how far it has come.
    """

    step: Any
    params: Any
    average: Any
    optimizer: Any
    carry: Any


STATE_SPECS = TrainState(WHOLE, WHOLE, WHOLE, WHOLE, carry=BY_ROWS)


class _Keys(NamedTuple):
    """The independent streams of a recipe's seed."""

    init: jax.Array
    moments: jax.Array
    steps: jax.Array

    @classmethod
    def of(cls, recipe: Recipe) -> "_Keys":
        return cls(*jax.random.split(jax.random.key(recipe.seed), 3))


class _Draws(NamedTuple):
    """A step's random choices for each row. `act.step` describes them."""

    min_steps: jax.Array
    noise: jax.Array | None


@functools.partial(jax.jit, static_argnames=("config", "recipe"))
def init_training(config: Config, recipe: Recipe, params: Params | None = None) -> TrainState:
    """Returns the state before the first update, with fresh weights unless `params` is given."""
    params = params or weights.init(_Keys.of(recipe).init, config, recipe.weight_format)
    dense = weights.dense_part(params)
    return TrainState(
        step=jnp.zeros((), jnp.int32),
        params=params,
        average=dense if recipe.average_decay else {},
        optimizer=updates.optimizer(recipe, _Keys.of(recipe).moments).init(fj.decode_tree(dense)),
        carry=act.initial_carry(params, config, recipe.batch_size),
    )


@functools.partial(
    jax.jit,
    static_argnames=("config", "recipe", "plan", "mesh", "task", "microbatches"),
    donate_argnames="state",
)
def train_step(
    state: TrainState,
    batch: act.Batch,
    config: Config,
    recipe: Recipe,
    plan: Plan | None = None,
    mesh: jax.sharding.Mesh | None = None,
    task: Task | str = sudoku.TASK,
    microbatches: int = 1,
) -> tuple[TrainState, Sums]:
    """Runs one segment on every row and updates the weights. It is compiled, and donates `state`.

    Args:
      state: From `init_training` or the previous step.
      batch: `inputs`, `labels` and `puzzle_identifiers`. Only halted rows take their new puzzle.
      config: The model.
      recipe: The optimisers' settings, and the changes to make to each batch.
      plan: As in `apply`, for the rows of one device's microbatch.
      mesh: Devices to divide the rows over, along its only axis, "data".
      task: The task or its name, for its symmetries, clues and auxiliary loss. By default Sudoku.
      microbatches: The parts in which a device takes its rows. More need less memory, and give
        the same update up to rounding.

    Returns:
      The new state, and the losses and metrics summed over all rows.
    """
    task = tasks.find(task) if isinstance(task, str) else task
    _check(batch, config, recipe, mesh)
    check_recipe(recipe, config, task)
    rows = rows_at_once(recipe.batch_size, mesh.size if mesh else 1, microbatches)
    plan, axis = plan or forward.default_plan(config, rows), parallel.AXIS if mesh else None
    update = functools.partial(_update, config, recipe, plan, task, microbatches, axis)
    if mesh:
        # Unchecked, because cuDNN and the kernels do not all say over which axes a result varies.
        in_specs, out_specs = (STATE_SPECS, BY_ROWS, BY_ROWS, WHOLE), (STATE_SPECS, WHOLE)
        update = jax.shard_map(
            update, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    # These are drawn for the whole batch, so that they do not depend on the number of devices.
    key = jax.random.fold_in(_Keys.of(recipe).steps, state.step)
    symmetry_key, exploration_key, rounding_key = jax.random.split(key, 3)
    if recipe.augment and task.augment:
        inputs, labels = task.augment(symmetry_key, batch["inputs"], batch["labels"])
        batch = {**batch, "inputs": inputs, "labels": labels}
    if recipe.extra_clues:
        batch = _add_clues(jax.random.fold_in(key, 3), batch, recipe.extra_clues)
    min_steps = act.draw_min_steps(exploration_key, config, recipe.batch_size)
    noise = _feedback_noise(jax.random.fold_in(key, 4), config, recipe)
    return update(state, batch, _Draws(min_steps, noise), rounding_key)


def check_recipe(recipe: Recipe, config: Config, task: Task) -> None:
    """Raises ValueError if the recipe needs what the model or the task lacks."""
    if recipe.augment and not task.augment:
        raise ValueError("Got augment=True, but the task has no symmetries. Turn it off.")
    if recipe.extra_clues and not task.takes_extra_clues:
        raise ValueError(f"Got {recipe.extra_clues=}, but the task takes none. Set it to 0.")
    if recipe.auxiliary_loss and not task.auxiliary_loss:
        raise ValueError(f"Got {recipe.auxiliary_loss=}, but the task has none. Set it to 0.")
    if recipe.feedback_noise and not config.answer_feedback:
        raise ValueError(f"Got {recipe.feedback_noise=}, but no answer_feedback. Set it to 0.")


def _feedback_noise(key: jax.Array, config: Config, recipe: Recipe) -> jax.Array | None:
    """Returns (batch, seq_len): some random tokens in half of the rows, and -1 elsewhere."""
    if not recipe.feedback_noise:
        return None
    draws = jax.random.uniform(key, (recipe.batch_size, 1 + config.seq_len))
    # A draw below `feedback_noise` picks its cell, and how far below picks the token.
    coin, ratio = draws[:, :1] < 0.5, draws[:, 1:] / recipe.feedback_noise
    tokens = 1 + (ratio * (config.vocab_size - 1)).astype(jnp.int32)
    return jnp.where(coin & (ratio < 1), tokens, -1)


def _add_clues(key: jax.Array, batch: act.Batch, most: float) -> act.Batch:
    """Copies random cells from the labels. Each row draws its share, up to `most` and often small.

    A few clues make a hard puzzle easy, and a model learns to deduce on puzzles that it can finish.
    """
    inputs, labels = batch["inputs"], batch["labels"]
    noise = jax.random.uniform(key, (len(inputs), 1 + inputs.shape[1]))
    revealed = (noise[:, 1:] < most * noise[:, :1] ** 2) & (labels != IGNORED)
    return {**batch, "inputs": jnp.where(revealed, labels.astype(inputs.dtype), inputs)}


def _update(
    config: Config,
    recipe: Recipe,
    plan: Plan,
    task: Task,
    microbatches: int,
    axis: str | None,
    state: TrainState,
    batch: act.Batch,
    draws: _Draws,
    key: jax.Array,
) -> tuple[TrainState, Sums]:
    """Returns the next state and the sums, given one device's rows."""
    params, t = state.params, state.step + 1
    forward.check_params(params, config, batch["puzzle_identifiers"])
    carry = act.admit(params, config, state.carry, batch)
    dense = weights.dense_part(params)
    gradients = functools.partial(_gradients, config, recipe, plan, task, params)
    totals, by_row = accumulate(gradients, (carry, draws), microbatches)
    (grads, sums), (row_grads, carry) = lax.psum(totals, axis) if axis else totals, by_row

    weights_key, average_key = jax.random.split(key)
    transform = updates.optimizer(recipe, _Keys.of(recipe).moments)
    changes, optimizer = transform.update(grads, state.optimizer, fj.decode_tree(dense))
    dense = fj.apply_updates(dense, changes, key=weights_key)
    average = state.average and updates.move_average(recipe, state.average, dense, t, average_key)
    params = params | dense
    if config.puzzle_emb_ndim:
        rate = recipe.puzzle_emb_lr * updates.schedule(recipe, t)
        decay = recipe.puzzle_emb_weight_decay
        ids = forward.row_of(config, carry.batch["puzzle_identifiers"])
        table = sign_sgd(params["puzzle_emb"]["weights"], ids, row_grads, rate, decay, axis)
        params["puzzle_emb"] = {"weights": table}
    return TrainState(t, params, average, optimizer, carry), sums


def _gradients(
    config: Config,
    recipe: Recipe,
    plan: Plan,
    task: Task,
    params: Params,
    part: tuple[act.Carry, _Draws],
) -> tuple[tuple[Params, Sums], tuple[jax.Array, act.Carry]]:
    """Runs one segment on some rows.

    Returns:
      What adds up over rows: the dense weights' gradient, and the sums. Then what each row has for
      itself: the gradient of its puzzle's embedding, and its next carry.
    """
    carry, (min_steps, noise) = part
    if noise is not None and task.takes_extra_clues:  # Its clues are kept.
        noise = jnp.where(carry.batch["inputs"] == carry.batch["labels"], -1, noise)

    def loss(dense: Params, rows: jax.Array) -> tuple[jax.Array, act.Result]:
        result = act.step(params | dense, config, plan, carry, rows, min_steps, noise)
        if recipe.auxiliary_loss and task.auxiliary_loss:
            log_p = losses.log_probabilities(config.loss_type, result.outputs.logits)
            own = task.auxiliary_loss(jnp.exp(log_p)).sum()
            total = result.sums["loss"] + recipe.auxiliary_loss * own
            result = result._replace(sums=result.sums | {"loss": total, "auxiliary_loss": own})
        return result.sums["loss"] / recipe.batch_size, result

    dense = weights.dense_part(params)
    rows = forward.puzzle_rows(params, config, carry.batch["puzzle_identifiers"])
    (grads, row_grads), result = fj.grad(loss, argnums=(0, 1), has_aux=True)(dense, rows)
    return (grads, result.sums), (row_grads, result.carry)


def _check(batch: act.Batch, config: Config, recipe: Recipe, mesh: Any) -> None:
    tokens = recipe.batch_size, config.seq_len
    expected = {"inputs": tokens, "labels": tokens, "puzzle_identifiers": tokens[:1]}
    if (shapes := {name: array.shape for name, array in batch.items()}) != expected:
        raise ValueError(f"Got a batch of {shapes}. The config and the recipe need {expected}.")
    if mesh and (mesh.axis_names != (parallel.AXIS,) or mesh.explicit_axes):
        raise ValueError(f'Got {mesh}. Use jax.sharding.Mesh(devices, ("{parallel.AXIS}",)).')
