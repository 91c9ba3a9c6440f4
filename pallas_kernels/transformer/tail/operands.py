"""What the kernels of a block's tail read and write: arrays outside them, and refs inside."""

from typing import Any, NamedTuple


class Operands(NamedTuple):
    """Attention's result and the skip connection, (rows, hidden), and the three weights."""

    mixed: Any
    skip: Any
    projection: Any
    gate_up: Any
    down: Any


class Saved(NamedTuple):
    """The result, and what its gradient reads. Only a normed MLP has `branch` and `r`.

    Attributes:
      y: The result, (rows, hidden).
      x: The MLP's input, (rows, hidden).
      wide: The gate/up product, (rows, 2 × intermediate).
      gated: SwiGLU's result, (rows, intermediate).
      x_scale: What the first norm multiplied each row by, (rows,), in float32.
      y_scale: The same for the second.
      branch: The MLP's result, (rows, hidden).
      r: The same as `x_scale`, for the MLP's own norm.
    """

    y: Any
    x: Any = None
    wide: Any = None
    gated: Any = None
    x_scale: Any = None
    y_scale: Any = None
    branch: Any = None
    r: Any = None


class Cotangents(NamedTuple):
    """Those of the tail's inputs, and of its products. The projection's is that of `skip`."""

    mixed: Any
    skip: Any
    wide: Any
    down_product: Any
