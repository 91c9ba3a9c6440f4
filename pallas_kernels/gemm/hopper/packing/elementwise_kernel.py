"""The kernel that splits an operand into terms, element by element."""

import math

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
from jax import lax

from pallas_kernels import bits
from pallas_kernels.gemm.hopper.packing.base import Split
from pallas_kernels.gpu import launch
from pallas_kernels.gpu.ring import Ref

_CHUNK = 4096  # Elements for one program: enough loads in flight to reach HBM's bandwidth.


def pack(planes: bits.Planes, split: Split, keeps: int) -> bits.Planes:
    """Returns `split(planes)`, for planes that are made of whole `wgmma` tiles.

    It `keeps` so many first planes, which are terms already, and does not copy them.
    """
    shape, kept = planes[0].shape, planes[:keeps]
    made_types = jax.eval_shape(split, planes)[len(kept) :]
    chunk = math.gcd(planes[0].size, _CHUNK)
    chunks = planes[0].size // chunk
    layout = plgpu.Layout.WG_STRIDED((chunk,), vec_size=min(8, chunk // 128))

    def flyte_pack(*refs: Ref) -> None:
        mine = [ref.at[lax.axis_index("chunk")] for ref in refs]
        terms = split([plgpu.load(ref, layout=layout) for ref in mine[: len(planes)]])
        for ref, term in zip(mine[len(planes) :], terms[len(kept) :], strict=True):
            ref[...] = term

    made = launch.kernel(
        flyte_pack,
        out_type=[jax.ShapeDtypeStruct((chunks, chunk), term.dtype) for term in made_types],
        grid=(chunks,),
        grid_names=("chunk",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )(*(plane.reshape(chunks, chunk) for plane in planes))
    return (*kept, *(term.reshape(shape) for term in made))
