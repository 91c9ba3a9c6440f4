"""Measures latency and bandwidth against working set, in SMEM and in global memory, and plots them.

python -m benchmarks.tiers --out=benchmarks/results/tiers.json --plot=docs/figures/tiers.svg
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from absl import app, flags

from benchmarks import plots, report
from flyte_jax.internal import CompiledCall, hopper_gpu, measure_kernels
from pallas_kernels import Tier, probe

_OUT = flags.DEFINE_string("out", None, "Write the results to this JSON file.")
_PLOT = flags.DEFINE_string("plot", "build/tiers.svg", "Draw the results in this file.")

# A set has more chunks than a step loads, or the compiler would load one only once.
# Global sets start above the L1 cache, and are longer than the longest chain, which never repeats.
_WORKING_SETS = [(Tier.L, 1 << n) for n in (16, 17)] + [(Tier.H, 1 << n) for n in range(20, 30)]
_CHAIN_STEPS = 2048, 6144
_STREAM_STEPS = 128, 384


def latency(table: np.ndarray, tier: Tier) -> float:
    """Returns the nanoseconds of one dependent load."""

    def chase(table: jax.Array, steps: jax.Array) -> jax.Array:
        # Reading the whole table first leaves L2 with its share of it, not with the last chain.
        steps += jnp.minimum(table.min(), 0)
        return probe.latency_probe(table, steps, tier=tier, implementation="mosaic_gpu")

    def expected(steps: int) -> np.ndarray:
        return np.asarray(functools.reduce(lambda index, _: table[index], range(steps), 0))

    return 1e3 * _microseconds_per_step(chase, table, _CHAIN_STEPS, expected)


def bandwidth(table: np.ndarray, tier: Tier, cores: int) -> float:
    """Returns the gigabytes that all the cores together read in a second."""
    # An odd count meets every chunk in turn, and one to a core finds nothing of another's in L1.
    programs = (cores - 1) | 1
    sums = table.reshape(-1, probe.CHUNK).sum(axis=1, dtype=np.int32)

    def expected(steps: int) -> np.ndarray:
        chunks = np.arange(steps * probe.CHUNKS_PER_STEP * programs).reshape(-1, programs) % len(
            sums
        )
        return sums[chunks].sum(axis=0, dtype=np.int32)

    stream = functools.partial(probe.bandwidth_probe, programs=programs, tier=tier)
    step = _microseconds_per_step(stream, table, _STREAM_STEPS, expected)
    return 4 * probe.CHUNK * probe.CHUNKS_PER_STEP * programs / step / 1e3


def _microseconds_per_step(
    function: Callable[..., jax.Array],
    table: np.ndarray,
    lengths: tuple[int, int],
    expected: Callable[[int], np.ndarray],
) -> float:
    on_device = jnp.asarray(table)
    compiled = jax.jit(function).lower(on_device, jnp.int32(0)).compile()
    calls = {str(steps): CompiledCall(compiled, (on_device, jnp.int32(steps))) for steps in lengths}
    for steps, call in zip(lengths, calls.values(), strict=True):
        if not np.array_equal(call(), expected(steps)):
            raise ArithmeticError(f"A probe of {table.nbytes:,} bytes is wrong at {steps} steps.")
    short, long = measure_kernels(calls, rounds=2).values()
    return (long - short) / (lengths[1] - lengths[0])


def main(argv: Sequence[str]) -> None:
    with report.one_line_errors(argv, _OUT.value):
        gpu = hopper_gpu()
        rows = []
        for tier, nbytes in _WORKING_SETS:
            table = probe.random_cycle(nbytes)
            rows.append(
                {
                    "memory": "SMEM" if tier is Tier.L else "global",
                    "bytes": nbytes,
                    "latency_ns": latency(table, tier),
                    "gb_per_s": bandwidth(table, tier, gpu.cores),
                }
            )
        report.publish(rows, _OUT.value)
        plots.save(plots.tiers({**report.machine(), "rows": rows}), Path(_PLOT.value))


if __name__ == "__main__":
    app.run(main)
