"""The launch of a persistent, warp-specialised kernel, and its tile scheduler."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels import platforms
from pallas_kernels.gpu.ring import CLUSTER, Index
from pallas_kernels.gpu.scratch import allocate
from pallas_kernels.tiers import cdiv


def kernel(body: Callable[..., None], in_place: int = 0, **options: Any) -> Callable[..., Any]:
    """`plgpu.kernel`, with 32-bit indices, in a program that may be for several platforms.

    With `in_place`, so many of its last arguments are its outputs too.
    """

    def call(*arrays: jax.Array) -> Any:
        with jax.enable_x64(False):
            if not in_place:
                return plgpu.kernel(body, **options)(*arrays)
            # Given a slice, XLA would point the kernel at the whole array, and lose the aliasing.
            refs = list(map(jax.new_ref, lax.optimization_barrier(arrays[-in_place:])))
            plgpu.kernel(body, **options)(*arrays[:-in_place], *refs)
            return list(map(jax.freeze, refs))

    return functools.partial(platforms.cuda_branch, call)


def run(
    name: str,
    program: Callable[..., None],
    *,
    inputs: Any,
    outputs: Sequence[jax.ShapeDtypeStruct] | Sequence[jax.Array],
    scratch: Any,
    programs: int,
    warpgroups: int,
    cluster_size: int = 1,
) -> list[jax.Array]:
    """Launches `program(inputs, outputs, scratch)`, each as the same tree of refs.

    `scratch` is a pytree of `smem` records. The grid has `programs` clusters of `cluster_size`.
    Returns an array for each of `outputs`, which are types, or arrays that it changes in place.
    """
    arrays, tree = jax.tree.flatten(inputs)
    changed = [x for x in outputs if isinstance(x, jax.Array)]

    def body(*refs: Any) -> None:
        program(jax.tree.unflatten(tree, refs[: len(arrays)]), refs[len(arrays) : -1], refs[-1])

    results = kernel(
        body,
        in_place=len(changed),
        out_type=() if changed else tuple(outputs),
        scratch_types=[allocate(scratch)],
        grid=(programs,),
        grid_names=("program",),
        cluster=(cluster_size,) if cluster_size > 1 else (),
        cluster_names=(CLUSTER,) if cluster_size > 1 else (),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            approx_math=True,  # Only results that are rounded to bfloat16 need any function.
            unsafe_no_auto_barriers=True,  # Every hand-over has its own barrier.
            reduction_scratch_bytes=0,
        ),
    )(*arrays, *changed)
    return list(results)


def specialise(
    consumers: int,
    consume: Callable[[jax.Array], None],
    producers: Sequence[Callable[[], None]],
    registers: Sequence[int] | None,
) -> None:
    """Has the first warpgroups call `consume` with their number, and one call each of `producers`.

    `registers`, if given, is what a thread has in each role, the consumers' first.
    """
    warpgroup = lax.axis_index("warpgroup")

    def play(role: int) -> None:
        if registers:
            plgpu.set_max_registers(registers[role], action="decrease" if role else "increase")
        producers[role - 1]() if role else consume(warpgroup)

    roles = [functools.partial(play, role) for role in range(1 + len(producers))]
    lax.switch(jnp.maximum(warpgroup - consumers + 1, 0), roles)


# The tile scheduler. It is static: in each wave, program p takes the p-th of the next work tiles.


def fewest_programs(tiles: int, cores: int) -> int:
    """Returns the fewest programs that need no more waves. Idle cores leave others their power."""
    return cdiv(tiles, cdiv(tiles, cores))


def count_waves(tiles: Index) -> jax.Array:
    """Returns how many of all the work `tiles` fall to this program."""
    program, programs = lax.axis_index("program"), lax.axis_size("program")
    return lax.div(tiles - program + (programs - 1), jnp.int32(programs))


def tile_index(tiles: Index, wave: Index, backwards: bool) -> jax.Array:
    """Returns which of all the work `tiles` this program takes in a wave.

    Kernels in a chain gain by alternate directions: each starts on what the last has left in L2.
    """
    index = wave * lax.axis_size("program") + lax.axis_index("program")
    return tiles - 1 - index if backwards else index


def divide(index: jax.Array, size: Index) -> tuple[jax.Array, jax.Array]:
    """Returns `divmod(index, size)` for an index that is not negative, in fewer instructions."""
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))
