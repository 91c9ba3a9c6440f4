"""A model of the GEMM's time on Hopper, good enough to rank configs.

Whatever overlaps is combined by a smooth maximum, and the rest is added. The constants are a
least-squares fit to sweeps on an H100, so each stands for more than its name says.
"""

import dataclasses

from pallas_kernels.gemm.hopper.route import Route
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.hopper import WGMMA_ROWS
from pallas_kernels.tiers import L2_BYTES, SMEM_BYTES, cdiv

_CYCLES_PER_MICROSECOND = 1700.0
_SHARPNESS = 4
GUARD_MICROSECONDS = 12  # Its four small kernels, and the gaps between them.

# These are set from timings of products whose rows are not aligned.
_UNALIGNED_SLOWDOWN = 1.4  # Of converting in registers, with one load for each value.
_CYCLES_PER_CP_ASYNC = 45  # The producer's, to copy a cache line from each of 16 rows.
_CYCLES_PER_GROUP = 100  # To wait for a step's copies.


@dataclasses.dataclass(frozen=True)
class Constants:
    """The model's free parameters. The defaults are an H100's."""

    # Cycles.
    per_step: float = 9.7
    per_tile: float = 190
    per_output: float = 0.24
    per_copy: float = 120
    load_latency: float = 1_800
    tensor_core_latency: float = 95
    converter_latency: float = 650
    per_value_in_registers: float = 0.14
    per_value_staged: float = 0.12

    # Bytes in a cycle, for one core.
    smem_rate: float = 260
    l2_rate: float = 160

    # Microseconds, and bytes in one.
    launch: float = 2
    hbm_rate: float = 3.2e6
    copy_launch: float = 1.2
    copy_rate: float = 3.4e6
    copy_rate_in_l2: float = 7.1e6
    per_split: float = 0.1
    short_run_bytes: float = 42  # What starting on a new row of a K-major matrix costs in HBM.
    crowding: float = 0.1  # The share of HBM's bandwidth that is lost with all of SMEM in flight.


FITTED = Constants()


def estimate(schedule: Schedule, cores: int, c: Constants = FITTED) -> float:
    """Returns the microseconds that the product takes, packing and the sum of splits included."""
    problem, tiling, storage = schedule.problem, schedule.tiling, schedule.storage
    routes, accumulation = (schedule.left, schedule.right), tiling.accumulation
    tile = tiling.steps * _step_cycles(schedule, c) + c.per_tile
    tile *= accumulation.slowdown(schedule.right.block)
    tile += c.per_output * schedule.left.block * schedule.right.block
    on_chip = cdiv(tiling.tiles * tiling.cluster_size, cores) * tile / _CYCLES_PER_MICROSECOND

    def values(route: Route) -> int:
        return problem.batch * route.size * problem.k

    def bytes_read(route: Route) -> float:
        restarts = c.short_run_bytes / schedule.config.block_k if route.loaded.k_major else 0
        return values(route) * accumulation.sweeps * (route.loaded.itemsize + restarts)

    written = tiling.splits * problem.outputs * storage.out_dtype.itemsize
    in_hbm = (sum(map(bytes_read, routes)) + written) / c.hbm_rate
    in_hbm *= 1 + c.crowding * storage.smem_bytes / SMEM_BYTES
    time = c.launch + c.per_split * tiling.splits + _overlap(on_chip, in_hbm)

    packer = schedule.scheme.packer
    copies = packer.traffic(problem, [x for x in routes[schedule.packs_once :] if x.packs])
    for route, pads in zip(routes, storage.pads, strict=True):
        if route.transposes or (pads and not route.packs):
            copies.append(2 * route.loaded.itemsize * values(route))
    if tiling.splits > 1:
        copies.append(written)
    time += GUARD_MICROSECONDS if schedule.scheme.guard else 0
    return time + packer.latency + sum(_copy_microseconds(size, c) for size in copies)


def _copy_microseconds(size: float, c: Constants) -> float:
    return c.copy_launch + size / (c.copy_rate_in_l2 if size < L2_BYTES / 2 else c.copy_rate)


def _step_cycles(schedule: Schedule, c: Constants) -> float:
    left, right, block_k = schedule.left, schedule.right, schedule.config.block_k
    passes, blocks = (
        len(schedule.passes),
        schedule.storage.left_blocks + schedule.storage.right_blocks,
    )
    loaded = sum(block.nbytes for block in blocks)

    tensor_cores = passes * left.block * right.block * block_k / 2048
    converting = (
        left.converts * c.per_value_in_registers * schedule.tiling.register_block[0] * block_k
    )
    converting *= _UNALIGNED_SLOWDOWN**left.unaligned * max(left.terms - 1, 1)
    # A consumer waits for its own products, so only the other consumer can fill that time.
    consumer = tensor_cores / schedule.tiling.consumers + converting + c.tensor_core_latency
    staging = c.per_value_staged * right.block * block_k * (right.terms - 1)
    converter = right.converts * (c.converter_latency + staging)

    smem = loaded + 2.5 * sum(block.nbytes for block in schedule.storage.converted_blocks)
    smem += 2 * passes * block_k * right.block * left.block // WGMMA_ROWS
    smem += block_k * left.block * (left.loaded.itemsize if left.converts else 2 * passes)

    copying = c.per_copy * sum(block.panels for block in blocks)
    if left.unaligned:
        rows, columns = left.loaded.as_stored(left.block, block_k)
        lines = sum(cdiv(columns * dtype.itemsize, 128) + 1 for dtype in left.loaded.dtypes)
        copying += _CYCLES_PER_CP_ASYNC * lines * rows / 16

    return (
        c.per_step
        + _CYCLES_PER_GROUP * left.unaligned
        + _overlap(
            tensor_cores,
            consumer,
            converter,
            smem / c.smem_rate,
            loaded / c.l2_rate,
            copying,
            (c.load_latency + converter + consumer) / (schedule.config.stages - left.unaligned),
        )
    )


def _overlap(*times: float) -> float:
    return sum(time**_SHARPNESS for time in times) ** (1 / _SHARPNESS)
