"""The timer. Contenders take turns, because a card under load throttles by as much as 15%."""

import collections
import functools
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax

_REST_SECONDS = 0.3  # In which a throttled card regains its clock.


class Call(NamedTuple):
    """A compiled function and its arguments."""

    function: jax.stages.Compiled
    args: Sequence[Any]

    def __call__(self) -> Any:
        return self.function(*self.args)


def measure(contenders: Mapping[str, Callable[[], Any]], rounds: int = 15) -> dict[str, float]:
    """Returns each contender's median time by the host's clock, in microseconds."""
    return _take_turns(_host_times, contenders, rounds)


def measure_queued(
    contenders: Mapping[str, Callable[[], Any]], calls: int = 8, rounds: int = 5
) -> dict[str, float]:
    """Like `measure`, but each turn queues several calls, as a loop does. The card never rests."""

    def queue(call: Callable[[], Any]) -> list[float]:
        return [total / calls for total in _host_times(lambda: _last_of(calls, call))]

    return _take_turns(queue, contenders, rounds)


def measure_kernels(contenders: Mapping[str, Call], rounds: int = 5) -> dict[str, float]:
    """Like `measure`, but on a GPU it adds up the durations of the kernels that a call launches.

    The host's clock cannot resolve a call of a few microseconds.
    """
    if jax.default_backend() != "gpu":
        return _take_turns(_warm_host_times, contenders, 2 * rounds)
    return _take_turns(_kernel_times, contenders, rounds)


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


def _take_turns(
    sample: Callable[[Any], list[float]], contenders: Mapping[str, Any], rounds: int
) -> dict[str, float]:
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for call in contenders.values():
        jax.block_until_ready(call())
    for _ in range(rounds):
        for name, call in contenders.items():
            samples[name] += sample(call)
    return {name: statistics.median(times) for name, times in samples.items()}


def _host_times(call: Callable[[], Any]) -> list[float]:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return [(time.perf_counter() - start) * 1e6]


def _last_of(calls: int, call: Callable[[], Any]) -> Any:
    for _ in range(calls - 1):
        call()
    return call()


def _warm_host_times(call: Callable[[], Any]) -> list[float]:
    """As on a GPU, a turn is one call that clears up after the last contender, and three timed."""
    return [duration for _ in range(4) for duration in _host_times(call)][1:]


def _kernel_times(call: Call) -> list[float]:
    _, milliseconds = _cupti().measure(call.function, iterations=3)(*call.args)
    if milliseconds is None:
        raise ValueError("The call launched no kernel, so there is nothing to time.")
    return [1e3 * duration for duration in milliseconds]


@functools.cache
def _cupti() -> Any:
    from jax.experimental.mosaic.gpu import profiler

    return profiler.Cupti(finalize=False)  # Detaching after every sample takes longer than it.
