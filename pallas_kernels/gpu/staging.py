"""The staged store: values go from registers to a buffer in SMEM, and TMA takes them to HBM."""

from collections.abc import Sequence

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu

from pallas_kernels.gpu.ring import Ref, store_unoptimized


def stage(
    buffers: Sequence[Ref], values: Sequence[jax.Array], pending: int = 0, optimized: bool = True
) -> None:
    """Writes each of `values` to its buffer, where TMA and `wgmma` can then read it.

    Args:
      buffers: Views of SMEM. The values are converted to their type.
      values: An array for each buffer.
      pending: The number of this warpgroup's latest stores that use other buffers. All earlier
        stores are waited for, until they have read theirs.
      optimized: Whether the writes must be free of bank conflicts.
    """
    plgpu.wait_smem_to_gmem(pending, wait_read_only=True)
    for buffer, value in zip(buffers, values, strict=True):
        if optimized:
            buffer[...] = value.astype(buffer.dtype)
        else:
            store_unoptimized(buffer, value.astype(buffer.dtype))
    plgpu.commit_smem()


def store(values: jax.Array, buffer: Ref, destination: Ref, source: Ref | None = None) -> None:
    """Starts to store `values` in `destination`, through `buffer`. TMA drops what is past the edge.

    `source` is the view of the buffer that TMA reads, if that is another one, such as its
    transpose.
    """
    stage([buffer], [values])
    plgpu.copy_smem_to_gmem(buffer if source is None else source, destination)
