"""The GEMM with a layer's epilogues: which sizes each takes, its schedule and its launch."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import platforms
from pallas_kernels.gemm.config import Config
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.problem import BFLOAT16, Matrix, MatrixType, Problem
from pallas_kernels.gemm.schemes.bfloat16 import Bfloat16Passes
from pallas_kernels.tiers import round_up
from pallas_kernels.transformer.linear.epilogues import WIDEST_TILE, LayerEpilogue
from pallas_kernels.transformer.needs import Option

_NORM_WIDTHS = 128, 256, 512  # A row is one tile, or those of two peers.


class FusedProduct(NamedTuple):
    """A product's epilogue, one of its `configs`, the device's SMs, and the norms' epsilon."""

    epilogue: LayerEpilogue
    config: Config
    cores: int
    eps: float = 0.0


def options(
    epilogue: LayerEpilogue, rows: int, inputs: int, width: int
) -> tuple[list[Option], str | None]:
    """Returns the ways to make (rows, width) from (rows, inputs), and the `obstacle`, if any."""

    def option(config: Config) -> Option:
        description = f"{config.stages} stages of {config.block_m} × {config.block_n} tiles"
        plan = schedule(epilogue, config, rows, inputs, epilogue.needs.parts * width)
        return Option(config, description, plan.storage.smem_bytes)

    return list(map(option, configs(epilogue, width))), obstacle(epilogue, width)


def obstacle(epilogue: LayerEpilogue, width: int) -> str | None:
    """Says why no config can make a result of this width, if none can."""
    if epilogue.norms_rows and width not in _NORM_WIDTHS:
        return f"a row has {width:,} columns, and two programs can hold 128, 256 or 512"
    if width % epilogue.unit:
        return f"a row has {width:,} columns, and tiles need a multiple of {epilogue.unit}"
    return None


def configs(epilogue: LayerEpilogue, width: int) -> Iterator[Config]:
    """Yields the preferred config, then ever smaller ones: fewer stages, then fewer rows."""
    for rows in () if obstacle(epilogue, width) else (128, 64):
        for stages in 4, 3, 2:
            yield Config("kern_a_kern_b", rows, math.gcd(width, WIDEST_TILE), 64, stages)


def schedule(
    epilogue: LayerEpilogue, config: Config, rows: int, inputs: int, outputs: int
) -> Schedule:
    """Returns the schedule of (rows, inputs) times a weight of shape (outputs, inputs)."""
    operand = MatrixType((BFLOAT16,), k_major=True)
    problem = Problem(1, round_up(rows, 8), inputs, outputs, operand, operand, BFLOAT16)
    cluster = epilogue.peers_down, outputs // config.block_n if epilogue.norms_rows else 1
    plain = Schedule.of(problem, Bfloat16Passes(), config)
    return dataclasses.replace(plain, cluster=cluster, needs=epilogue.needs)


@functools.partial(jax.jit, static_argnums=(0, 1))
def run(
    product: FusedProduct,
    widths: tuple[int, ...],
    x: jax.Array,
    weight: jax.Array,
    *side_inputs: jax.Array,
    by_row: jax.Array | None = None,
) -> tuple[jax.Array, ...]:
    """Returns what the epilogue makes of `x @ weight.T`, as (..., width) for each of `widths`.

    `x` is (..., inputs), `weight` is (outputs, inputs), and side inputs have the rows of `x`. All
    are bfloat16. The epilogue also gets `by_row`, (...), in float32. In that form the norm also
    returns each row's scale, and the normed SwiGLU each row's sum of squares of gate · up.
    """
    # Imported here, because Pallas takes a second to import.
    from pallas_kernels.gemm.hopper import kernel
    from pallas_kernels.gemm.hopper.epilogue import Epilogue

    epilogue = product.epilogue
    if product.config not in configs(epilogue, widths[0]):
        raise ValueError(
            f"Got a weight of shape {weight.shape}, and a plan that multiplies by it in tiles of "
            f"{product.config.block_n} columns. Make the plan for this model."
        )
    leading, (outputs, inputs) = x.shape[:-1], weight.shape
    rows = math.prod(leading)
    plan = schedule(epilogue, product.config, rows, inputs, outputs)

    def as_stack(array: jax.Array) -> jax.Array:
        return jnp.pad(array.reshape(1, rows, -1), [(0, 0), (0, plan.problem.m - rows), (0, 0)])

    tiled_rows = plan.tiling.grid[0] * plan.cluster[0] * plan.left.block
    types = [jax.ShapeDtypeStruct((1, plan.problem.m, width), x.dtype) for width in widths]
    if epilogue.by_row:
        across = plan.tiling.grid[1] * plan.cluster[1]
        types += [jax.ShapeDtypeStruct((across, tiled_rows), jnp.float32)]
    name, finish = f"flyte_gemm_{epilogue.finish.__name__}", epilogue.finish
    if epilogue.norms_rows:
        finish = functools.partial(finish, eps=product.eps)
    numbers = [] if by_row is None else [jnp.pad(by_row.ravel(), (0, tiled_rows - rows))]
    operands = Matrix((as_stack(x),)), Matrix((weight[None],), transposed=True)
    results = kernel.run(
        *kernel.pack(*operands, plan, product.cores),
        plan,
        product.cores,
        Epilogue(name, types, finish, numbers),
        *map(as_stack, side_inputs),
    )
    if epilogue.by_row:
        results[-1] = epilogue.by_row(results[-1])[None]
    trimmed = [y[0, :rows].reshape(leading + y.shape[2:]) for y in results]
    return tuple(platforms.vary_alike(trimmed, like=[x]))
