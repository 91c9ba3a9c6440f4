"""Describes a kernel's shared memory without Pallas, so that a planner can size it.

A kernel lists its SMEM once, as a pytree of these records. `footprint` gives the bytes of that
list, and `gpu.launch.run` allocates it and passes the kernel the same pytree with refs in place.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

import jax

from pallas_kernels import tiers
from pallas_kernels.tiers import Block


@dataclasses.dataclass(frozen=True)
class Buffer:
    """Copies of a block. The kernel indexes them `[*copies, panel, row, column]`."""

    block: Block
    copies: tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Numbers:
    """One plain array, which the kernel indexes `[row, column]`."""

    block: Block


@dataclasses.dataclass(frozen=True)
class Barriers:
    """Barriers that each wait for `arrivals`, from every program of the cluster if `shared`."""

    count: int = 1
    arrivals: int = 1
    shared: bool = False


@dataclasses.dataclass(frozen=True)
class Stages:
    """The stages of some blocks, and their barriers. The kernel gets a `gpu.ring.Ring`."""

    buffers: Sequence[Buffer]
    full: Barriers
    empty: Barriers

    @classmethod
    def of(
        cls,
        blocks: Sequence[Block],
        stages: int,
        consumers: int,
        *,
        by_tma: bool = True,
        cluster_size: int = 1,
        parts: int = 1,
    ) -> Self:
        """Returns a ring that TMA fills, or else a warpgroup with ordinary stores.

        The programs of a cluster multicast to each other, so a stage is empty only when all of
        them have released it. With `parts`, fill the ring through `Ring.split_last_block`.
        """
        copies = sum(block.panels for block in blocks) + (parts - 1) * blocks[-1].panels
        return cls(
            [Buffer(block, (stages,)) for block in blocks],
            full=Barriers(stages, copies if by_tma else 1),
            empty=Barriers(stages, consumers, shared=cluster_size > 1),
        )


def footprint(scratch: Any) -> int:
    """Returns the bytes of SMEM that a pytree of these records takes."""
    buffers, barriers, records = [], 0, jax.tree.leaves(scratch)
    while records:
        match records.pop():
            case Buffer(block, copies):
                buffers.append((math.prod(copies), block))
            case Numbers(block):
                buffers.append((1, block))
            case Barriers(count):
                barriers += count
            case Stages(blocks, full, empty):
                records += [*blocks, full, empty]
    return tiers.footprint(buffers, barriers)
