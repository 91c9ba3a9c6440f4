"""How attention is cut into blocks, and what those take on chip.

A consumer works on a tile of 64 rows of one head: its *own* rows. A short head lies in SMEM whole.
Of a long one, the rows that the own ones are multiplied with are *streamed*, step by step.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from pallas_kernels import smem
from pallas_kernels.gemm.problem import BFLOAT16
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.tiers import Block, cdiv

HEAD_SIZE = 64  # A head's row is then one swizzled strip.
SPAN = 64  # The streamed rows in one step. Registers cannot hold the scores of more.
STAGES = 4, 2, 1  # The preferred number, and the smaller ones.

_LONGEST_SHORT = 128  # Registers can hold the scores of so many keys.
_LONGEST_KEPT = 1024  # SMEM can hold so many rows beside the rings.
_COST_OF_NOT_KEEPING = 1.15  # Measured at 901 positions.
_FLOAT32 = np.dtype(np.float32)


def _rows(rows: int) -> Block:
    return Block((rows, HEAD_SIZE), BFLOAT16, HEAD_SIZE, swizzled=True, tiled=True)


STAGING_BLOCK = _rows(WGMMA_ROWS)  # A consumer's staging buffer, from which TMA stores its result.


class ShortScratch(NamedTuple):
    """A short kernel's SMEM. A stage of the ring is first full, and then `prepared`.

    `exchange` holds the parts of a `WarpgroupExchange`, in which the gradient's queries hand its
    keys one sum for each row.
    """

    ring: Any
    prepared: Any
    staging: Any
    exchange: Any

    @property
    def prepared_ring(self) -> Any:
        return self.ring._replace(full=self.prepared)


class LongScratch(NamedTuple):
    """A long kernel's SMEM. A stage of the `first` ring is full, and then `prepared`."""

    own: Any
    first: Any
    prepared: Any
    second: Any
    staging: Any

    @property
    def prepared_ring(self) -> Any:
        return self.first._replace(full=self.prepared)


@dataclasses.dataclass(frozen=True)
class ShortSchedule:
    """The forward or the backward kernel for heads that fit in one stage of a ring."""

    positions: int
    max_stages: int
    is_backward: bool

    @property
    def tiles(self) -> int:
        return cdiv(self.positions, WGMMA_ROWS)

    @property
    def padded_length(self) -> int:
        return self.tiles * WGMMA_ROWS

    @property
    def stages(self) -> int:
        """SMEM has no room for a fourth stage that also holds the output's gradient."""
        return min(self.max_stages, 3) if self.is_backward else self.max_stages

    @property
    def team_size(self) -> int:
        """Consumers that share a head. The gradient has one for queries and one for keys a tile."""
        return 2 * self.tiles if self.is_backward else self.tiles

    @property
    def teams(self) -> int:
        """Heads in hand at once. A head is mostly waits, which a second one fills.

        A team must meet every phase of its barriers, so each has stages of its own in the ring.
        """
        return 2 if self.stages % 2 == 0 and not self.is_backward else 1

    @property
    def consumers(self) -> int:
        return self.teams * self.team_size

    @property
    def warpgroups(self) -> int:
        return self.consumers + 1

    @property
    def registers(self) -> tuple[int, int] | None:
        """For a thread of a consumer and of the producer. Fewer consumers start with enough."""
        return (112, 32) if self.consumers == 4 else None

    @property
    def blocks(self) -> list[Block]:
        """A stage: the queries, the keys, the values and, going backward, the output's gradient."""
        return [_rows(self.padded_length)] * (4 if self.is_backward else 3)

    @property
    def scratch(self) -> ShortScratch:
        sums = Block((2, self.padded_length), _FLOAT32, self.padded_length)
        return ShortScratch(
            smem.Stages.of(self.blocks, self.stages, self.team_size),
            smem.Barriers(self.stages, arrivals=self.team_size),
            smem.Buffer(STAGING_BLOCK, (self.consumers,)),
            (smem.Numbers(sums), smem.Barriers(arrivals=self.tiles)) if self.is_backward else None,
        )

    @property
    def smem_bytes(self) -> int:
        return smem.footprint(self.scratch)

    def count_work_items(self, heads: int) -> int:
        return heads

    def cost(self, heads: int, cores: int) -> float:
        return cdiv(heads, cores)


@dataclasses.dataclass(frozen=True)
class LongSchedule:
    """The forward or the backward kernel for longer heads.

    A *pass* takes a block of own rows, a tile for each consumer, through all streamed rows. The
    first of the two streamed arrays has to be normed and rotated. If the schedule `keeps` that one
    in SMEM, a work item is all passes of a head, and it is prepared once. If not, it is one pass.
    """

    positions: int
    stages: int
    is_backward: bool
    keeps: bool

    @property
    def consumers(self) -> int:
        """The gradient needs the registers of the third."""
        return 2 if self.is_backward else 3

    @property
    def warpgroups(self) -> int:
        return self.consumers + 2

    @property
    def registers(self) -> tuple[int, int, int]:
        """For a thread of a consumer, of the producer and of the converter."""
        return 208 if self.is_backward else 128, 24, 72

    @property
    def own_rows(self) -> int:
        return self.consumers * WGMMA_ROWS

    @property
    def blocks(self) -> int:
        """The blocks of own rows in a head."""
        return cdiv(self.positions, self.own_rows)

    @property
    def padded_length(self) -> int:
        return self.blocks * self.own_rows

    @property
    def passes(self) -> int:
        """In a work item."""
        return self.blocks if self.keeps else 1

    @property
    def steps(self) -> int:
        return cdiv(self.positions, SPAN)

    @property
    def ragged_rows(self) -> int:
        """The rows in the last block of streamed ones."""
        return self.positions - (self.steps - 1) * SPAN

    @property
    def own_blocks(self) -> list[Block]:
        return [_rows(self.own_rows)] * (2 if self.is_backward else 1)

    @property
    def prepared_block(self) -> Block:
        return _rows(SPAN)

    @property
    def prepared_stages(self) -> int:
        return self.steps if self.keeps else self.streamed_stages

    @property
    def streamed_stages(self) -> int:
        """The gradient holds a step's rows through the next step."""
        return max(self.stages, 2) if self.is_backward else self.stages

    @property
    def streamed_blocks(self) -> list[Block]:
        """The second streamed array's and, going backward, two numbers for each of its rows."""
        numbers = Block((1, SPAN), _FLOAT32, SPAN)
        return [_rows(SPAN), *[numbers] * (2 if self.is_backward else 0)]

    @property
    def scratch(self) -> LongScratch:
        return LongScratch(
            smem.Stages.of(self.own_blocks, 1, self.consumers),  # They go to registers at once.
            smem.Stages.of([self.prepared_block], self.prepared_stages, self.consumers),
            smem.Barriers(self.prepared_stages),
            smem.Stages.of(self.streamed_blocks, self.streamed_stages, self.consumers),
            smem.Buffer(STAGING_BLOCK, (self.consumers,)),
        )

    @property
    def smem_bytes(self) -> int:
        return smem.footprint(self.scratch)

    def count_work_items(self, heads: int) -> int:
        return heads * self.blocks // self.passes

    def cost(self, heads: int, cores: int) -> float:
        """Returns the time in passes. Keeping makes them faster, but few heads leave cores idle."""
        waves = cdiv(self.count_work_items(heads), cores)
        return waves * (self.passes if self.keeps else _COST_OF_NOT_KEEPING)


AttentionSchedule = ShortSchedule | LongSchedule


def schedules(positions: int, stages: int, is_backward: bool) -> list[AttentionSchedule]:
    """Returns the ways to launch a kernel with so many stages. The first takes the most SMEM."""
    if is_short(positions):
        return [ShortSchedule(positions, stages, is_backward)]
    can_keep = stages == STAGES[0] and positions <= _LONGEST_KEPT
    keeps = [True, False] if can_keep else [False]
    return [LongSchedule(positions, stages, is_backward, each) for each in keeps]


def is_short(positions: int) -> bool:
    return positions <= _LONGEST_SHORT


def padded_length(positions: int) -> int:
    """Returns the rows that either kernel touches in an array of a number for each query."""
    return max(schedules(positions, 1, way)[0].padded_length for way in (False, True))
