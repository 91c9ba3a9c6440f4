"""Accumulation policies: how a scheme's passes are summed along K.

Tensor cores truncate as they accumulate. Hopper's add 16 products and the accumulator at once. They
cut each of the 17 to 2⁻²⁵ of the largest, and the sum to float32 (Khattak and Mikaitis, arXiv
2512.07004). So each product in a run can cost 21/16 · 2⁻²⁵ of the run's sum of magnitudes. To
*flush* an accumulator is to add it, with proper rounding, to a total in other registers.

Each policy owns its order of K, its registers and its cost. It runs through a `Mainloop`, so this
module needs no Pallas.
"""

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import bits
from pallas_kernels.gemm.blocks import finite_part
from pallas_kernels.tiers import cdiv

Index = int | jax.Array
Accumulator = Any  # A ref to the registers that `wgmma` adds to.
Store = Callable[[], None]  # Starts to store one subtile of the tile before.


class Mainloop(Protocol):
    """The pipeline steps of one tile, numbered from 0. `mainloop.Steps` documents each method."""

    @property
    def k_blocks(self) -> int: ...
    @property
    def block_k(self) -> int: ...
    def zeros(self, dtype: DTypeLike) -> jax.Array: ...
    def with_accumulator(self, body: Callable[[Accumulator], jax.Array]) -> jax.Array: ...
    def sum_all(self, deferred: Sequence[Store]) -> jax.Array: ...
    def add_run(self, first: Index, last: Index, sums: jax.Array) -> jax.Array: ...
    def sum_chunk(self, chunk: jax.Array, length: int, cross: Accumulator) -> jax.Array: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Accumulation(abc.ABC):
    """A way to sum passes.

    Attributes:
      longest_k: The most of K that one program sums. A longer K is split between programs.
      waits: Whether each step waits for its own products. If not, they run on into the next step,
        so their operands cannot be in registers.
      sweeps: The number of pipeline steps for each block of K.
    """

    longest_k: int = 65_536

    waits: ClassVar[bool] = False
    sweeps: ClassVar[int] = 1

    @property
    def longest_run(self) -> int:
        """The most of K that the leading pass adds to one accumulator."""
        return self.longest_k

    @abc.abstractmethod
    def registers(self, sums: int) -> int:
        """Returns the registers that a thread needs in order to make so many sums."""

    @abc.abstractmethod
    def run(self, mainloop: Mainloop, deferred: Sequence[Store]) -> jax.Array:
        """Returns a tile's float32 sums, and starts each of the `deferred` stores."""

    def order(self, step: jax.Array, k_blocks: int, block_k: int) -> tuple[jax.Array, Index | None]:
        """Returns the block of K that a step loads, and which term. None stands for every term."""
        return step, None

    def slowdown(self, columns: int) -> float:
        """Returns its time for a tile of this width, as a multiple of the cost model's."""
        return 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class Unflushed(Accumulation):
    """One pass into one accumulator. Only this policy has registers left for deferred stores."""

    def registers(self, sums: int) -> int:
        return sums

    def slowdown(self, columns: int) -> float:
        return 1 if columns > 128 else 1.15

    def run(self, mainloop: Mainloop, deferred: Sequence[Store]) -> jax.Array:
        return mainloop.sum_all(deferred)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Together(Accumulation):
    """Each step makes every pass. The leading pass is flushed, and the small cross passes are not.

    Attributes:
      flush_k: The length of K between two flushes.
      cross_scale: The factor by which the sum of the cross passes is multiplied at the end.
    """

    flush_k: int
    cross_scale: float = 1

    waits = True

    @property
    def longest_run(self) -> int:
        return self.flush_k

    def registers(self, sums: int) -> int:
        return 3 * sums  # The leading pass, its total and the cross passes.

    def run(self, mainloop: Mainloop, deferred: Sequence[Store]) -> jax.Array:
        assert not deferred
        length = self.flush_k // mainloop.block_k

        def sum_chunks(cross: Accumulator) -> jax.Array:
            total = lax.fori_loop(
                0,
                cdiv(mainloop.k_blocks, length),
                lambda chunk, total: total + mainloop.sum_chunk(chunk, length, cross),
                mainloop.zeros(jnp.float32),
            )
            small = finite_part(cross[...])
            return total + (small if self.cross_scale == 1 else small * self.cross_scale)

        return mainloop.with_accumulator(sum_chunks)


@dataclasses.dataclass(frozen=True, kw_only=True)
class InTurn(Accumulation):
    """Two passes that share no term take turns in one accumulator, with a bfloat16 total.

    A wide tile leaves no registers for a float32 total. What bfloat16 cannot hold stays in the
    accumulator, so accumulator + total is the same before and after a flush. Each chunk of K is
    swept once for each pass. The small pass goes first, while the accumulator is small too.

    Attributes:
      flush_k: The length of K from the start of a chunk's leading pass to the flush.
      swings: Whether a flush moves too much, so that flushes can be rarer. If each chunk adds 5
        units to the sums, the flush comes when they reach 3, and moves 5. The chunk's other 2 then
        bring the accumulator from −2 back to zero.
    """

    flush_k: int
    swings: bool = False

    sweeps = 2

    @property
    def longest_run(self) -> int:
        return self.flush_k

    def registers(self, sums: int) -> int:
        return sums + sums // 2

    def slowdown(self, columns: int) -> float:
        return 1.04 if columns > 128 else 1.22  # Narrow tiles load more for their arithmetic.

    def order(self, step: jax.Array, k_blocks: int, block_k: int) -> tuple[jax.Array, Index | None]:
        chunk, _ = self._chunk_and_lead(block_k)
        number, offset = lax.div(step, jnp.int32(2 * chunk)), lax.rem(step, jnp.int32(2 * chunk))
        length = jnp.minimum(k_blocks - number * chunk, chunk)
        sweep = (offset >= length).astype(jnp.int32)
        return number * chunk + offset - sweep * length, 1 - sweep

    def run(self, mainloop: Mainloop, deferred: Sequence[Store]) -> jax.Array:
        assert not deferred
        k_blocks, (chunk, lead) = mainloop.k_blocks, self._chunk_and_lead(mainloop.block_k)

        def end_of(run: Index) -> Index:
            """Returns the step at which a run ends, in a flush or at the end of the tile."""
            least = min if isinstance(run, int) else jnp.minimum
            small, leading = (run + 1) * chunk, run * chunk + lead
            return least(small, k_blocks) + least(leading, k_blocks)

        def flush_and_add(run: jax.Array, state: tuple[jax.Array, jax.Array]) -> Any:
            sums, old = state[0], bits.join([state[1]])
            total = (old + sums * (chunk / lead)).astype(jnp.bfloat16)
            # Without the barriers, the compiler keeps the total in float32 as well, and spills.
            sums, total = lax.optimization_barrier((sums + (old - bits.join([total])), total))
            sums = mainloop.add_run(end_of(run - 1), end_of(run), sums)
            return lax.optimization_barrier((sums, total))

        sums = mainloop.add_run(0, end_of(0), mainloop.zeros(jnp.float32))
        if k_blocks <= lead:
            return sums
        state = lax.optimization_barrier((sums, mainloop.zeros(jnp.bfloat16)))
        sums, total = lax.fori_loop(1, 1 + cdiv(k_blocks - lead, chunk), flush_and_add, state)
        return sums + bits.join([total])

    def _chunk_and_lead(self, block_k: int) -> tuple[int, int]:
        """Returns the blocks in a chunk, and how many of its leading pass precede the flush."""
        blocks = self.flush_k // block_k
        chunk = blocks * 5 // 3
        return (chunk, chunk * 3 // 5) if self.swings else (blocks, blocks)
