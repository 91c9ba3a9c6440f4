"""The tier manager: it plans where each kernel of the model keeps its operands.

It is a planner and not a log. A log that is written under `jit` sees one event for any number of
executions, so events are counted from the workload, and the plan decides what is launched.

"L" and "H" name two things. `Tier.L` and `Tier.H` are memory tiers, on chip and in HBM. `Plan.L`
and `Plan.H` are the model's levels, fast and slow. A routing says in which tier each level runs.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Literal, Self, get_args

import jax
import jax.numpy as jnp

import pallas_kernels
from flyte_jax.internal import terminal
from hrm.tiers.events import MemoryEvent, TierStats
from hrm.tiers.workload import Workload
from pallas_kernels import Tier, transformer
from pallas_kernels.transformer import SMEM_BYTES, Implementation, Needs, RowOp, Tiling

Routing = Literal["split", "L", "H"]


@dataclasses.dataclass(frozen=True)
class MemoryTierManager:
    """An immutable planner. Each step of planning returns a manager with more events.

    Attributes:
      sram_bytes: The on-chip budget of one program. Each launch has all of it, because nothing on
        chip outlives a launch.
      events: What has been decided so far.
    """

    sram_bytes: int = SMEM_BYTES
    events: tuple[MemoryEvent, ...] = ()

    def __post_init__(self) -> None:
        if type(self.sram_bytes) is not int or not 0 < self.sram_bytes <= SMEM_BYTES:
            raise ValueError(
                f"Got sram_bytes={self.sram_bytes!r}. Give a whole number of bytes, from 1 to the "
                f"{SMEM_BYTES:,} that Hopper has."
            )

    def plan(
        self,
        workload: Workload,
        routing: Routing = "L",
        implementation: Implementation | None = None,
    ) -> "Plan":
        """Returns the kernels that each level of the model launches, with the events behind them.

        Args:
          workload: From `hrm.workload`.
          routing: "L" or "H" puts both levels in that memory tier. "split" puts the L level in the
            L tier and the H level in the H tier. The L tier fuses as far as it fits.
          implementation: The back end that must run, or None for the fastest that applies.
        """
        if routing not in get_args(Routing):
            raise ValueError(f"Unknown {routing=}. Use one of {', '.join(get_args(Routing))}.")
        dtype, rows = jnp.dtype(workload.dtype), workload.rows
        sizes = rows, workload.hidden, workload.intermediate, workload.heads
        trips = workload.l_blocks, workload.h_blocks, workload.handovers
        if dtype not in (jnp.bfloat16, jnp.float32) or min(sizes) < 1 or min(trips) < 0:
            raise ValueError(f"Got {workload}. Use positive sizes, and bfloat16 or float32.")
        if workload.mixer_intermediate and not workload.positions:
            raise ValueError(f"Got {workload}. Give the positions that its token mixer mixes.")
        ops = transformer.row_operations(workload.layer, dtype)
        state, inner = rows * workload.hidden, rows * workload.intermediate

        manager, levels = self, []
        for level, blocks in ("L", workload.l_blocks), ("H", workload.h_blocks):
            tier, fusion = Tier(level if routing == "split" else routing), transformer.Fusion()
            if tier is Tier.L and implementation in (None, "mosaic_gpu"):
                fused = transformer.fused_needs(workload.layer, workload.is_bfloat16(level))
                for part, needs in fused.items():
                    if not fusion.covers(part):
                        manager, setting = manager._fuse(f"{level}.{needs.name}", needs, blocks)
                        fusion = fusion._replace(**{part: setting})
            # A fused part has no trips to its row kernel, whose XLA twin still runs off Hopper.
            norms = 0 if fusion.covers("norm") else len(workload.layer.normed_inputs) * blocks
            gates = 0 if fusion.covers("swiglu") else blocks
            manager, norm = manager._place(f"{level}.norm", tier, ops["norm"], state, norms)
            manager, gate = manager._place(f"{level}.swiglu", tier, ops["swiglu"], inner, gates)
            if workload.local_mixing:  # The library's convolution reads and writes HBM.
                manager, _ = manager.alloc_dram(
                    f"{level}.local", 2 * state * dtype.itemsize, blocks
                )
            levels.append(LevelPlan(norm, gate, implementation, fusion))

        handover = None
        if routing == "split":
            copy = ops["transfer"]
            manager, handover = manager._place("handover", Tier.L, copy, state, workload.handovers)
        return Plan(levels[0], levels[1], handover, manager)

    def alloc_sram(self, name: str, ops: Sequence[RowOp], trips: int = 1) -> tuple[Self, Tiling]:
        """Reserves SMEM for a kernel and its gradient, and returns the tiling of their BlockSpecs.

        What does not fit spills: to fewer stages, then to smaller blocks, then to the H tier.
        """
        manager, refusal = self, None
        for option in Tiling.options(ops[0]):
            if not (reason := option.obstacle(ops, self.sram_bytes)):
                break
            if option.tier is Tier.H:
                raise self._too_small(name, reason)
            if not refusal or option.rows == option.stages == 1:
                refusal = f"With {option.description}, {reason}."
        if refusal:
            manager = manager._record("spill", name, option.tier, 0, trips, refusal)
        if option.tier is Tier.L:
            nbytes = max(map(option.smem_bytes, ops))
            manager = manager._record("alloc_sram", name, Tier.L, nbytes, trips, option.description)
        return manager, option

    def alloc_dram(self, name: str, nbytes: int, trips: int = 1) -> tuple[Self, Tiling]:
        """Leaves a kernel's operands in HBM refs, and returns the tiling that launches it so."""
        return self._record("alloc_dram", name, Tier.H, nbytes, trips), Tiling(Tier.H)

    def transfer_dram_to_sram(self, name: str, nbytes: int, trips: int = 1) -> Self:
        """Records a copy of `nbytes` into an L-tier kernel."""
        return self._record("dram_to_sram", name, Tier.L, nbytes, trips)

    def transfer_sram_to_dram(self, name: str, nbytes: int, trips: int = 1) -> Self:
        """Records a copy of `nbytes` out of an L-tier kernel."""
        return self._record("sram_to_dram", name, Tier.H, nbytes, trips)

    @staticmethod
    def sram_context() -> contextlib.AbstractContextManager[None]:
        """A named scope, by which a profile shows the time in the L tier."""
        return jax.named_scope("sram")

    @staticmethod
    def dram_context() -> contextlib.AbstractContextManager[None]:
        """A named scope, by which a profile shows the time in the H tier."""
        return jax.named_scope("dram")

    def get_events(self) -> tuple[MemoryEvent, ...]:
        return self.events

    def get_stats(self) -> TierStats:
        return TierStats.of(self.events)

    def _fuse(self, name: str, needs: Needs, blocks: int) -> tuple[Self, Any]:
        """Returns the setting of the first option that fits, or None to spill to unfused kernels.

        That is no miss yet, because those ask for the L tier themselves.
        """
        manager, trips, reason = self, blocks * len(needs.traffic), needs.obstacle
        option = next((each for each in needs.options if each.smem_bytes <= self.sram_bytes), None)
        if needs.options and option != needs.options[0]:
            refused = needs.options[0 if option else -1]
            reason = (
                f"with {refused.description}, it needs {refused.smem_bytes:,} bytes of SMEM, and "
                f"there are {self.sram_bytes:,}"
            )
        if reason:
            outcome = "Smaller" if option else "Not fused"
            manager = manager._record("spill", name, Tier.L, 0, trips, f"{outcome}: {reason}.")
        if option is None:
            return manager, None
        nbytes = option.smem_bytes
        manager = manager._record("alloc_sram", name, Tier.L, nbytes, trips, option.description)
        for read, written in needs.traffic:
            manager = manager.transfer_dram_to_sram(name, read, blocks)
            manager = manager.transfer_sram_to_dram(name, written, blocks)
        return manager, option.setting

    def _place(
        self, name: str, tier: Tier, ops: Sequence[RowOp], values: int, trips: int
    ) -> tuple[Self, Tiling]:
        """Returns the tiling of a row kernel whose result has `values`, in `tier` if it fits."""
        reads, writes = ops[0].traffic(values)
        manager, chosen = self.alloc_sram(name, ops, trips) if tier is Tier.L else (self, None)
        if chosen is None or chosen.tier is Tier.H:
            if reason := Tiling(Tier.H).obstacle(ops, self.sram_bytes):
                raise self._too_small(name, reason)
            return manager.alloc_dram(name, sum(reads + writes), trips)
        for nbytes in reads:
            manager = manager.transfer_dram_to_sram(name, nbytes, trips)
        for nbytes in writes:
            manager = manager.transfer_sram_to_dram(name, nbytes, trips)
        return manager, chosen

    def _too_small(self, name: str, reason: str) -> ValueError:
        return ValueError(f"Not even the H tier can run {name}: {reason}. Raise sram_bytes.")

    def _record(self, *fields: Any) -> Self:
        return dataclasses.replace(self, events=(*self.events, MemoryEvent(*fields)))


class LevelPlan(transformer.LayerPlan):
    """The kernels of one level of the model, which run in the named scope of their memory tier."""

    def scope(self) -> contextlib.AbstractContextManager[None]:
        is_on_chip = self.norm_tiling.tier is Tier.L
        return MemoryTierManager.sram_context() if is_on_chip else MemoryTierManager.dram_context()

    def run(self, layers: Callable[..., jax.Array], h: jax.Array) -> jax.Array:
        with self.scope():
            return super().run(layers, h)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What the model launches. It is hashable, and `apply` takes it as a static argument.

    Attributes:
      L: The kernels of the model's L level, in whichever memory tier.
      H: Those of its H level.
      handover_tiling: That of the transfer between the levels, or None if they share a tier.
      manager: The events that led to this plan.
    """

    L: LevelPlan
    H: LevelPlan
    handover_tiling: Tiling | None
    manager: MemoryTierManager = dataclasses.field(compare=False)

    def hand_over(self, state: jax.Array) -> jax.Array:
        """Passes a state to the other level: through the transfer kernel, if it changes tier."""
        if self.handover_tiling is None:
            return state
        return pallas_kernels.transfer(
            state, tier=self.handover_tiling, implementation=self.L.implementation
        )

    def __str__(self) -> str:
        kernels = []
        for name, level in ("L", self.L), ("H", self.H):
            fused = [part for part, setting in level.fusion._asdict().items() if setting]
            kernels.append((f"{name}.fused", ", ".join(fused) or "nothing"))
            for part, launched in ("norm", level.norm_tiling), ("swiglu", level.swiglu_tiling):
                if not level.fusion.covers(part):
                    kernels.append((f"{name}.{part}", launched.description))
        handover = self.handover_tiling.description if self.handover_tiling else "none"
        kernels.append(("handover", handover))
        tables: dict[str, Sequence[Sequence[object]]] = {
            f"Plan, with {self.manager.sram_bytes:,} bytes on chip": kernels,
            "Events in one segment, forward": [
                (event.name, event.kind, event.nbytes, f"bytes × {event.trips}", event.reason)
                for event in self.manager.get_events()
                if event.trips
            ],
            "Statistics": list(vars(self.manager.get_stats()).items()),
        }
        return "\n\n".join(
            "\n  ".join([title, *terminal.format_table(rows)]) for title, rows in tables.items()
        )
