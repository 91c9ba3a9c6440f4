"""How token mixing is cut into blocks, and what those take on chip.

A *tile* is all positions of 64 features of one sequence. A *chunk* is some columns of SwiGLU's
result, with the gate's, up's and the down product's weights for them.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

from pallas_kernels import smem
from pallas_kernels.gemm.problem import BFLOAT16
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.tiers import Block, cdiv, round_up

Kernel = Literal["forward", "backward", "weight_gradient"]

CONSUMERS = 2
MOST_POSITIONS = 128  # The weights' gradients then take 192 of a thread's 255 registers.
STAGES = 4, 3, 2  # The preferred number, and the smaller ones.

_STRIP = 32  # `wgmma` contracts over whole strips, and 82 positions waste less of 96 than of 128.


class MixerScratch(NamedTuple):
    """The SMEM of a program. In the ring `own`, each consumer has one stage to itself."""

    own: Any
    streamed: Any
    staging: Any


@dataclasses.dataclass(frozen=True)
class MixerSchedule:
    """One of the kernels, for a mixer of some size, with up to `stages` in a ring."""

    kernel: Kernel
    positions: int
    intermediate: int
    stages: int

    @property
    def length(self) -> int:
        """The positions, padded as the columns of a product."""
        return round_up(self.positions, 8)

    @property
    def depth(self) -> int:
        """The positions, padded as the axis that a product contracts."""
        return round_up(self.positions, _STRIP)

    @property
    def chunk(self) -> int:
        """The columns in a chunk. The stream's gradient has registers for fewer."""
        return 32 if self.kernel == "backward" else WGMMA_ROWS

    @property
    def chunks(self) -> int:
        """There are as many for each consumer, who may keep them apart."""
        return CONSUMERS * cdiv(self.intermediate, CONSUMERS * self.chunk)

    @property
    def span(self) -> int:
        """The features in one step of the weights' gradients: as many as registers are left for."""
        return 64 if self.length <= 104 else 32

    @property
    def streamed_stages(self) -> int:
        """A fourth stage of the forward kernel's wide chunks would not fit."""
        return min(self.stages, 3) if self.kernel == "forward" else self.stages

    @property
    def chunk_block(self) -> Block:
        return self._operand(3 * self.chunk)

    @property
    def tile_block(self) -> Block:
        return Block((self.length, WGMMA_ROWS), BFLOAT16, WGMMA_ROWS, swizzled=True)

    @property
    def own_blocks(self) -> list[Block]:
        """What one consumer has to itself: a tile of each input, or else a chunk."""
        if self.kernel == "weight_gradient":
            return [self.chunk_block]
        return [self.tile_block] * (1 if self.kernel == "forward" else 4)

    @property
    def streamed_blocks(self) -> list[Block]:
        """What the consumers share in a step: a chunk, or else a span of each input."""
        if self.kernel == "weight_gradient":
            return [self._operand(self.span)] * 2
        return [self.chunk_block]

    @property
    def scratch(self) -> MixerScratch:
        """The weights' gradients are stored from registers, and need no staging buffers."""
        return MixerScratch(
            smem.Stages.of(self.own_blocks, stages=CONSUMERS, consumers=1),
            smem.Stages.of(self.streamed_blocks, self.streamed_stages, CONSUMERS),
            smem.Buffer(self.tile_block, (CONSUMERS,))
            if self.kernel != "weight_gradient"
            else None,
        )

    @property
    def smem_bytes(self) -> int:
        return smem.footprint(self.scratch)

    def _operand(self, columns: int) -> Block:
        return Block((self.depth, columns), BFLOAT16, _STRIP, swizzled=True, tiled=True)


def obstacle(positions: int, hidden: int) -> str | None:
    """Says why the kernels cannot take a stream of this size, if they cannot."""
    if positions > MOST_POSITIONS:
        return f"a sequence has {positions:,} positions, and registers hold {MOST_POSITIONS}"
    if hidden % (unit := CONSUMERS * WGMMA_ROWS):
        return f"a position has {hidden:,} features, and tiles need a multiple of {unit}"
    return None
