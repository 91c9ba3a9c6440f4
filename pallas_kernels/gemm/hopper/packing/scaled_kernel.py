"""The kernel that finds each line's scale and writes the line's terms, in one read.

A line's scale depends on its largest magnitude, which is known only at the line's end, and a strip
of whole lines does not fit on chip. But float16 has range to spare. So a program guesses the scales
from its strip's first block, leaves headroom, and checks as it goes. Only a strip that outgrows its
guess is read and written a second time.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from pallas_kernels import bits
from pallas_kernels.gemm import scaling
from pallas_kernels.gemm.guard import Evidence, Tally
from pallas_kernels.gemm.hopper.packing.base import Job, Packed, Split
from pallas_kernels.gemm.hopper.packing.strips import Strips
from pallas_kernels.gpu import launch, unaligned
from pallas_kernels.gpu.layouts import contiguous_layout, scalar_layout
from pallas_kernels.gpu.ring import Index, Ref, store_unoptimized
from pallas_kernels.tiers import unaligned_block

# A guess puts the first block's largest magnitude at 2 to this power, or up to 4 times as high. At
# 2⁶, rounding a subnormal term costs at most 2⁻³¹ of the line's norm. A guard refuses lines that
# lie too low, so there it pays to leave less headroom.
_GUESSED_TOP, _GUARDED_TOP = 6, 9
_LIMIT = 2.0 ** (scaling.FLOAT16_TOP + 2)


class _Results(NamedTuple):
    """One operand's part of the kernel's outputs, as in `Packed`."""

    terms: Any
    roots: Any
    evidence: Any


class _Survey(NamedTuple):
    """What a reading of a strip has found: for each line, or as yet for each part of a line."""

    largest: jax.Array
    tally: Tally | None


def pack(jobs: Sequence[Job], k: int, cores: int, has_evidence: bool) -> list[Packed]:
    """Scales and splits operands. Each gets one stack of float16 terms.

    They share a launch, because one operand alone often has too few strips to keep HBM busy.
    """
    strips = [Strips.of(job, k, cores) for job in jobs]
    arrays, tree = jax.tree.flatten([job.stack for job in jobs])
    out_types, out_tree = jax.tree.flatten([_result_types(each, has_evidence) for each in strips])
    # Programs start in order, so those with the longest strips come first.
    order = sorted(range(len(jobs)), key=lambda i: -strips[i].lines)

    def kernel(*refs: Ref) -> None:
        planes = jax.tree.unflatten(tree, refs[: len(arrays)])
        outs = jax.tree.unflatten(out_tree, refs[len(arrays) :])
        program = lax.axis_index("program")
        for i in order:
            own = functools.partial(_pack_strip, strips[i], jobs[i].split, planes[i], outs[i])
            pl.when((program >= 0) & (program < strips[i].programs))(
                functools.partial(own, program)
            )
            program -= strips[i].programs

    results = launch.kernel(
        kernel,
        out_type=out_types,
        grid=(sum(each.programs for each in strips),),
        grid_names=("program",),
        kernel_name="flyte_scaled_pack",
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*arrays)
    each = zip(jobs, jax.tree.unflatten(out_tree, results), strict=True)
    return [Packed((terms,), job.batch, *rest) for job, (terms, *rest) in each]


def _result_types(strips: Strips, has_evidence: bool) -> _Results:
    evidence = strips.matrices, len(Evidence._fields), strips.count * strips.lines
    return _Results(
        jax.ShapeDtypeStruct((strips.terms * strips.matrices, *strips.padded), jnp.float16),
        jax.ShapeDtypeStruct((strips.matrices, strips.padded_scales), jnp.float32),
        jax.ShapeDtypeStruct(evidence, jnp.float32) if has_evidence else None,
    )


def _pack_strip(
    strips: Strips, split: Split, planes: Sequence[Ref], outs: _Results, program: jax.Array
) -> None:
    place, has_evidence = launch.divide(program, strips.count), outs.evidence is not None
    strip = _Strip(strips, split, planes, outs.terms, *place, has_evidence)

    def read(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        reading, known = state
        used, (largest, tally) = strip.convert(known, guesses=reading == 0)

        # The lines that fit keep their scales, so that no line's result depends on its neighbours.
        scaled = largest * scaling.power_of_two(-2 * used)
        if tally:  # A line that the guard refuses at any scale is not worth a second reading.
            scaled = jnp.where(tally.spread(strips.k) < jnp.inf, scaled, 0)
        exact = scaling.half_exponent(largest, scaling.FLOAT16_TOP)
        exponents = jnp.where(scaled < _LIMIT, used, exact)

        lines = pl.ds(strip.index * strips.lines, strips.lines)
        store_unoptimized(outs.roots.at[strip.matrix, lines], scaling.power_of_two(exponents))
        if tally:
            evidence = Evidence.of(tally, largest, scaling.power_of_two(-2 * exponents), strips.k)
            for field, numbers in enumerate(evidence):
                store_unoptimized(outs.evidence.at[strip.matrix, field, lines], numbers)

        fits = jnp.max(scaled) < _LIMIT
        # The first terms must land before those that replace them.
        pl.when(~fits)(lambda: plgpu.wait_smem_to_gmem(0))
        return reading + 1 + fits.astype(jnp.int32), exponents

    # As a loop, both readings share their code, which nearly halves the time to compile.
    lax.while_loop(lambda state: state[0] < 2, read, (jnp.int32(0), strip.no_exponents()))


@dataclasses.dataclass(frozen=True)
class _Strip:
    """One program's lines: strip number `index` of one `matrix`."""

    strips: Strips
    split: Split
    planes: Sequence[Ref]
    terms: Ref
    matrix: jax.Array
    index: jax.Array
    tallies: bool

    def no_exponents(self) -> jax.Array:
        return plgpu.layout_cast(jnp.zeros(self.strips.lines, jnp.int32), self._line_layout)

    def convert(self, exponents: jax.Array, guesses: jax.Array) -> tuple[jax.Array, _Survey]:
        """Streams the strip through SMEM, and writes its terms. It uses `exponents`, or `guesses`.

        Returns the exponents used, and what it found in each line.
        """

        def step(indices: tuple[jax.Array], *args: Any) -> tuple[jax.Array, _Survey]:
            *refs, (used, survey) = args
            planes, outs = refs[: len(self.planes)], refs[len(self.planes) :]
            loaded = [plgpu.load(p, layout=self._layout, optimized=False) for p in planes]
            values = bits.join(loaded)
            survey = self._add(survey, jnp.abs(values))
            used = lax.cond(
                guesses & (indices[0] == 0), self._guess, lambda _: used, survey.largest
            )
            for ref, term in zip(outs, self.split([values * self._factors(used)]), strict=True):
                store_unoptimized(ref, term)
            return used, survey

        def zeros(dtype: DTypeLike) -> jax.Array:
            return plgpu.layout_cast(jnp.zeros(self._part, dtype), self._layout)

        tally = Tally(*map(zeros, (jnp.float32, jnp.int32, jnp.int32))) if self.tallies else None
        carry = exponents, _Survey(zeros(jnp.float32), tally)
        used, (largest, tally) = self._stream(step, carry)
        by_line = jax.tree.map(lambda sums: jnp.sum(sums, self.strips.k_axis), tally)
        return used, _Survey(jnp.max(largest, self.strips.k_axis), by_line)

    def _add(self, survey: _Survey, magnitudes: jax.Array) -> _Survey:
        """Returns the survey with one more block. It is folded along K, to save registers."""
        depth, (largest, tally) = self._part[self.strips.k_axis], survey
        for start in range(0, self.strips.depth, depth):
            part = magnitudes[self.strips.operand.as_stored(np.s_[:], np.s_[start : start + depth])]
            largest = jnp.maximum(largest, part)
            tally = tally and Tally(*map(jnp.add, tally, Tally.of(part)))
        return _Survey(largest, tally)

    def _stream(self, step: Callable[..., Any], carry: Any) -> Any:
        """Folds `step` over the blocks of the planes and of the terms."""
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

    def _factors(self, exponents: jax.Array) -> jax.Array:
        """Returns a block of the factors that scale its lines."""
        by_line, line_axis = scaling.power_of_two(-2 * exponents), 1 - self.strips.k_axis
        spread = lax.broadcast_in_dim(by_line, self.strips.block, (line_axis,))
        return plgpu.layout_cast(spread, self._layout)

    def _guess(self, magnitudes: jax.Array) -> jax.Array:
        top = _GUARDED_TOP if self.tallies else _GUESSED_TOP
        return scaling.half_exponent(jnp.max(magnitudes, self.strips.k_axis), top)

    def _spec(self, matrix: jax.Array) -> plgpu.BlockSpec:
        return plgpu.BlockSpec(
            (None, *self.strips.block),
            lambda k: (matrix, *self.strips.operand.as_stored(self.index, k)),
            memory_space=plgpu.SMEM,
        )

    @property
    def _tile(self) -> tuple[int, int]:
        """The part of a block that the warpgroup holds in one vector for each thread."""
        values = 512 if self.strips.is_aligned else 128  # Mosaic reduces runs of four at most.
        width = min(self.strips.block[1], values // 4)
        return values // width, width

    @property
    def _part(self) -> tuple[int, int]:
        """The shape of a block once it is folded along K into single tiles."""
        return self.strips.operand.as_stored(self.strips.lines, self._tile[self.strips.k_axis])

    @property
    def _layout(self) -> Any:
        height, width = self._tile
        return contiguous_layout(height, width) if self.strips.is_aligned else scalar_layout(width)

    @property
    def _line_layout(self) -> Any:
        return self._layout.reduce(self.strips.k_axis)
