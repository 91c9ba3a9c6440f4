"""Measures whole programs: their time by the host's clock, their kernels and their memory."""

import collections
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax

from flyte_jax.internal import host_times, take_turns

_REST_SECONDS = 0.3  # In which a throttled card regains its clock.


def measure(contenders: Mapping[str, Callable[[], Any]], rounds: int = 15) -> dict[str, float]:
    """Returns each contender's median time by the host's clock, in microseconds."""
    return take_turns(host_times, contenders, rounds)


def measure_queued(
    contenders: Mapping[str, Callable[[], Any]], calls: int = 8, rounds: int = 5
) -> dict[str, float]:
    """Like `measure`, but each turn queues several calls, as a loop does. The card never rests."""

    def queue(call: Callable[[], Any]) -> list[float]:
        return [total / calls for total in host_times(lambda: _last_of(calls, call))]

    return take_turns(queue, contenders, rounds)


def by_kernel(call: Callable[[], Any]) -> list[tuple[str, float]]:
    """Profiles a call after a rest. Returns the microseconds in each kernel, longest first."""
    time.sleep(_REST_SECONDS * (jax.default_backend() == "gpu"))
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            jax.block_until_ready(call())
        profile = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    times: dict[str, float] = collections.defaultdict(float)
    for event in _launches(profile):
        name = re.sub(r"([._](\d+|clone))+$|_mosaic_gpu_kernel$|[<(].*", "", event.name)
        times[name] += event.duration_ns / 1e3
    if not times:
        raise ValueError(
            "The profile shows no kernel. Stop any other profiler, and run this again."
        )
    return sorted(times.items(), key=lambda item: -item[1])


def peak_bytes(program: jax.stages.Compiled) -> int:
    """Returns the memory that the compiler plans for a call: arguments, results and temporaries."""
    plan: Any = program.memory_analysis()
    fresh_output = plan.output_size_in_bytes - plan.alias_size_in_bytes
    return plan.argument_size_in_bytes + fresh_output + plan.temp_size_in_bytes


def _launches(profile: Any) -> Iterator[Any]:
    """Yields a GPU's kernels, or a CPU's operations less those that only contain others."""
    for line in (line for plane in profile.planes for line in plane.lines):
        if jax.default_backend() == "gpu":
            yield from line.events if line.name.startswith("Stream") else ()
        else:
            operations = (event for event in line.events if "hlo_op" in dict(event.stats))
            yield from (
                op for op in operations if not op.name.startswith(("while", "call", "cond"))
            )


def _last_of(calls: int, call: Callable[[], Any]) -> Any:
    for _ in range(calls - 1):
        call()
    return call()
