"""A model's answers to puzzles."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike

from hrm import parallel, tasks
from hrm.config import Config
from hrm.model import forward, queues, segments, voting
from hrm.model.architecture import Params
from hrm.model.segments import Prediction, Rule
from hrm.tiers.memory import Plan


def predict(
    params: Params,
    config: Config,
    inputs: ArrayLike,
    puzzle_identifiers: ArrayLike,
    early_exit: bool = True,
    plan: Plan | None = None,
    *,
    batch_size: int = 128,
    most_confident: bool = False,
    votes: int = 1,
    task: tasks.Task | str | None = None,
) -> Prediction:
    """Answers any number of puzzles, and computes no further on one that has halted.

    It divides them over this process's devices, and compiles for a few sizes of batch, whatever
    the numbers of puzzles and of segments. Under `jit` or `shard_map` it is part of the caller's
    program, and its options are static.

    Args:
      params: The weights.
      config: The model. Its `halt_max_steps` need not be that of training.
      inputs: Tokens, (puzzles, seq_len).
      puzzle_identifiers: The puzzles' identifiers, which choose their embeddings, (puzzles,).
      early_exit: Whether a puzzle's answer is that of its first segment with q_halt > 0. Otherwise,
        or if it has none, the answer is that of segment `halt_max_steps`.
      plan: As in `apply`.
      batch_size: How many puzzles a device works on at a time.
      most_confident: Whether to run all segments, whatever `early_exit` says, and answer with the
        one that has the highest q_halt.
      votes: Each puzzle is solved under this many symmetries, and each answer weighs
        sigmoid(q_halt). The result is the most confident vote for the heaviest answer.
      task: The task whose symmetries vote, or its name.
    """
    tokens, ids = _as_array(inputs), _as_array(puzzle_identifiers)
    forward.check_shapes(config, tokens, ids)
    _check_range("inputs", inputs, "vocab_size", config)
    _check_range("puzzle_identifiers", puzzle_identifiers, "num_puzzle_identifiers", config)
    forward.check_params(params, config, puzzle_identifiers)
    if not isinstance(batch_size, int | np.integer) or batch_size < 1:
        raise ValueError(f"Got {batch_size=}. Use a whole number, at least 1.")
    task = tasks.find(task) if isinstance(task, str) else task
    symmetries = voting.symmetries(task, votes, config)
    if not len(ids):
        return segments.blank(config, 0)

    exits = bool(early_exit) and not most_confident
    rule = Rule(np.int32(config.halt_max_steps), exits, bool(most_confident))
    config, batch_size = segments.any_length(config), int(batch_size)
    if mesh := _local_mesh((params, tokens, ids)):
        puzzles = np.asarray(tokens), np.asarray(ids)
        return queues.solve_on(mesh, params, config, plan, batch_size, *puzzles, rule, symmetries)
    width = min(batch_size, len(ids) * int(votes))
    solver = queues.Solver(config, plan or forward.default_plan(config, width), width)
    return queues.solve(solver, params, tokens, ids, len(ids), rule, symmetries)


def each_segment(
    params: Params, config: Config, inputs: ArrayLike, puzzle_identifiers: ArrayLike
) -> Iterator[Prediction]:
    """Yields the answers after each segment, until every puzzle has had one with q_halt > 0.

    The arguments are those of `predict`, and all puzzles run at once.
    """
    tokens, ids = jnp.asarray(inputs), jnp.asarray(puzzle_identifiers)
    latents, halted = forward.initial_latents(params, config, len(ids)), np.zeros(len(ids), bool)
    for step in range(1, config.halt_max_steps + 1):
        latents, outputs = _apply(params, segments.any_length(config), tokens, ids, latents)
        yield Prediction(outputs.logits, outputs.q_halt, jnp.full(len(ids), step, jnp.int32))
        if (halted := halted | (np.asarray(outputs.q_halt) > 0)).all():
            return


_apply = jax.jit(forward.apply, static_argnums=1)


def _as_array(values: ArrayLike) -> jax.Array:
    """As `jnp.asarray`, which would compile a program for each shape of host data."""
    if isinstance(values, jax.Array):
        return values
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(values))
    return jnp.asarray(values) if is_traced else jax.device_put(np.asarray(values))


def _local_mesh(arguments: Any) -> Mesh | None:
    """Returns this process's devices of the kind that JAX would compute on for `arguments`.

    There are none to choose inside a transformation, or if the arguments span several processes.
    """
    try:
        jax.sharding.get_mesh()  # Like `set_mesh`, it raises there even if no argument is traced.
    except ValueError:
        return None
    fresh = jax.device_put(np.int32(0))  # This shows the default device.
    arrays = [x for x in jax.tree.leaves((arguments, fresh)) if isinstance(x, jax.Array)]
    if any(isinstance(x, jax.core.Tracer) or not x.is_fully_addressable for x in arrays):
        return None
    device, *_ = next((x for x in arrays if x.committed), fresh).devices()
    return Mesh(np.array(jax.local_devices(backend=device.platform)), (parallel.AXIS,))


def _check_range(name: str, values: ArrayLike, field: str, config: Config) -> None:
    if isinstance(values, jax.core.Tracer):
        return
    values, limit = np.asarray(values), getattr(config, field)
    if len(strays := values[(values < 0) | (values >= limit)]):
        raise ValueError(
            f"Got {strays[0]} in {name}, but {field} is {limit}. Use values from 0 to {limit - 1}."
        )
