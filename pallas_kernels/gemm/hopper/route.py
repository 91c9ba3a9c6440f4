"""The way by which one operand reaches the tensor cores."""

import dataclasses

from pallas_kernels.gemm.problem import MatrixType


@dataclasses.dataclass(frozen=True)
class Route:
    """What happens to an operand between HBM and `wgmma`.

    Attributes:
      index: 0 for A, and 1 for B.
      stored: How the caller stores it.
      loaded: The planes that one pipeline step loads. They are terms unless the GEMM `converts`.
      terms: The number of terms that the scheme splits each value into.
      kept: The number of its first planes that are terms as they are.
      size: Its length along the axis that is not contracted.
      block: The length of a block along that axis.
      packs: Whether the scheme's packer makes the terms, before the GEMM.
      converts: Whether the GEMM makes the terms.
      unaligned: Whether `cp.async` reads it in place, because TMA could copy it only if padded.
    """

    index: int
    stored: MatrixType
    loaded: MatrixType
    terms: int
    kept: int
    size: int
    block: int
    packs: bool
    converts: bool
    unaligned: bool = False

    @property
    def transposes(self) -> bool:
        """Whether it is first copied into the other storage order."""
        return self.loaded.k_major != self.stored.k_major
