"""RoPE, the split into heads and unmasked attention, on the packed QKV and at any length."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import platforms
from pallas_kernels.transformer.attention import float32, rope_table, twin
from pallas_kernels.transformer.attention.rope_table import Rotary
from pallas_kernels.transformer.attention.schedule import (
    HEAD_SIZE,
    STAGES,
    is_short,
    padded_length,
    schedules,
)
from pallas_kernels.transformer.needs import LayerShape, Needs, Option
from pallas_kernels.transformer.plan import LayerKernels

_Saved = tuple[jax.Array, jax.Array, jax.Array | None]  # A short sequence needs no output kept.


def attend(
    kernels: LayerKernels,
    qkv: jax.Array,
    heads: int,
    rotary: Rotary | None,
    allow_cudnn: bool = True,
    qk_eps: float | None = None,
) -> jax.Array:
    """Returns the attention of each head, side by side: (batch, positions, hidden).

    Args:
      kernels: From `LayerPlan.run`.
      qkv: (batch, positions, 3 × hidden): all queries, then all keys, then all values.
      heads: How many there are.
      rotary: The rotary position embedding, or None to rotate nothing.
      allow_cudnn: Whether the twin may use cuDNN, where the device has it.
      qk_eps: If given, each head's queries and keys get an RMSNorm with this epsilon and no gain,
        before they are rotated.
    """
    if qkv.dtype == jnp.float32:
        mixed = float32.attend(kernels.plan, *twin.split_heads(qkv, heads, rotary, qk_eps))
        return mixed.reshape(*qkv.shape[:2], qkv.shape[2] // 3)
    stages = kernels.plan.fusion.attention
    if stages is None:
        return twin.attend(kernels.device, qkv, heads, rotary, allow_cudnn, qk_eps)
    if (size := qkv.shape[2] // (3 * heads)) != HEAD_SIZE:
        raise ValueError(
            f"Got heads of {size} features, and a plan that fuses heads of {HEAD_SIZE}. Make the "
            "plan for this model."
        )
    return _fused(_FusedAttention(stages, rotary, qk_eps, kernels.device.cores), qkv)


def needs(shape: LayerShape) -> Needs | None:
    """Returns None if the shape has no positions."""
    if not (positions := shape.positions):
        return None

    def option(stages: int) -> Option:
        smem_bytes = max(schedules(positions, stages, way)[0].smem_bytes for way in (False, True))
        return Option(stages, f"{stages}-stage rings", smem_bytes)

    size, state = shape.hidden / shape.heads, 2 * shape.rows * shape.hidden
    traffic = [(3 * state, state)]
    if size != HEAD_SIZE:
        obstacle = f"a head has {size:g} features, and the kernel takes {HEAD_SIZE}"
        return Needs("attention", [], obstacle, traffic)
    return Needs("attention", list(map(option, STAGES)), None, traffic)


class _FusedAttention(NamedTuple):
    stages: int
    rotary: Rotary | None
    eps: float | None
    cores: int


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(
    op: _FusedAttention,
    outputs: tuple[jax.ShapeDtypeStruct, ...],
    qkv: jax.Array,
    *rest: jax.Array,
) -> list[jax.Array]:
    """Launches the forward kernel or, given the `rest` of its inputs, the backward one."""
    # Imported here, because Pallas takes a second to import.
    from pallas_kernels.gpu import launch
    from pallas_kernels.gpu.scratch import allocate
    from pallas_kernels.hopper import intrinsics
    from pallas_kernels.transformer.attention import long, short

    batch, heads, padded = _per_row(qkv).shape
    ways = schedules(qkv.shape[1], op.stages, is_backward=bool(rest))
    schedule = min(ways, key=lambda way: way.cost(batch * heads, op.cores))
    kernels: Any = short if is_short(qkv.shape[1]) else long
    program, scratch = intrinsics.allow_untiled(
        functools.partial(kernels.backward if rest else kernels.forward, schedule, op.eps),
        allocate(schedule.scratch),
    )
    results = launch.run(
        "flyte_attention_backward" if rest else "flyte_attention",
        program,
        inputs=(qkv, op.rotary and jnp.asarray(rope_table.in_strips(padded, op.rotary)), *rest),
        outputs=outputs,
        scratch=scratch,
        programs=launch.fewest_programs(schedule.count_work_items(batch * heads), op.cores),
        warpgroups=schedule.warpgroups,
    )
    return platforms.vary_alike(results, like=[qkv])


def _per_row(qkv: jax.Array) -> jax.ShapeDtypeStruct:
    """The type of a statistic of each query."""
    batch, positions, width = qkv.shape
    shape = batch, width // (3 * HEAD_SIZE), padded_length(positions)
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _packed(qkv: jax.Array, parts: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((*qkv.shape[:2], qkv.shape[2] // 3 * parts), qkv.dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _fused(op: _FusedAttention, qkv: jax.Array) -> jax.Array:
    return _forward(op, qkv)[0]  # The totals cost less to store than a second kernel to compile.


def _forward(op: _FusedAttention, qkv: jax.Array) -> tuple[jax.Array, _Saved]:
    out, offsets = _run(op, (_packed(qkv, 1), _per_row(qkv)), qkv)
    return out, (qkv, offsets, None if is_short(qkv.shape[1]) else out)


def _backward(op: _FusedAttention, saved: _Saved, g: jax.Array) -> tuple[jax.Array, ...]:
    qkv, offsets, out = saved
    centres = [] if out is None else [_sum_centre(g, out, offsets.shape[2])]
    return tuple(_run(op, (_packed(qkv, 3),), qkv, g, offsets, *centres))


def _sum_centre(g: jax.Array, out: jax.Array, padded: int) -> jax.Array:
    terms = (g.astype(jnp.float32) * out.astype(jnp.float32)).reshape(*g.shape[:2], -1, HEAD_SIZE)
    return jnp.pad(-terms.sum(axis=3).swapaxes(1, 2), [(0, 0), (0, 0), (0, padded - g.shape[1])])


_fused.defvjp(_forward, _backward)
