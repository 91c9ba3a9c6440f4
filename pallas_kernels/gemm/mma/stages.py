"""The stages of one step of the `mma` kernel: convert in registers, and multiply.

The four warps stand side by side along N, so each value of B is converted once.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp

from pallas_kernels.bits import Planes
from pallas_kernels.gemm.blocks import finite_part
from pallas_kernels.gemm.mma.schedule import MMA_ROWS, Schedule
from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ring import Ref

LHS = plgpu.Layout.MMA_LHS(jnp.bfloat16, m_warps=1)
RHS = plgpu.Layout.MMA_RHS(jnp.bfloat16, m_warps=1)
ACC = plgpu.Layout.MMA_ACC(jnp.bfloat16, m_warps=1)

# The same elements in the same threads as RHS, loaded one at a time. That transposes the types for
# which the hardware has no transposing load, and serves rows that start anywhere.
_RHS_SCALARS = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 32), (8, 8), (2, 8), (1,))),
    warp_dims=(-6,),
    lane_dims=(-2, -5),
    vector_dim=-1,
)


class Sums(NamedTuple):
    """The float32 sums of `MMA_ROWS` rows of a tile: of the leading pass, and of the others."""

    leading: jax.Array
    cross: jax.Array

    @classmethod
    def zeros(cls, schedule: Schedule) -> Self:
        zeros = plgpu.layout_cast(jnp.zeros((MMA_ROWS, schedule.block_n), jnp.float32), ACC)
        return cls(zeros, zeros)

    def total(self) -> jax.Array:
        return self.leading + finite_part(self.cross)


def a_terms(schedule: Schedule, blocks: Sequence[Ref], row: int) -> Planes:
    """Returns the terms of `MMA_ROWS` × block_k values of A, from `row` on."""

    def load(block: Ref) -> jax.Array:
        panels = (block.at[i, pl.ds(row, MMA_ROWS)] for i in range(block.shape[0]))
        return jnp.concatenate([plgpu.load(p, layout=LHS, optimized=False) for p in panels], axis=1)

    planes = tuple(map(load, blocks))
    return planes if schedule.packs_a else schedule.scheme.split(0, planes)


def b_terms(schedule: Schedule, blocks: Sequence[Ref]) -> Planes:
    """Returns the terms of block_k × block_n values of B."""
    k_major = schedule.problem.b.k_major

    def load_panel(panel: Ref) -> jax.Array:
        view = panel.transpose((1, 0)) if k_major else panel
        if (k_major or panel.dtype == jnp.bfloat16) and schedule.b_is_aligned:
            return plgpu.load(view, layout=RHS, optimized=False)
        values = plgpu.load(view, layout=_RHS_SCALARS, optimized=False)
        wide = values.astype(jnp.int32) if values.dtype == jnp.int8 else values
        return ptx.pair(wide, _RHS_SCALARS, RHS)

    def load(block: Ref) -> jax.Array:
        panels = [load_panel(block.at[i]) for i in range(block.shape[0])]
        return jnp.concatenate(panels, axis=0 if k_major else 1)

    return schedule.scheme.split(1, list(map(load, blocks)))


def multiply(schedule: Schedule, sums: Sums, a: Planes, b: Planes) -> Sums:
    """Adds one step's passes to `sums`.

    The leading pass is flushed in every step, so its error does not depend on how much a GPU's
    tensor cores truncate over a long sum.
    """
    cross = sums.cross
    for i, j in schedule.scheme.passes[1:]:
        cross = plgpu.mma(cross, a[i], b[j])
    return Sums(sums.leading + plgpu.mma(Sums.zeros(schedule).leading, a[0], b[0]), cross)
