"""The converter's work: it makes terms of a block's planes, from SMEM to SMEM."""

from collections.abc import Callable, Sequence

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu

from pallas_kernels.bits import Planes
from pallas_kernels.gpu.layouts import contiguous_layout
from pallas_kernels.gpu.ring import Ref, window


def convert(
    planes: Sequence[Ref],
    made: Sequence[Ref],
    split: Callable[[list[jax.Array]], Planes],
    width: int,
) -> None:
    """Writes the last terms of `split(planes)` to `made`, in strips of `width` columns."""
    panels, rows, columns = made[0].shape
    height = min(
        rows, 1024 // width
    )  # A few rows at a time, because a converter has few registers.
    layout = contiguous_layout(height, width)
    for row in range(0, rows, height):
        for column in range(0, panels * columns, width):
            parts = [window(ref, row, column, (height, width))[0] for ref in (*planes, *made)]
            sources, destinations = parts[: len(planes)], parts[len(planes) :]
            terms = split([plgpu.load(ref, layout=layout, optimized=False) for ref in sources])
            for ref, term in zip(destinations, terms[-len(made) :], strict=True):
                ref[...] = term
