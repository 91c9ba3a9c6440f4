"""What Hopper can do and Pallas has no operation for. The interpreter needs a stand-in for each."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, nvvm, vector

from pallas_kernels.gpu.ring import Ref

_ALL_LANES = 0xFFFFFFFF
_TILING_IS_FIXED = jax.__version_info__ >= (0, 12)  # It belongs to the allocation, not to a ref.

Program = Callable[[Any, Any, Any], None]


def allow_untiled(program: Program, scratch: Any) -> tuple[Program, Any]:
    """Returns a launch's program and scratch types, such that the program may call `untiled`."""
    if not _TILING_IS_FIXED:
        return program, scratch

    def is_tiled(each: Any) -> bool:
        return len(getattr(each, "transforms", ())) == 2

    def with_alias(each: Any) -> Any:
        rows = dataclasses.replace(each, transforms=each.transforms[1:])
        return pl.RefUnion(each, rows)  # type: ignore[attr-defined]

    def on_tiles(inputs: Any, outs: Any, refs: Any) -> None:
        tiles = jax.tree.map(lambda t, ref: next(iter(ref)) if is_tiled(t) else ref, scratch, refs)
        program(inputs, outs, tiles)

    return on_tiles, jax.tree.map(lambda t: with_alias(t) if is_tiled(t) else t, scratch)


def untiled(buffer: Ref) -> Ref:
    """Returns a view of a whole tiled buffer, one strip wide, into which TMA copies row by row.

    TMA copies tiles only from a matrix that is made of whole tiles. But the tiles of a single strip
    lie in SMEM just as its rows would, so `wgmma` can read what is copied through this view.
    """
    if _TILING_IS_FIXED:
        _, rows = buffer.ref
        return rows
    swizzle, _ = buffer.transforms
    return dataclasses.replace(buffer, transforms=(swizzle,)).reshape(buffer.shape)


def any_in_warp(conditions: jax.Array) -> jax.Array:
    """Returns whether one of `conditions`, (64, n), holds in the 16 rows of the calling warp.

    Warps may differ in the result, so a branch on it must hold no `wgmma` and no barrier.
    """

    @plgpu.inline_mgpu(
        arg_types=(plgpu.Layout.WGMMA,),
        return_type=plgpu.ShapeDtypeStruct((), jnp.bool_, plgpu.Layout.WG_SPLAT(())),
    )
    def vote(_: Any, array: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        bits = (vector.extract(pair, [], [i]) for pair in array.registers.flat for i in (0, 1))
        lanes = mgpu.c(_ALL_LANES, ir.IntegerType.get_signless(32))
        result = nvvm.vote_sync(lanes, functools.reduce(arith.ori, bits), "any")
        return mgpu.FragmentedArray.splat(result, (), is_signed=False)

    return vote(conditions)
