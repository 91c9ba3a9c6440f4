"""The launches of token mixing's three kernels, and the layout in which they read the weights."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from pallas_kernels import platforms
from pallas_kernels.gpu import launch
from pallas_kernels.transformer.mixer import kernels, pipeline
from pallas_kernels.transformer.mixer.schedule import CONSUMERS, MixerSchedule


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def forward(
    stages: int, cores: int, eps: float, h: jax.Array, gate_up: jax.Array, down: jax.Array
) -> list[jax.Array]:
    """Returns the result, like `h`, and the norm's scales, (batch, hidden) in float32."""
    batch, positions, hidden = h.shape
    schedule = MixerSchedule("forward", positions, down.shape[1], stages)
    return _run(
        "flyte_mixer",
        functools.partial(kernels.forward, eps),
        schedule,
        inputs=(h, _in_chunks(schedule, gate_up, down)),
        outputs=[_like(h, h.shape), jax.ShapeDtypeStruct((batch, hidden), jnp.float32)],
        programs=launch.fewest_programs(pipeline.count_work_items(batch, hidden), cores),
        producers=2,
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def backward(
    stages: int, cores: int, operands: Sequence[jax.Array], normed: Sequence[jax.Array]
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the cotangents of `forward`'s `operands`.

    `normed` is its result, the two cotangents of that, and its scales.
    """
    h, gate_up, down = operands
    batch, positions, hidden = h.shape
    schedule = MixerSchedule("backward", positions, down.shape[1], stages)
    by_h, *padded = _run(
        "flyte_mixer_backward",
        kernels.backward,
        schedule,
        inputs=(h, *normed, _in_chunks(schedule, gate_up, down)),
        outputs=[_like(h, h.shape), *[_like(h, (batch, schedule.length, hidden))] * 2],
        programs=launch.fewest_programs(pipeline.count_work_items(batch, hidden), cores),
        producers=2,
    )
    return by_h, *_weight_gradients(stages, cores, padded, gate_up, down)


def _weight_gradients(
    stages: int, cores: int, padded: Sequence[jax.Array], gate_up: jax.Array, down: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The programs that keep the same chunks split the features, and XLA adds their sums."""
    schedule = MixerSchedule("weight_gradient", len(down), down.shape[1], stages)
    (batch, _, hidden), pairs = padded[0].shape, schedule.chunks // CONSUMERS
    splits = min(max(cores // pairs, 1), batch * hidden // schedule.span)
    shape = splits, 3, schedule.chunks * schedule.chunk, schedule.length
    (sums,) = _run(
        "flyte_mixer_weight_gradient",
        kernels.weight_gradient,
        schedule,
        inputs=(*padded, _in_chunks(schedule, gate_up, down)),
        outputs=[jax.ShapeDtypeStruct(shape, jnp.float32)],
        programs=splits * pairs,
        producers=0,
    )
    total = sums.sum(axis=0)[:, : schedule.intermediate, : schedule.positions].astype(down.dtype)
    return total[:2].reshape(gate_up.shape), total[2].T


def _in_chunks(schedule: MixerSchedule, gate_up: jax.Array, down: jax.Array) -> jax.Array:
    """Returns (chunks, depth, 3 × chunk): the gate's, up's and down's weights, padded with 0."""
    chunks, chunk, depth = schedule.chunks, schedule.chunk, schedule.depth
    weights = jnp.stack([*jnp.split(gate_up.T, 2, axis=1), down])
    padding = (0, 0), (0, depth - schedule.positions), (0, chunks * chunk - schedule.intermediate)
    weights = jnp.pad(weights, padding).reshape(3, depth, chunks, chunk)
    return weights.transpose(2, 1, 0, 3).reshape(chunks, depth, 3 * chunk)


def _run(
    name: str,
    kernel: Callable[..., None],
    schedule: MixerSchedule,
    *,
    inputs: Sequence[jax.Array],
    outputs: Sequence[jax.ShapeDtypeStruct],
    programs: int,
    producers: int,
) -> list[jax.Array]:
    results = launch.run(
        name,
        functools.partial(kernel, schedule),
        inputs=inputs,
        outputs=outputs,
        scratch=schedule.scratch,
        programs=programs,
        warpgroups=CONSUMERS + producers,
    )
    return platforms.vary_alike(results, like=inputs)


def _like(array: jax.Array, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, array.dtype)
