"""The timer. Contenders take turns, because a card under load throttles by as much as 15%."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax


class CompiledCall(NamedTuple):
    """A compiled function and its arguments."""

    function: jax.stages.Compiled
    args: Sequence[Any]

    def __call__(self) -> Any:
        return self.function(*self.args)


def machine() -> dict[str, Any]:
    """Returns what a time depends on: the kind of device, and the release of JAX."""
    device = jax.devices()[0]
    name = f"CPU, {os.cpu_count()} cores" if device.platform == "cpu" else device.device_kind
    return {"device": name, "jax": jax.__version__}


def measure_kernels(contenders: Mapping[str, CompiledCall], rounds: int = 5) -> dict[str, float]:
    """Returns each contender's median time, in microseconds.

    On a GPU that is the sum of its kernels' durations, because the host's clock cannot resolve a
    call of a few microseconds.
    """
    if jax.default_backend() != "gpu":
        return take_turns(_warm_host_times, contenders, 2 * rounds)
    return take_turns(_kernel_times, contenders, rounds)


def take_turns(
    sample: Callable[[Any], list[float]], contenders: Mapping[str, Any], rounds: int
) -> dict[str, float]:
    """Returns the median of what `sample` gives for each contender, after one untimed call."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for call in contenders.values():
        jax.block_until_ready(call())
    for _ in range(rounds):
        for name, call in contenders.items():
            samples[name] += sample(call)
    return {name: statistics.median(times) for name, times in samples.items()}


def host_times(call: Callable[[], Any]) -> list[float]:
    """Returns one sample: the microseconds of a call, by the host's clock."""
    start = time.perf_counter()
    jax.block_until_ready(call())
    return [(time.perf_counter() - start) * 1e6]


def _warm_host_times(call: Callable[[], Any]) -> list[float]:
    """As on a GPU, a turn is one call that clears up after the last contender, and three timed."""
    return [duration for _ in range(4) for duration in host_times(call)][1:]


def _kernel_times(call: CompiledCall) -> list[float]:
    """Returns three samples. Each is its own profile, because a guard's branches have no order."""
    samples = [_cupti().measure(call.function)(*call.args)[1] for _ in range(3)]
    if None in samples:
        raise ValueError("The call launched no kernel, so there is nothing to time.")
    return [1e3 * milliseconds for milliseconds in samples]


@functools.cache
def _cupti() -> Any:
    from jax.experimental.mosaic.gpu import profiler

    return profiler.Cupti(finalize=False)  # Detaching after every sample takes longer than it.
