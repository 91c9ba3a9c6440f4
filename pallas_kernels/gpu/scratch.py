"""Turns a kernel's description of its SMEM into the scratch types that Pallas allocates."""

from typing import Any

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu

from pallas_kernels import smem
from pallas_kernels.gpu.ring import CLUSTER, Ring, transforms


def allocate(scratch: Any) -> Any:
    """Replaces each `smem` record in a pytree by its scratch type. Other leaves are kept."""
    return jax.tree.map(_scratch_type, scratch)


def _scratch_type(record: Any) -> Any:
    match record:
        case smem.Buffer(block, copies):
            shape = (*copies, block.panels, block.shape[0], block.shape[1] // block.panels)
            return plgpu.SMEM(shape, block.dtype, transforms=transforms(block))
        case smem.Numbers(block):
            return plgpu.SMEM(block.shape, block.dtype)
        case smem.Barriers(count, arrivals, shared=True):
            return plgpu.ClusterBarrier(
                collective_axes=(CLUSTER,), num_arrivals=arrivals, num_barriers=count
            )
        case smem.Barriers(count, arrivals):
            return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count)
        case smem.Stages(buffers, full, empty):
            return Ring(*allocate((buffers, full, empty)))
    return record
