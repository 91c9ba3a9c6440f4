"""The epilogues of the fused products, and at the end a record of what each needs.

Each takes a consumer's tile and its float32 sums, (rows, columns), while these are still in
registers, and returns the subtiles to store. `mlp` defines the normed MLP's r and decay.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.gemm.hopper.tiling import EpilogueNeeds

if TYPE_CHECKING:  # A planner reads this module, and must not wait for Pallas to load.
    from pallas_kernels.gemm.hopper.epilogue import Subtile, WarpgroupTile

WIDEST_TILE = 256


class LayerEpilogue(NamedTuple):
    """An epilogue, with all that the planner and the launch must know about it.

    Attributes:
      finish: The function that the kernel runs.
      needs: What it asks of the GEMM.
      peers_down: The number of tiles, one below the other, that share each block of the weight.
      unit: The result's width must be a multiple of this.
      norms_rows: Whether it needs whole rows, which peers then share, and the norm's `eps`.
      by_row: If its last output has a number for each tile of each row, (tiles, rows), this makes
        them one number for each row.
    """

    finish: Callable[..., list[Subtile]]
    needs: EpilogueNeeds
    peers_down: int = 1
    unit: int = 64
    norms_rows: bool = False
    by_row: Callable[[jax.Array], jax.Array] | None = None


def plain(tile: WarpgroupTile, product: jax.Array) -> list[Subtile]:
    return tile.cut(narrow(product))


def swiglu(tile: WarpgroupTile, product: jax.Array) -> list[Subtile]:
    """The gate is the product's first part, and up its second. A second output gets both."""
    product, half = narrow(product), product.shape[1] // 2
    gate, up = product[:, :half], product[:, half:]
    subtiles = tile.cut(gate, up, combine=_gate)
    if len(tile.outs) > 1:
        subtiles += tile.cut(gate, output=1)
        subtiles += tile.cut(up, output=1, column=tile.outs[0].shape[-1])
    return subtiles


def normed_swiglu(tile: WarpgroupTile, product: jax.Array) -> list[Subtile]:
    """As `swiglu`. One more output gets each row's sum of squares of gate · up, in this tile."""
    product, half = narrow(product), product.shape[1] // 2
    both = (product[:, :half] * product[:, half:]).astype(jnp.float32)
    tile.store_by_row(jnp.sum(both * both, axis=1), output=-1)
    return swiglu(tile._replace(outs=tile.outs[:-1]), product)


def swiglu_backward(tile: WarpgroupTile, g: jax.Array) -> list[Subtile]:
    """The product is the gradient of SwiGLU's result, and the side inputs are the gate and up."""
    g = narrow(g)
    gate = tile.side_input(0).astype(jnp.float32)
    sigmoid = 0.5 * jnp.tanh(0.5 * gate) + 0.5
    silu = gate * sigmoid
    slope = (sigmoid + silu * (1 - sigmoid)).astype(g.dtype)
    by_up, but_for_up = narrow(g * silu.astype(g.dtype)), narrow(g * slope)
    by_gate = but_for_up * tile.side_input(1)
    return tile.cut(by_gate) + tile.cut(by_up, column=tile.schedule.problem.n)


def normed_swiglu_backward(tile: WarpgroupTile, g: jax.Array, decay: jax.Array) -> list[Subtile]:
    """As `swiglu_backward`, with each row's decay."""
    operands = narrow(g), tile.side_input(0), tile.side_input(1)
    subtiles = []
    for column in range(0, g.shape[1], 64):
        # The barriers keep all but one piece in bfloat16.
        piece, gate, up = lax.optimization_barrier([x[:, column : column + 64] for x in operands])
        by_gate, by_up = map(narrow, gating_gradient(piece, gate, up, decay))
        subtiles += tile.cut(by_gate, column=column)
        subtiles += tile.cut(by_up, column=tile.schedule.problem.n + column)
    return subtiles


def gating_gradient(
    g: jax.Array, gate: jax.Array, up: jax.Array, decay: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Returns the cotangents of the gate and of up, in float32, given that of SwiGLU's result."""
    g, gate, up = (x.astype(jnp.float32) for x in (g, gate, up))
    sigmoid, both = 0.5 * jnp.tanh(0.5 * gate) + 0.5, gate * up
    through = g * sigmoid
    by_both = through if decay is None else through - scale_rows(both, decay)
    return by_both * up + through * (both - both * sigmoid), by_both * gate


def rms_norm(
    tile: WarpgroupTile, product: jax.Array, r: jax.Array | None = None, *, eps: float
) -> list[Subtile]:
    """The side input is the residual, and the last output gets each row's scale.

    The product is multiplied by `r` first. If there is an output between, that gets it.
    """
    branch = product if r is None else scale_rows(product, r)
    if len(tile.outs) > 2:  # At once, because the registers cannot hold it beside the sums.
        for index, subtile in enumerate(tile.cut(branch, output=1)):
            tile.store(index, subtile)
    h = branch + tile.side_input(0).astype(jnp.float32)
    scale = lax.rsqrt(tile.sum_rows(h * h) * (1 / tile.schedule.problem.n) + eps)
    tile.store_by_row(scale, output=-1)
    return tile.cut(scale_rows(h, scale))


def scale_rows(x: jax.Array, numbers: jax.Array) -> jax.Array:
    """Returns each row of `x` times its number."""
    return x * lax.broadcast_in_dim(numbers, x.shape, [0])


def narrow(x: jax.Array) -> jax.Array:
    """Without the barrier the compiler narrows it later, and runs out of registers meanwhile."""
    return lax.optimization_barrier(x.astype(jnp.bfloat16))


def _gate(gate: jax.Array, up: jax.Array) -> jax.Array:
    half = 0.5 * gate.astype(jnp.float32)
    silu = half * jnp.tanh(half) + half  # `tanh` is one instruction, and a sigmoid two.
    return silu.astype(up.dtype) * up


_NEEDS = EpilogueNeeds(subtile_columns=64)

PLAIN = LayerEpilogue(plain, _NEEDS._replace(overlaps=True), peers_down=2)
RMS_NORM = LayerEpilogue(
    rms_norm, _NEEDS._replace(side_inputs=1), norms_rows=True, by_row=lambda scales: scales[0]
)
# SwiGLU's gradient shares its config, and its tiles span as many columns of the result.
SWIGLU = LayerEpilogue(
    swiglu, _NEEDS._replace(parts=2, overlaps=True, backwards=True), peers_down=2, unit=WIDEST_TILE
)
SWIGLU_BACKWARD = LayerEpilogue(swiglu_backward, _NEEDS._replace(side_inputs=2), unit=WIDEST_TILE)
NORMED_SWIGLU = SWIGLU._replace(finish=normed_swiglu, by_row=lambda squares: squares.sum(axis=0))
NORMED_SWIGLU_BACKWARD = SWIGLU_BACKWARD._replace(finish=normed_swiglu_backward)
