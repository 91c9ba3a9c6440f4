"""How attention is cut into tiles and steps on Hopper, and what those take on chip.

A program makes one *sweep* for one head. Each of its two consumers has a tile of 64 *own* rows, and
the rows that those are multiplied with are *streamed* past them, step by step. The queries are the
own rows, except in the sweep that makes the gradients of the keys and values.

A tile or a step that would pass the end of its sequence is moved back, to end with it. So nothing
is padded, and every read and write lies within its array.
"""

import dataclasses
from typing import Any, Literal, NamedTuple

import numpy as np

from pallas_kernels import smem
from pallas_kernels.gemm.problem import BFLOAT16, FLOAT32
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.tiers import SMEM_BYTES, Block, cdiv

HEAD_SIZES = 32, 64, 128
CONSUMERS = 2
REGISTERS = 216, 24, 56  # For a thread of a consumer, of the producer and of the converter.

Kind = Literal["forward", "by_queries", "by_keys"]
Dtypes = tuple[np.dtype, ...]  # Of an array's planes.

_CONVERTED_STAGES = 2  # One is written while the other is multiplied.
_MOST_STAGES = 4


class Scratch(NamedTuple):
    """A program's SMEM.

    Attributes:
      ring: The stages of the streamed arrays' planes, as they are stored.
      converted: The stages of their terms.
      own: For each own array, each consumer's terms.
    """

    ring: Any
    converted: Any
    own: Any


@dataclasses.dataclass(frozen=True)
class Schedule:
    """One sweep over every head of a batch."""

    kind: Kind
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    size: int
    key_dtypes: Dtypes
    value_dtypes: Dtypes
    is_causal: bool

    @property
    def by_keys(self) -> bool:
        return self.kind == "by_keys"

    @property
    def group(self) -> int:
        """The query heads that share a key head."""
        return self.heads // self.key_heads

    @property
    def own_length(self) -> int:
        return self.keys if self.by_keys else self.queries

    @property
    def streamed_length(self) -> int:
        return self.queries if self.by_keys else self.keys

    @property
    def own_heads(self) -> int:
        return self.key_heads if self.by_keys else self.heads

    @property
    def blocks(self) -> int:
        """The programs for one head."""
        return cdiv(self.own_length, CONSUMERS * WGMMA_ROWS)

    @property
    def span(self) -> int:
        """The streamed rows in one step. Of the widest heads, SMEM has room for fewer."""
        return 32 if self.size > 64 else 64

    @property
    def strip(self) -> int:
        """The columns of a swizzled strip. `wgmma` contracts over whole strips' lengths."""
        return min(self.size, self.span)

    @property
    def scratch(self) -> Scratch:
        options = map(self._scratch, range(_MOST_STAGES, 0, -1))
        return next(scratch for scratch in options if smem.footprint(scratch) <= SMEM_BYTES)

    @property
    def streamed_dtypes(self) -> list[Dtypes]:
        return self._dtypes[not self.by_keys]

    def plane_block(self, dtype: np.dtype) -> Block:
        return Block((self.span, self.size), dtype, self.size)

    @property
    def _dtypes(self) -> tuple[list[Dtypes], list[Dtypes]]:
        """Those of the queries and the result's cotangent, and those of the keys and values."""
        return [(FLOAT32,)] * (1 + (self.kind != "forward")), [self.key_dtypes, self.value_dtypes]

    def _scratch(self, stages: int) -> Scratch:
        def terms(dtypes: Dtypes, rows: int) -> list[Block]:
            block = Block((rows, self.size), BFLOAT16, self.strip, swizzled=True, tiled=True)
            return [block] * count_terms(dtypes)

        planes = [self.plane_block(dtype) for dtypes in self.streamed_dtypes for dtype in dtypes]
        made = [block for dtypes in self.streamed_dtypes for block in terms(dtypes, self.span)]
        return Scratch(
            smem.Stages.of(planes, stages, consumers=1),
            smem.Stages.of(made, _CONVERTED_STAGES, CONSUMERS, by_tma=False),
            [
                [smem.Buffer(block, (CONSUMERS,)) for block in terms(dtypes, WGMMA_ROWS)]
                for dtypes in self._dtypes[self.by_keys]
            ],
        )


def count_terms(dtypes: Dtypes) -> int:
    """A bfloat16 has no residual."""
    return 1 if dtypes == (BFLOAT16,) else 2
