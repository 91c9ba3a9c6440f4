"""The kernels that a layer can launch, listed for a planner."""

import numpy as np

from pallas_kernels.rowwise import rms_norm, swiglu, transfer
from pallas_kernels.rowwise.rows import RowOp
from pallas_kernels.transformer.attention import float32
from pallas_kernels.transformer.attention import operation as attention
from pallas_kernels.transformer.linear import mlp, normed, plain
from pallas_kernels.transformer.mixer import operation as mixer
from pallas_kernels.transformer.needs import LayerShape, Needs
from pallas_kernels.transformer.tail import operation as tail


def fused_needs(shape: LayerShape, is_bfloat16: bool) -> dict[str, Needs]:
    """Returns the needs of each fused operation in a layer, by its field in `Fusion`.

    Plan them in this order, and leave out what `Fusion.covers` by then.
    """
    if not is_bfloat16:  # The products then need all the registers for their own sums.
        own = float32.needs(shape)
        return {"float32_attention": own} if own else {}
    mixing: dict[str, Needs | None]
    if shape.mixer_intermediate:
        mixing = {"mixer": mixer.needs(shape)}
    else:
        mixing = {"qkv": plain.needs(shape), "attention": attention.needs(shape)}
    needs = {
        **mixing,
        "tail": tail.needs(shape),
        "swiglu": mlp.needs(shape),
        "norm": normed.needs(shape),
    }
    return {field: each for field, each in needs.items() if each}


def row_operations(shape: LayerShape, dtype: np.dtype) -> dict[str, tuple[RowOp, ...]]:
    """Returns the unfused "norm" and "swiglu", each with its gradient, and a state's "transfer"."""
    return {
        "norm": rms_norm.operations(shape.hidden, dtype),
        "swiglu": swiglu.operations(shape.intermediate, dtype),
        "transfer": (transfer.operation(shape.rows * shape.hidden, (dtype,), (dtype,)),),
    }
