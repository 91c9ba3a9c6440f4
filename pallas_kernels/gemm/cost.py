"""A model of the GEMM's time on Hopper, good enough to rank configs.

Whatever overlaps is combined by a smooth maximum, and the rest is added. The constants are a
least-squares fit to sweeps on an H100, so each stands for more than its name says.
"""

from pallas_kernels.gemm.schedule import WGMMA_ROWS, Schedule, Side
from pallas_kernels.tiers import cdiv

# Cycles.
_PER_MICROSECOND = 1650.0
_PER_STEP = 50.0
_PER_TILE = 500.0
_PER_OUTPUT = 0.2
_PER_COPY = 60.0
_LOAD_LATENCY = 1400.0
_TENSOR_CORE_LATENCY = 100.0
_CONVERTER_LATENCY = 200.0
_PER_VALUE_IN_REGISTERS = 0.15
_PER_VALUE_STAGED = 0.15

# Bytes in a cycle, for one core.
_SMEM_RATE = 170.0
_L2_RATE = 75.0

# Microseconds, and bytes in one.
_LAUNCH = 1.2
_HBM_RATE = 3.0e6
_COPY_RATE = 3.5e6
_SHORT_RUN_BYTES = 25.0  # What starting on a new row of a K-major matrix costs in HBM.


def estimate(schedule: Schedule, cores: int) -> float:
    """Returns the microseconds that the product takes, packing and the sum of splits included."""
    problem, sides = schedule.problem, (schedule.left, schedule.right)
    tile = schedule.steps * _step_cycles(schedule) + _PER_TILE
    tile += _PER_OUTPUT * schedule.left.block * schedule.right.block
    on_chip = cdiv(schedule.tiles, cores) * tile / _PER_MICROSECOND

    def values(side: Side) -> int:
        return problem.batch * side.size * problem.k

    def bytes_read(side: Side) -> float:
        restarts = _SHORT_RUN_BYTES / schedule.config.block_k if side.operand.k_major else 0
        return values(side) * (side.operand.itemsize + restarts)

    written = schedule.splits * problem.batch * problem.m * problem.n * schedule.out_dtype.itemsize
    time = _LAUNCH + _overlap(on_chip, (sum(map(bytes_read, sides)) + written) / _HBM_RATE)

    copies = [6 * values(side) for side in sides if side.packs]
    for side, padded in zip(sides, schedule.padded_shapes, strict=True):
        if side.transposes or padded != side.as_stored(side.size, problem.k):
            copies.append(2 * side.operand.itemsize * values(side))
    if schedule.splits > 1:
        copies.append(written)
    return time + sum(_LAUNCH + size / _COPY_RATE for size in copies)


def _step_cycles(schedule: Schedule) -> float:
    left, right, block_k = schedule.left, schedule.right, schedule.config.block_k
    passes, blocks = schedule.problem.passes, schedule.left_blocks + schedule.right_blocks
    loaded = sum(block.nbytes for block in blocks)

    tensor_cores = passes * left.block * right.block * block_k / 2048
    converting = left.converts * _PER_VALUE_IN_REGISTERS * schedule.register_block[0] * block_k
    # A consumer waits for its own products, so only the other consumer can fill that time.
    consumer = tensor_cores / schedule.consumers + converting + _TENSOR_CORE_LATENCY
    converter = right.converts * (_CONVERTER_LATENCY + _PER_VALUE_STAGED * right.block * block_k)

    smem = loaded + 2.5 * sum(block.nbytes for block in schedule.staging_blocks)
    smem += 2 * passes * block_k * right.block * left.block // WGMMA_ROWS
    smem += block_k * left.block * (left.operand.itemsize if left.converts else 2 * passes)

    return _PER_STEP + _overlap(
        tensor_cores,
        consumer,
        converter,
        smem / _SMEM_RATE,
        loaded / _L2_RATE,
        _PER_COPY * sum(block.panels for block in blocks),
        (_LOAD_LATENCY + converter + consumer) / schedule.config.stages,
    )


def _overlap(*times: float) -> float:
    return sum(time**6 for time in times) ** (1 / 6)
