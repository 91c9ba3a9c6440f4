"""What the tier manager is told of a model. "L" and "H" here are the model's levels."""

from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_kernels.transformer import LayerShape


class Workload(NamedTuple):
    """The kernels' work in one segment, forward.

    Attributes:
      rows: The batch times the positions.
      hidden: The width of a state.
      intermediate: The width of SwiGLU's result.
      dtype: The type of the activations.
      l_blocks: Evaluations of a block of the L level.
      h_blocks: Evaluations of a block of the H level.
      handovers: The times that a state passes from one level to the other.
      positions: The length of a sequence, or None to leave attention unfused.
      heads: Attention heads.
      narrow_levels: The levels that are in bfloat16 even if `dtype` is wider.
      normed_mlp: Whether the MLP norms its hidden layer.
      mixer_intermediate: The width of the token mixer's SwiGLU, if the blocks have one in place of
        attention. It needs `positions`.
      local_mixing: Whether a convolution stands ahead of each MLP.
    """

    rows: int
    hidden: int
    intermediate: int
    dtype: DTypeLike
    l_blocks: int
    h_blocks: int
    handovers: int
    positions: int | None = None
    heads: int = 1
    narrow_levels: tuple[str, ...] = ()
    normed_mlp: bool = False
    mixer_intermediate: int | None = None
    local_mixing: bool = False

    @property
    def layer(self) -> LayerShape:
        sizes = self.rows, self.hidden, self.intermediate, self.positions, self.heads
        return LayerShape(*sizes, self.normed_mlp, self.mixer_intermediate, self.local_mixing)

    def is_bfloat16(self, level: str) -> bool:
        return jnp.dtype(self.dtype) == jnp.bfloat16 or level in self.narrow_levels
