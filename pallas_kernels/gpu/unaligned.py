"""Copies blocks to SMEM from matrices whose rows do not start on multiples of 16 bytes.

TMA and `cp.async` both move aligned chunks of 16 bytes. So `cp.async` copies each row of a block as
the chunks that cover it, into a buffer whose rows end as far into a chunk as the matrix's do
(`tiers.unaligned_block`). There the block is an ordinary matrix again, which starts a few columns
into the buffer, and which threads can load one value at a time.

If a chunk had 4 values and the matrix rows of 4 n + 1, a buffer for rows of 4 would have rows of 9:

    |a a a a|. . . .|. b b b|b . . .|. . c c|c c . .|
"""

from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.numpy as jnp

from pallas_kernels.gpu import ptx
from pallas_kernels.gpu.ring import Index, Ref
from pallas_kernels.tiers import CHUNK_BYTES

_LINE_BYTES = 128  # Of the caches. With each request inside one line, a product is a tenth faster.


class Window(NamedTuple):
    """The block of this `shape` that starts at `corner`, a (matrix, row, column) of `stack`."""

    stack: Ref
    corner: tuple[Index, Index, Index]
    shape: tuple[int, int]

    def fetch(self, buffer: Ref) -> None:
        """Starts to copy it to `buffer`. What lies beyond the matrix's edges becomes zeros."""
        (rows, columns), (matrix, top, left) = self.stack.shape[1:], self.corner
        (height, width), itemsize = self.shape, self.stack.dtype.itemsize
        chunk, line = CHUNK_BYTES // itemsize, _LINE_BYTES // itemsize
        down = min(height, ptx.THREADS * chunk // line)  # The rows that are copied at once.
        across, thread = ptx.THREADS // down, ptx.thread_numbers()
        own_row, own_chunk = thread >> (across.bit_length() - 1), thread & (across - 1)

        def size(i: jax.Array, j: jax.Array) -> jax.Array:
            """Returns the bytes to read for the chunk at (`i`, `j`) of the block, or else −1."""
            inside = jnp.minimum(jnp.maximum(columns - left - j, 0), chunk) * itemsize
            return jnp.where((j > -chunk) & (j < width), jnp.where(top + i < rows, inside, 0), -1)

        @pl.loop(0, height, step=down, unroll=min(2, height // down))
        def _(first: jax.Array) -> None:
            i = first + own_row
            j = own_chunk * chunk - self._misalignment(i, line)
            sizes = [size(i, j + skip) for skip in range(0, width + line - 1, across * chunk)]
            place = i * buffer.shape[-1] + self._misalignment(0, chunk) + j
            source = matrix * rows + top + i, left + j
            ptx.copy_chunks(self.stack, *source, buffer, place, sizes, across * chunk)

    def view(self, buffer: Ref) -> Ref:
        """Returns its part of a buffer that `fetch` fills."""
        start = self._misalignment(0, CHUNK_BYTES // self.stack.dtype.itemsize)
        return buffer.at[..., : self.shape[0], pl.ds(start, self.shape[1])]

    def _misalignment(self, i: Index, unit: int) -> Index:
        """Returns how far past a multiple of `unit` values its row `i` starts in the stack."""
        (_, rows, columns), (matrix, top, left) = self.stack.shape, self.corner
        return ((matrix * rows + top + i) * columns + left) & (unit - 1)  # Overflow does no harm.


def wait(pending: int) -> None:
    """Makes a group of the copies since the last call, and waits for all but `pending` groups."""
    ptx.commit_copies()
    ptx.wait_for_copies(pending)
