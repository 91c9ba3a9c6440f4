"""A model of the GEMM's time on Hopper, good enough to rank configs."""

from pallas_kernels.gemm.schedule import WGMMA_ROWS, Schedule
from pallas_kernels.tiers import cdiv


def estimate(schedule: Schedule, cores: int) -> float:
    """Returns microseconds."""
    s, p = schedule, schedule.problem
    loaded = sum(b.nbytes for b in s.left_blocks + s.right_blocks)
    bk = s.config.block_k
    tensor = p.passes * s.left.block * max(s.right.block, 16) * bk / 2048
    smem = loaded + p.passes * s.left.block // WGMMA_ROWS * s.right.block * bk * 2
    smem += s.left.block * bk * (s.left.operand.itemsize if s.left.converts else 2 * p.passes)
    staged = sum(b.nbytes for b in s.staging_blocks)
    smem += 2.5 * staged
    convert = s.left.converts * s.register_block[0] * bk * 0.06
    step = max(tensor + convert / 2, smem / 128, s.right.converts * s.right.block * bk * 0.2) + 30
    if s.consumers == 1:
        step += convert / 2 + 100
    step = max(step, loaded / 45, 1500 / (s.config.stages - 1 - 0.5 * s.right.converts))
    time = cdiv(s.tiles, cores) * (s.steps * step + 500 + s.left.block * s.right.block * 0.05) / 1650
    out = p.batch * p.m * p.n * 4
    traffic = sum(p.batch * x.size * p.k * x.operand.itemsize for x in (s.left, s.right)) + out
    time = max(time, traffic / 2.9e6) + 0.05 * time + 3
    for x in s.left, s.right:
        time += x.packs * (2 + p.batch * x.size * p.k * 6 / 3e6)
    return time + (s.splits > 1) * (1.5 + s.splits * out / 2.5e6)
