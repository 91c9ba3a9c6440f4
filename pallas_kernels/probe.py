"""Probes of a memory tier's latency and bandwidth. Each returns a value that depends on every load.

Time one at two lengths: the slope leaves out the launch and the filling of SMEM.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from pallas_kernels import dispatch, hardware, tiers
from pallas_kernels.dispatch import Backend, Choice, Implementation
from pallas_kernels.hardware import Device
from pallas_kernels.tiers import Tier

Ref = Any
F = TypeVar("F", bound=Callable[..., jax.Array])

LINE = 32  # The int32 entries in a cache line.
CHUNK = 4096  # The entries that a program of the bandwidth probe loads at once.
CHUNKS_PER_STEP = 3  # Enough in flight to saturate L2; odd, so that no load is the same each step.

_STRIP = 256  # The most entries in one row of a TMA copy.


def random_cycle(nbytes: int, seed: int = 0) -> np.ndarray:
    """Returns a table whose links visit each of its cache lines once, in random order, from 0."""
    order = LINE * np.random.default_rng(seed).permutation(nbytes // (4 * LINE))
    table = np.zeros(nbytes // 4, np.int32)
    table[order] = np.roll(order, -1)
    return table


def _with_jit_methods(probe: F) -> F:
    """Gives `probe` the `lower` and `trace` of its `jit`, while a call still sees its device."""
    jitted = jax.jit(probe, static_argnames=("tier", "implementation"))
    for method in "lower", "trace", "eval_shape", "clear_cache":
        setattr(probe, method, getattr(jitted, method))
    return probe


@_with_jit_methods
def latency_probe(
    table: jax.Array, steps: ArrayLike, *, tier: Tier, implementation: Implementation | None = None
) -> jax.Array:
    """Starts at index 0, follows `index = table[index]` for `steps` loads, and returns the index.

    Args:
      table: int32 indices into itself. Any other is taken modulo its length, a power of two.
      steps: The length of the chain. It need not be static.
      tier: `Tier.L` copies the table into SMEM first. `Tier.H` reads HBM, through the caches.
      implementation: "mosaic_gpu" or "xla". None picks the kernel on Hopper.
    """
    return _probe(_Probe("latency", _chase, _chase, 1, tier), table, steps, implementation)[0]


def bandwidth_probe(
    table: jax.Array,
    steps: ArrayLike,
    *,
    programs: int,
    tier: Tier,
    implementation: Implementation | None = "mosaic_gpu",
) -> jax.Array:
    """Returns int32 (programs,): the sum of the chunks of `table` that each program loads.

    Load number i of program p takes chunk `p + i * programs`, modulo the number of chunks, and a
    step makes `CHUNKS_PER_STEP` loads. The other arguments are those of `latency_probe`.
    """
    probe = _Probe("bandwidth", _stream, _stream_in_xla, programs, tier)
    return _probe(probe, table, steps, implementation)


class _Probe(NamedTuple):
    """`walk(table, steps, program, programs)` is one program's work, and `twin` the same in XLA."""

    name: str
    walk: Callable[..., jax.Array]
    twin: Callable[..., jax.Array]
    programs: int
    tier: Tier


def _chase(table: Ref, steps: jax.Array, *_: Any) -> jax.Array:
    def follow(_: Any, index: jax.Array) -> jax.Array:
        index &= table.size - 1
        return table[index >> _STRIP.bit_length() - 1, index & _STRIP - 1]

    return lax.fori_loop(jnp.int32(0), steps, follow, jnp.int32(0))


def _stream(table: Ref, steps: jax.Array, program: jax.Array, programs: int) -> jax.Array:
    import jax.experimental.pallas as pl
    import jax.experimental.pallas.mosaic_gpu as plgpu

    rows, chunks = CHUNK // _STRIP, table.size // CHUNK
    layout = plgpu.Layout.WG_STRIDED((rows, _STRIP), vec_size=4)

    def add(step: jax.Array, sums: jax.Array) -> jax.Array:
        for load in range(CHUNKS_PER_STEP):
            chunk = (program + (step * CHUNKS_PER_STEP + load) * programs) & chunks - 1
            sums += plgpu.load(table.at[pl.ds(chunk * rows, rows)], layout=layout)
        return sums

    zeros = plgpu.layout_cast(jnp.zeros((rows, _STRIP), jnp.int32), layout)
    return lax.fori_loop(jnp.int32(0), steps, add, zeros).sum()


def _stream_in_xla(table: Ref, steps: jax.Array, program: jax.Array, programs: int) -> jax.Array:
    chunks = table.reshape(-1, CHUNK)

    def add(load: jax.Array, total: jax.Array) -> jax.Array:
        return total + chunks[(program + load * programs) & len(chunks) - 1].sum(dtype=jnp.int32)

    return lax.fori_loop(jnp.int32(0), steps * CHUNKS_PER_STEP, add, jnp.int32(0))


def _probe(
    probe: _Probe, table: jax.Array, steps: ArrayLike, implementation: Implementation | None
) -> jax.Array:
    """Returns each program's result. It chooses outside `jit`, where the table shows its device."""
    table = jnp.asarray(table)
    _check(table, probe.tier, implementation)
    choice = dispatch.choose(_BACKENDS, probe, hardware.target(table), implementation)
    return _run(choice, probe, table, steps)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run(choice: Choice, probe: _Probe, table: jax.Array, steps: ArrayLike) -> jax.Array:
    return choice.run(probe, table.reshape(-1, _STRIP), jnp.asarray(steps, jnp.int32).reshape(1))


def _in_xla(probe: _Probe, _: Device, table: jax.Array, steps: jax.Array) -> jax.Array:
    programs = jnp.arange(probe.programs, dtype=jnp.int32)
    return jax.vmap(lambda program: probe.twin(table, steps[0], program, probe.programs))(programs)


def _on_hopper(probe: _Probe, _: Device, table: jax.Array, steps: jax.Array) -> jax.Array:
    import jax.experimental.pallas.mosaic_gpu as plgpu  # Here, because it takes a second.

    from pallas_kernels.gpu import launch

    def body(table: Ref, steps: Ref, out: Ref, *on_chip: Ref) -> None:
        if on_chip:
            copy, arrived = on_chip
            plgpu.copy_gmem_to_smem(table, copy, arrived)
            plgpu.barrier_wait(arrived)
            table = copy
        program = lax.axis_index("program")
        out[program] = probe.walk(table, steps[0], program, probe.programs)

    on_chip: list[Any] = [plgpu.SMEM(table.shape, jnp.int32), plgpu.Barrier()]
    return launch.kernel(
        body,
        out_type=jax.ShapeDtypeStruct((probe.programs,), jnp.int32),
        scratch_types=on_chip if probe.tier is Tier.L else [],
        grid=(probe.programs,),
        grid_names=("program",),
        kernel_name=f"flyte_{probe.name}_probe_{probe.tier.name.lower()}",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(table, steps)


_BACKENDS = Backend("mosaic_gpu", _on_hopper, dispatch.HOPPER), Backend("xla", _in_xla)


def _check(table: jax.Array, tier: Tier, implementation: Implementation | None) -> None:
    dispatch.check_implementation(implementation)
    if not isinstance(tier, Tier):
        raise TypeError(f"Got {tier=}. Pass Tier.L or Tier.H.")
    is_power_of_two = table.size >= _STRIP and table.size.bit_count() == 1
    if table.dtype != jnp.int32 or table.ndim != 1 or not is_power_of_two:
        raise ValueError(
            f"The table is {table.dtype}{list(table.shape)}. Pass an int32 vector whose length is "
            f"a power of two, and at least {_STRIP}."
        )
    if tier is Tier.L and 4 * table.size > tiers.SMEM_BYTES:
        raise ValueError(
            f"The table has {4 * table.size:,} bytes, and SMEM {tiers.SMEM_BYTES:,}. Use Tier.H."
        )
