"""How a fused operation tells a planner what it needs on chip, and what it moves."""

from collections.abc import Sequence
from typing import Any, NamedTuple


class LayerShape(NamedTuple):
    """The sizes of a layer's work on one device.

    Attributes:
      rows: The batch times the positions.
      hidden: The width of the residual stream.
      intermediate: The width of SwiGLU's result.
      positions: The length of a sequence, or None to leave attention unfused.
      heads: Attention heads.
      normed_mlp: Whether the MLP norms its hidden layer.
      mixer_intermediate: The width of the token mixer's SwiGLU, in a layer that has one in place
        of attention and its two products. It needs `positions`.
      local_mixing: Whether a convolution stands ahead of the MLP.
    """

    rows: int
    hidden: int
    intermediate: int
    positions: int | None
    heads: int
    normed_mlp: bool = False
    mixer_intermediate: int | None = None
    local_mixing: bool = False

    @property
    def normed_inputs(self) -> tuple[int, ...]:
        """The width of the input of each product that a norm over the features follows."""
        return (self.intermediate,) if self.mixer_intermediate else (self.hidden, self.intermediate)


class Option(NamedTuple):
    """One way to launch a fused kernel and its gradient. A `Fusion` holds its `setting`."""

    setting: Any
    description: str
    smem_bytes: int


class Needs(NamedTuple):
    """What a fused operation needs for a layer of some shape.

    Attributes:
      name: What a printed plan calls it.
      options: The preferred launch, and then ever smaller ones.
      obstacle: Why it has no options, if it has none.
      traffic: For each of its launches in a layer, forward, the bytes read and the bytes written.
    """

    name: str
    options: Sequence[Option]
    obstacle: str | None
    traffic: Sequence[tuple[int, int]]
