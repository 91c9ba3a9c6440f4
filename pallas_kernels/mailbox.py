"""Where the warpgroups of two peers show each other a number for each of their rows."""

from typing import NamedTuple, Self

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
from jax import lax

from pallas_kernels.program import PEERS
from pallas_kernels.ring import Ref, store_anyhow
from pallas_kernels.tiers import Block


class Mailbox(NamedTuple):
    """A row of SMEM, and a barrier, for each warpgroup and its like in the other program."""

    numbers: Ref
    meetings: Ref

    @classmethod
    def types(cls, block: Block) -> Self:
        meetings = plgpu.ClusterBarrier(collective_axes=(PEERS,), num_barriers=block.shape[0])
        return cls(plgpu.SMEM(block.shape, block.dtype), meetings)

    def exchange(self, warpgroup: jax.Array, own: jax.Array) -> jax.Array:
        """Returns what the other program passes as `own`."""
        row = self.numbers.at[warpgroup]
        store_anyhow(row, own)
        self._meet(warpgroup)
        remote = plgpu.cluster_ref(row, {PEERS: 1 - lax.axis_index(PEERS)})
        other = plgpu.load(remote, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
        self._meet(warpgroup)  # Neither may write again, or end, while the other reads.
        return other

    def _meet(self, warpgroup: jax.Array) -> None:
        plgpu.commit_smem()  # One thread arrives for the whole warpgroup, so all must be done.
        plgpu.barrier_arrive(self.meetings.at[warpgroup])
        plgpu.barrier_wait(self.meetings.at[warpgroup])
