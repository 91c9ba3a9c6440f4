"""Any number of puzzles, dealt into a queue of fixed size on each device.

The host pads and slices, because each new shape on a device would be another compilation.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from jax.typing import ArrayLike

from hrm import parallel
from hrm.config import Config
from hrm.model import forward, segments, voting
from hrm.model.architecture import Params
from hrm.model.segments import Prediction, Rule
from hrm.tasks import Symmetries
from hrm.tiers.memory import Plan

# Rows idle while a queue's last puzzles finish, so a queue is long, as far as its logits allow.
_QUEUE_BATCHES = 32
_QUEUE_BYTES = 2**27

_DEALT = P(None, parallel.AXIS)  # Of arrays whose first axes are (place in the queue, device).


class Solver(NamedTuple):
    """What a queue's program is compiled for. It works on `width` rows at a time."""

    config: Config
    plan: Plan
    width: int


@functools.partial(jax.jit, static_argnums=0)
def solve(
    solver: Solver,
    params: Params,
    inputs: jax.Array,
    ids: jax.Array,
    count: ArrayLike,
    rule: Rule,
    symmetries: Symmetries | None,
) -> Prediction:
    """Answers the first `count` puzzles of one queue, by a vote if there are `symmetries`."""
    rows = count * _votes(symmetries)
    run = functools.partial(segments.from_queue, params, *solver, count=rows, rule=rule)
    return voting.vote(run, symmetries, inputs, ids) if symmetries else run(inputs, ids)


def solve_on(
    mesh: Mesh,
    params: Params,
    config: Config,
    plan: Plan | None,
    batch_size: int,
    inputs: np.ndarray,
    ids: np.ndarray,
    rule: Rule,
    symmetries: Symmetries | None,
) -> Prediction:
    """Answers all puzzles, with at most `batch_size` rows on each of the mesh's devices."""
    votes = _votes(symmetries)
    width, length = _sizes(config, math.ceil(len(ids) / mesh.size) * votes, batch_size)
    solver = Solver(config, plan or forward.default_plan(config, width), width)
    places = math.ceil(length / votes)
    parts: list[Prediction] = []
    with jax.set_mesh(mesh):  # The caller may have set another.
        params = parallel.place(params, mesh, parallel.WHOLE)
        for start in range(0, len(ids), places * mesh.size):
            puzzles = [x[start : start + places * mesh.size] for x in (inputs, ids)]
            queues, count = [_deal(x, places, mesh.size) for x in puzzles], len(puzzles[0])
            pieces = _solve_each(mesh, solver, params, *queues, np.int32(count), rule, symmetries)
            used = sum(edge * mesh.size < count for edge in [0, *_edges(width, places)])
            parts += jax.device_get(pieces[:used])

    def gather(*pieces: np.ndarray) -> np.ndarray:
        return np.concatenate(pieces).reshape(-1, *pieces[0].shape[2:])[: len(ids)]

    return jax.device_put(jax.tree.map(gather, *parts))


def _votes(symmetries: Symmetries | None) -> int:
    return len(symmetries.cells) if symmetries else 1


def _sizes(config: Config, rows: int, batch_size: int) -> tuple[int, int]:
    """Returns the rows that run at a time and those of a queue, for a device with `rows` to do."""
    width = 4 ** math.ceil((rows - 1).bit_length() / 2)
    if width < batch_size:
        return width, width
    batch_bytes = 4 * batch_size * config.seq_len * config.vocab_size
    return batch_size, batch_size * min(_QUEUE_BATCHES, math.ceil(_QUEUE_BYTES / batch_bytes))


def _edges(width: int, places: int) -> list[int]:
    """Returns where a queue's answers are cut, so that most padding need not be fetched."""
    return [edge for edge in (2 * width, 8 * width) if edge < places]


def _deal(puzzles: np.ndarray, places: int, devices: int) -> np.ndarray:
    """Returns (places, devices, ...): puzzle i is on device i % devices, and zeros follow."""
    queues = np.zeros((places * devices, *puzzles.shape[1:]), np.int32)
    queues[: len(puzzles)] = puzzles
    return queues.reshape(places, devices, *puzzles.shape[1:])


@functools.partial(jax.jit, static_argnums=(0, 1))
def _solve_each(
    mesh: Mesh,
    solver: Solver,
    params: Params,
    inputs: jax.Array,
    ids: jax.Array,
    count: jax.Array,
    rule: Rule,
    symmetries: Symmetries | None,
) -> list[Prediction]:
    """Answers `count` dealt puzzles. The answers are dealt too, and cut at `_edges`."""

    @jax.shard_map(
        mesh=mesh, in_specs=(_DEALT, _DEALT, parallel.WHOLE), out_specs=_DEALT, check_vma=False
    )
    def on_device(inputs: jax.Array, ids: jax.Array, shared: tuple) -> list[Prediction]:
        params, count, rule, symmetries = shared
        own = (count + mesh.size - 1 - lax.axis_index(parallel.AXIS)) // mesh.size
        answers = solve(solver, params, inputs[:, 0], ids[:, 0], own, rule, symmetries)
        edges = _edges(solver.width, len(ids))
        return list(map(Prediction, *(jnp.split(x[:, None], edges) for x in answers)))

    return on_device(inputs, ids, (params, count, rule, symmetries))
