"""What a launch of the GEMM takes of an SM: warpgroups and registers."""

import dataclasses

from pallas_kernels.gemm.hopper.tiling import Tiling

# Of a thread's 240 at most. The rest hold addresses and the left operand.
ACCUMULATOR_REGISTERS = 192


@dataclasses.dataclass(frozen=True)
class Launch:
    """The warpgroups of a program, and how they share the registers of its SM."""

    tiling: Tiling

    @property
    def warpgroups(self) -> int:
        """The consumers, the producer and, if the right operand needs one, the converter."""
        return self.tiling.consumers + 1 + self.tiling.right.converts

    @property
    def accumulator_registers(self) -> int:
        """The registers that hold a consumer thread's sums.

        An epilogue that overlaps keeps the tile before as well, in bfloat16. A third term of the
        left operand counts too, because only two have room elsewhere.
        """
        tiling, (rows, columns) = self.tiling, self.tiling.register_block
        sums = rows * columns // 128
        third_term = (tiling.left.converts and tiling.left.terms > 2) * rows * tiling.depth // 256
        return tiling.accumulation.registers(sums) + tiling.needs.overlaps * sums // 2 + third_term

    @property
    def registers(self) -> tuple[int, int, int] | None:
        """The registers of a consumer's, the producer's and the converter's threads.

        It is None if an equal share is enough for the consumers.
        """
        equal_share = 512 // self.warpgroups // 8 * 8
        if self.warpgroups <= 2 or self.accumulator_registers + 64 <= equal_share:
            return None
        producer = 40 if self.tiling.left.unaligned else 24
        converter = 40 * self.tiling.right.converts
        rest = equal_share * self.warpgroups - producer - converter
        return min(240, rest // self.tiling.consumers // 8 * 8), producer, converter
