"""What Hopper can do and Pallas has no operation for. The interpreter needs a stand-in for each."""

import dataclasses
import functools
from typing import Any

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith, nvvm, vector

from pallas_kernels.hopper.ring import Ref

_ALL_LANES = 0xFFFFFFFF


def untiled(buffer: Ref) -> Ref:
    """Returns a view of a whole tiled buffer, one strip wide, into which TMA copies row by row.

    TMA copies tiles only from a matrix that is made of whole tiles. But the tiles of a single strip
    lie in SMEM just as its rows would, so `wgmma` can read what is copied through this view.
    """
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
