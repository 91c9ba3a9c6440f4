"""A transformer layer's operations: fused on chip on Hopper in bfloat16, and unfused elsewhere.

These names, and those of `pallas_kernels` itself, are all that a model imports. A planner reads
what each operation needs on chip and makes a `LayerPlan`. Its `run` picks the back end, and hands
the model the `LayerKernels` that the operations take.
"""

from pallas_kernels.dispatch import Implementation
from pallas_kernels.rowwise.rows import RowOp
from pallas_kernels.rowwise.tiling import Tiling
from pallas_kernels.tiers import SMEM_BYTES
from pallas_kernels.transformer.attention.operation import attend
from pallas_kernels.transformer.attention.rope_table import Rotary
from pallas_kernels.transformer.layer import fused_needs, row_operations
from pallas_kernels.transformer.linear.mlp import mlp_and_norm
from pallas_kernels.transformer.linear.normed import project_and_norm
from pallas_kernels.transformer.linear.plain import project
from pallas_kernels.transformer.local import TAPS, mix_locally
from pallas_kernels.transformer.mixer.operation import mix_and_norm
from pallas_kernels.transformer.needs import LayerShape, Needs
from pallas_kernels.transformer.operands import ResidualStream
from pallas_kernels.transformer.plan import Fusion, LayerKernels, LayerPlan
from pallas_kernels.transformer.tail.operation import project_and_mlp

__all__ = [
    "SMEM_BYTES",
    "TAPS",
    "Fusion",
    "Implementation",
    "LayerKernels",
    "LayerPlan",
    "LayerShape",
    "Needs",
    "ResidualStream",
    "Rotary",
    "RowOp",
    "Tiling",
    "attend",
    "fused_needs",
    "mix_and_norm",
    "mix_locally",
    "mlp_and_norm",
    "project",
    "project_and_mlp",
    "project_and_norm",
    "row_operations",
]
