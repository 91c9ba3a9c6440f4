"""The kernel that finds each line's scale and writes the line's terms, in one read.

A line's scale depends on its largest magnitude, which is known only at the line's end, and a strip
of whole lines does not fit on chip. But float16 has range to spare. So a program guesses the scales
from its strip's first block, leaves headroom, and checks as it goes. Only a strip that outgrows its
guess is read and written a second time.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax

from pallas_kernels import bits
from pallas_kernels.gemm import scaling
from pallas_kernels.gemm.hopper.packing.base import Job, Packed, Split
from pallas_kernels.gemm.hopper.packing.strips import Strips
from pallas_kernels.gpu import launch, unaligned
from pallas_kernels.gpu.layouts import contiguous_layout, scalar_layout
from pallas_kernels.gpu.ring import Index, Ref, store_unoptimized
from pallas_kernels.tiers import unaligned_block

# A guess puts the first block's largest magnitude at 2⁶ or above. Rounding a subnormal term then
# costs at most 2⁻³¹ of the line's norm.
_GUESSED_TOP = 6
_LIMIT = 2.0 ** (scaling.FLOAT16_TOP + 2)


def pack(jobs: Sequence[Job], k: int, cores: int) -> list[Packed]:
    """Scales and splits operands. Each gets one stack of float16 terms, and its roots.

    They share a launch, because one operand alone often has too few strips to keep HBM busy.
    """
    arrays, tree = jax.tree.flatten([job.stack for job in jobs])
    strips = [Strips.of(job, k, cores) for job in jobs]
    # Programs start in order, so those with the longest strips come first.
    order = sorted(range(len(jobs)), key=lambda i: -strips[i].lines)

    def kernel(*refs: Ref) -> None:
        planes, outs = jax.tree.unflatten(tree, refs[: len(arrays)]), refs[len(arrays) :]
        program = lax.axis_index("program")
        for i in order:
            own: Any = strips[i], jobs[i].split, planes[i], *outs[2 * i : 2 * i + 2], program
            is_own = (program >= 0) & (program < strips[i].programs)
            pl.when(is_own)(functools.partial(_pack_strip, *own))
            program -= strips[i].programs

    results = launch.kernel(
        kernel,
        out_type=[result for each in strips for result in _result_types(each)],
        grid=(sum(each.programs for each in strips),),
        grid_names=("program",),
        kernel_name="flyte_scaled_pack",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*arrays)
    each = zip(jobs, results[::2], results[1::2], strict=True)
    return [Packed((terms,), job.batch, roots) for job, terms, roots in each]


def _result_types(strips: Strips) -> tuple[jax.ShapeDtypeStruct, jax.ShapeDtypeStruct]:
    return (
        jax.ShapeDtypeStruct((strips.terms * strips.matrices, *strips.padded), jnp.float16),
        jax.ShapeDtypeStruct((strips.matrices, strips.padded_scales), jnp.float32),
    )


def _pack_strip(
    strips: Strips, split: Split, planes: Sequence[Ref], terms: Ref, roots: Ref, program: jax.Array
) -> None:
    strip = _Strip(strips, split, planes, terms, *launch.divide(program, strips.count))

    def store_roots(exponents: jax.Array) -> None:
        own = roots.at[strip.matrix, pl.ds(strip.index * strips.lines, strips.lines)]
        store_unoptimized(own, scaling.power_of_two(exponents))

    guess, largest = strip.convert(None)
    store_roots(guess)
    by_line = strip.largest_by_line(largest)
    scaled = by_line * scaling.power_of_two(-2 * guess)

    @pl.when(~(jnp.max(scaled) < _LIMIT))
    def _() -> None:
        # The other lines keep their scales, so that no line's result depends on its neighbours.
        fits = scaled < _LIMIT
        exponents = jnp.where(fits, guess, scaling.half_exponent(by_line, scaling.FLOAT16_TOP))
        plgpu.wait_smem_to_gmem(0)  # The first terms must land before those that replace them.
        strip.convert(exponents)
        store_roots(exponents)


@dataclasses.dataclass(frozen=True)
class _Strip:
    """One program's lines: strip number `index` of one `matrix`."""

    strips: Strips
    split: Split
    planes: Sequence[Ref]
    terms: Ref
    matrix: jax.Array
    index: jax.Array

    def convert(self, exponents: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """Streams the strip through SMEM, and writes its terms. With no `exponents`, it guesses.

        Returns the exponents used, and the largest magnitude at each place of a block.
        """

        def step(indices: tuple[jax.Array], *args: Any) -> tuple[jax.Array, jax.Array]:
            *refs, (used, largest) = args
            planes, outs = refs[: len(self.planes)], refs[len(self.planes) :]
            values = bits.join(
                [plgpu.load(p, layout=self._layout, optimized=False) for p in planes]
            )
            largest = jnp.maximum(largest, jnp.abs(values))
            if exponents is None:
                used = lax.cond(indices[0] == 0, self._guess, lambda _: used, largest)
            terms = self.split([values * self.factors(used)])
            for ref, term in zip(outs, terms, strict=True):
                store_unoptimized(ref, term)
            return used, largest

        zeros = plgpu.layout_cast(jnp.zeros(self.strips.block, jnp.float32), self._layout)
        unknown = plgpu.layout_cast(jnp.zeros(self.strips.lines, jnp.int32), self._line_layout)
        carry = unknown if exponents is None else exponents, zeros
        if self.strips.is_aligned:
            return self._pipeline(step, self.planes, carry)
        shape, stages = self.strips.block, self.strips.stages
        blocks = (unaligned_block(shape, p.dtype, p.shape[-1]) for p in self.planes)
        buffers = [plgpu.SMEM((stages, *block.shape), block.dtype) for block in blocks]
        return pl.run_scoped(functools.partial(self._pipeline_unaligned, step, carry), buffers)

    def _pipeline(self, step: Callable[..., Any], planes: Sequence[Ref], carry: Any) -> Any:
        """Folds `step` over the blocks of `planes` and of the terms, which TMA copies."""
        stacked = range(0, self.strips.terms * self.strips.matrices, self.strips.matrices)
        return plgpu.emit_pipeline(
            step,
            grid=(self.strips.steps,),
            in_specs=[self._spec(self.matrix)] * len(planes),
            out_specs=[self._spec(self.matrix + first) for first in stacked],
            max_concurrent_steps=self.strips.stages,
            init_carry=carry,
        )(*planes, *[self.terms] * self.strips.terms)

    def _pipeline_unaligned(
        self, step: Callable[..., Any], carry: Any, buffers: Sequence[Ref]
    ) -> Any:
        """The same, for planes that TMA cannot copy. They go through a ring of `buffers`."""
        strips, ahead = self.strips, self.strips.stages - 1

        def windows(k: Index) -> list[tuple[unaligned.Window, Ref]]:
            corner = strips.operand.as_stored(self.index * strips.lines, k * strips.depth)
            stage = lax.rem(k, jnp.int32(strips.stages))
            return [
                (unaligned.Window(plane, (self.matrix, *corner), strips.block), buffer.at[stage])
                for plane, buffer in zip(self.planes, buffers, strict=True)
            ]

        def fetch(k: jax.Array) -> None:
            unaligned.wait(pending=ahead - 1)

            @pl.when(k < strips.steps)
            def _() -> None:
                for window, buffer in windows(k):
                    window.fetch(buffer)

        def fetch_and_step(indices: tuple[jax.Array], *rest: Any) -> Any:
            fetch(indices[0] + ahead)
            return step(indices, *(w.view(buffer) for w, buffer in windows(indices[0])), *rest)

        pl.loop(0, ahead)(fetch)
        return self._pipeline(fetch_and_step, [], carry)

    def largest_by_line(self, magnitudes: jax.Array) -> jax.Array:
        return jnp.max(magnitudes, axis=self.strips.k_axis)

    def factors(self, exponents: jax.Array) -> jax.Array:
        """Returns a block of the factors that scale its lines."""
        by_line, line_axis = scaling.power_of_two(-2 * exponents), 1 - self.strips.k_axis
        spread = lax.broadcast_in_dim(by_line, self.strips.block, (line_axis,))
        return plgpu.layout_cast(spread, self._layout)

    def _guess(self, magnitudes: jax.Array) -> jax.Array:
        return scaling.half_exponent(self.largest_by_line(magnitudes), _GUESSED_TOP)

    def _spec(self, matrix: jax.Array) -> plgpu.BlockSpec:
        return plgpu.BlockSpec(
            (None, *self.strips.block),
            lambda k: (matrix, *self.strips.operand.as_stored(self.index, k)),
            memory_space=plgpu.SMEM,
        )

    @property
    def _layout(self) -> Any:
        if not self.strips.is_aligned:
            return scalar_layout(min(self.strips.block[1], 32))
        width = min(self.strips.block[1], 128)
        return contiguous_layout(512 // width, width)  # Mosaic reduces runs of four at most.

    @property
    def _line_layout(self) -> Any:
        return self._layout.reduce(self.strips.k_axis)
