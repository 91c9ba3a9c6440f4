"""Exchanges through SMEM, in which warpgroups pass each other a number for each row."""

from typing import NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
from jax import lax

from pallas_kernels.gpu.ring import CLUSTER, Index, Ref, store_unoptimized


class WarpgroupExchange(NamedTuple):
    """A row of SMEM that a program's warpgroups fill together, and then all read, round by round.

    Rounds take turns at the rows. Two suffice, since no warpgroup can get further ahead than one.
    """

    numbers: Ref
    posted: Ref

    def post(self, round_: Index, start: Index, own: jax.Array) -> None:
        store_unoptimized(self.numbers.at[round_ & 1, pl.ds(start, len(own))], own)
        _arrive(self.posted)

    def wait(self, round_: Index) -> Ref:
        plgpu.barrier_wait(self.posted)
        return self.numbers.at[round_ & 1]


class ClusterExchange(NamedTuple):
    """A row of SMEM, and a barrier, for each warpgroup and its peer in a cluster of two."""

    numbers: Ref
    meetings: Ref

    def exchange(self, warpgroup: jax.Array, own: jax.Array) -> jax.Array:
        """Passes `own`, a number for each row, to the peer program, and returns the peer's."""
        row = self.numbers.at[warpgroup]
        store_unoptimized(row, own)
        self._meet(warpgroup)
        remote = plgpu.cluster_ref(row, {CLUSTER: 1 - lax.axis_index(CLUSTER)})
        other = plgpu.load(remote, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)
        self._meet(warpgroup)  # Neither may write again, or end, while the other reads.
        return other

    def _meet(self, warpgroup: jax.Array) -> None:
        _arrive(self.meetings.at[warpgroup])
        plgpu.barrier_wait(self.meetings.at[warpgroup])


def _arrive(barrier: Ref) -> None:
    plgpu.commit_smem()  # One thread arrives for the whole warpgroup, so all must be done.
    plgpu.barrier_arrive(barrier)
