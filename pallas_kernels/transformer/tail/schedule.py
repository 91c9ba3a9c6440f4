"""The sizes of the kernels of a block's tail, and the SMEM that they take."""

from typing import Any, Literal, NamedTuple

from pallas_kernels import smem
from pallas_kernels.gemm.problem import BFLOAT16
from pallas_kernels.tiers import Block, cdiv

SIDE = 64  # Of a square: a consumer's rows, a chunk's features, and what one TMA copy moves.
CONSUMERS = 2
PEERS = 2  # The programs of a cluster, which get the weights from one read.
WIDTHS = 128, 256  # A consumer's registers hold the sums of its whole rows, and a chunk's.

Kind = Literal["forward", "saving", "backward"]  # "saving" is forward, for a gradient.


def squares(down: int, across: int) -> Block:
    """Returns a block of so many squares, as `wgmma` reads it."""
    return Block((down * SIDE, across * SIDE), BFLOAT16, SIDE, swizzled=True, tiled=True)


class TailScratch(NamedTuple):
    """A program's SMEM: the ring, each consumer's resident rows, and its staging buffers."""

    ring: Any
    resident: Any
    staging: Any


class TailSchedule(NamedTuple):
    """A launch of the tail, or of its gradient.

    Attributes:
      kind: Which kernel it is.
      rows: The batch times the positions.
      width: That of the residual stream.
      inner: That of the MLP's hidden layer.
      cores: Those of the device.
      normed: Whether the MLP norms its hidden layer.
      eps: That of every norm.
    """

    kind: Kind
    rows: int
    width: int
    inner: int
    cores: int = PEERS
    normed: bool = False
    eps: float = 0.0

    @property
    def tiles(self) -> int:
        """Work tiles. Each has the rows of one consumer in every peer."""
        return cdiv(self.rows, PEERS * SIDE)

    @property
    def wave(self) -> int:
        """The clusters that run at once."""
        return min(self.tiles, self.cores // PEERS)

    @property
    def clusters(self) -> int:
        """Those of the launch. Each wave's first consumers get work tiles before its second do.

        So a last wave that is half empty has one consumer at work on each core, and is shorter.
        """
        full, rest = divmod(self.tiles, CONSUMERS * self.wave)
        return full * self.wave + min(rest, self.wave)

    @property
    def chunks(self) -> int:
        return self.inner // SIDE

    @property
    def across(self) -> int:
        """The squares in a row of the residual stream."""
        return self.width // SIDE

    @property
    def staged(self) -> int:
        """The squares that a consumer stores for each chunk."""
        return {"forward": 0, "saving": 3, "backward": 2}[self.kind]

    @property
    def stages(self) -> int:
        """Those of the ring, of two squares each."""
        return 7 if self.kind == "saving" else 8

    @property
    def scratch(self) -> TailScratch:
        return TailScratch(
            smem.Stages.of([squares(2, 1)], self.stages, CONSUMERS, cluster_size=PEERS, parts=2),
            smem.Buffer(squares(1, self.across), (CONSUMERS,)),
            smem.Buffer(squares(1, 1), (CONSUMERS, self.staged)) if self.staged else None,
        )

    @property
    def smem_bytes(self) -> int:
        return smem.footprint(self.scratch)

    @property
    def obstacle(self) -> str | None:
        if self.width not in WIDTHS:
            return f"a row has {self.width:,} columns, and one program can hold 128 or 256"
        if self.inner % SIDE:
            return f"the hidden layer has {self.inner:,} columns, which is no multiple of {SIDE}"
        return None
