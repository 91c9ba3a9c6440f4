"""The timer. Contenders take turns, because a card under load throttles by as much as 15%."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax


class Call(NamedTuple):
    """A compiled function and its arguments."""

    function: jax.stages.Compiled
    args: Sequence[Any]

    def __call__(self) -> Any:
        return self.function(*self.args)


def measure(contenders: Mapping[str, Callable[[], Any]], rounds: int = 15) -> dict[str, float]:
    """Returns each contender's median time by the host's clock, in microseconds."""
    return _take_turns(_host_times, contenders, rounds)


def measure_kernels(contenders: Mapping[str, Call], rounds: int = 5) -> dict[str, float]:
    """Like `measure`, but on a GPU it adds up the durations of the kernels that a call launches.

    The host's clock cannot resolve a call of a few microseconds.
    """
    if jax.default_backend() != "gpu":
        return _take_turns(_warm_host_times, contenders, 2 * rounds)
    return _take_turns(_kernel_times, contenders, rounds)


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
