"""The GEMM with a layer's epilogues: which sizes each takes, its schedule and its launch."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from pallas_kernels import platforms
from pallas_kernels.gemm.config import Config
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.problem import BFLOAT16, Matrix, Operand, Problem
from pallas_kernels.gemm.schemes.bfloat16 import Bfloat16Passes
from pallas_kernels.tiers import round_up
from pallas_kernels.transformer.needs import Option

Kind = Literal["plain", "swiglu", "swiglu_backward", "rms_norm"]  # Each names its epilogue.

_WIDEST_TILE = 256
_NORM_WIDTHS = 128, 256, 512  # A row is one tile, or those of two peers.


class FusedProduct(NamedTuple):
    """A product's epilogue, one of its `configs`, the device's cores, and the norms' epsilon.

    SwiGLU and its gradient have a second epilogue each, for an MLP that is `normed`.
    """

    kind: Kind
    config: Config
    cores: int
    eps: float = 0.0
    normed: bool = False

    @property
    def epilogue(self) -> str:
        return f"normed_{self.kind}" if self.normed else self.kind


def options(kind: Kind, rows: int, inputs: int, width: int) -> tuple[list[Option], str | None]:
    """Returns the ways to make (rows, width) from (rows, inputs), and the `obstacle`, if any."""
    outputs = 2 * width if kind == "swiglu" else width

    def option(config: Config) -> Option:
        description = f"{config.stages} stages of {config.block_m} × {config.block_n} tiles"
        return Option(config, description, schedule(kind, config, rows, inputs, outputs).smem_bytes)

    return list(map(option, configs(kind, width))), obstacle(kind, width)


def obstacle(kind: Kind, width: int) -> str | None:
    """Says why no config can make a result of this width, if none can."""
    if kind == "rms_norm" and width not in _NORM_WIDTHS:
        return f"a row has {width:,} columns, and two programs can hold 128, 256 or 512"
    # SwiGLU's gradient shares its config, and its tiles span as many columns of the result.
    if width % (unit := _WIDEST_TILE if kind.startswith("swiglu") else 64):
        return f"a row has {width:,} columns, and tiles need a multiple of {unit}"
    return None


def configs(kind: Kind, width: int) -> Iterator[Config]:
    """Yields the preferred config, then ever smaller ones: fewer stages, then fewer rows."""
    for rows in () if obstacle(kind, width) else (128, 64):
        for stages in 4, 3, 2:
            yield Config("kern_a_kern_b", rows, math.gcd(width, _WIDEST_TILE), 64, stages)


def schedule(kind: Kind, config: Config, rows: int, inputs: int, outputs: int) -> Schedule:
    """Returns the schedule of (rows, inputs) times a weight of shape (outputs, inputs)."""
    operand = Operand((BFLOAT16,), k_major=True)
    problem = Problem(1, round_up(rows, 8), inputs, outputs, operand, operand, BFLOAT16)
    by_kind: dict[Kind, dict[str, Any]] = {
        "plain": {"cluster": (2, 1), "overlaps": True},
        "swiglu": {"cluster": (2, 1), "overlaps": True, "parts": 2, "backwards": True},
        "swiglu_backward": {"side_inputs": 2},
        "rms_norm": {"cluster": (1, outputs // config.block_n), "side_inputs": 1},
    }
    return dataclasses.replace(
        Schedule.of(problem, Bfloat16Passes(), config), subtile_columns=64, **by_kind[kind]
    )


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
    from pallas_kernels.transformer import epilogues

    if product.config not in configs(product.kind, widths[0]):
        raise ValueError(
            f"Got a weight of shape {weight.shape}, and a plan that multiplies by it in tiles of "
            f"{product.config.block_n} columns. Make the plan for this model."
        )
    leading, (outputs, inputs) = x.shape[:-1], weight.shape
    rows = math.prod(leading)
    plan = schedule(product.kind, product.config, rows, inputs, outputs)

    def as_stack(array: jax.Array) -> jax.Array:
        return jnp.pad(array.reshape(1, rows, -1), [(0, 0), (0, plan.problem.m - rows), (0, 0)])

    tiled_rows = plan.grid[0] * plan.cluster[0] * plan.left.block
    types = [jax.ShapeDtypeStruct((1, plan.problem.m, width), x.dtype) for width in widths]
    if product.epilogue in ("rms_norm", "normed_swiglu"):
        types += [jax.ShapeDtypeStruct((plan.grid[1] * plan.cluster[1], tiled_rows), jnp.float32)]
    finish = getattr(epilogues, product.epilogue)
    if product.kind == "rms_norm":
        finish = functools.partial(finish, eps=product.eps)
    numbers = [] if by_row is None else [jnp.pad(by_row.ravel(), (0, tiled_rows - rows))]
    results = kernel.run(
        Matrix((as_stack(x),)),
        Matrix((weight[None],), transposed=True),
        plan,
        product.cores,
        Epilogue(f"flyte_gemm_{product.epilogue}", types, finish, numbers),
        *map(as_stack, side_inputs),
    )
    if product.epilogue == "normed_swiglu":  # Each tile has summed its own columns.
        results[-1] = results[-1].sum(axis=0, keepdims=True)
    trimmed = [y[0, :rows].reshape(leading + y.shape[2:]) for y in results]
    return tuple(platforms.vary_alike(trimmed, like=[x]))
