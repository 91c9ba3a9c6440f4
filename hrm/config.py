"""The shape of a model, in the field names of the authors' implementation."""

import dataclasses
import math
import reprlib
from collections.abc import Mapping
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np

from hrm import authors, upgrade
from hrm.fields import check_choices, check_integers, check_numbers, documented, setting

Level = Literal["L", "H"]  # The model's fast and slow level.

# A dataset decides these.
DATA_FIELDS = "seq_len", "vocab_size", "num_puzzle_identifiers", "puzzle_emb_variants"

_DTYPES = "bfloat16", "float32"
_LOSSES = "stablemax_cross_entropy", "softmax_cross_entropy"


@documented
@dataclasses.dataclass(frozen=True)
class Config:
    """A model. The defaults are those of the published Hierarchical Reasoning Model.

    "L" and "H" in a field's name are the model's fast and slow level, and not memory tiers.
    """

    seq_len: int = setting("A puzzle has this many tokens.")
    vocab_size: int = setting("There are this many kinds of token.")
    num_puzzle_identifiers: int = setting("There are this many puzzle identifiers.", 1)
    puzzle_emb_ndim: int = setting("The puzzle embedding has this width. 0 leaves it out.", 512)
    hidden_size: int = setting("The states of both levels have this width.", 512)
    num_heads: int = setting("Attention has this many heads.", 8)
    expansion: float = setting(
        "The MLP is two thirds of this times as wide as a state, rounded up to 256s.", 4.0
    )
    H_layers: int = setting(
        "The slow H level has this many blocks. A TRM uses the L level's, and ignores this.", 4
    )
    L_layers: int = setting("The fast L level has this many blocks.", 4)
    H_cycles: int = setting("A segment updates the slow H level this many times.", 2)
    L_cycles: int = setting(
        "The fast L level is updated this many times before each update of the H level.", 2
    )
    pos_encodings: str = setting(
        "Positions are encoded by rope, by a learned table, or by none.", "rope"
    )
    rope_theta: float = setting("RoPE's frequencies are powers of this base.", 10000.0)
    rms_norm_eps: float = setting("Each norm adds this to the mean square.", 1e-5)
    halt_max_steps: int = setting("A puzzle gets at most this many segments.", 16)
    halt_exploration_prob: float = setting(
        "With this chance, a puzzle in training gets a random minimum of steps.", 0.1
    )
    loss_type: str = setting(
        "The token loss is stablemax_cross_entropy or softmax_cross_entropy.",
        "stablemax_cross_entropy",
    )
    forward_dtype: str = setting(
        "Activations are bfloat16, or float32 to read all of the weights' bits.", "bfloat16"
    )
    H_dtype: str | None = setting("This overrides `forward_dtype` in the slow H level.", None)
    L_dtype: str | None = setting("This overrides `forward_dtype` in the fast L level.", None)
    cudnn_attention: bool = setting(
        "If this is set, attention may use our kernels or cuDNN, not only XLA.", True
    )
    architecture: str = setting(
        "This lies between the embeddings and the heads: hrm, trm or your own.", "hrm"
    )
    puzzle_emb_len: int = setting(
        "The puzzle embedding is padded to this many positions. 0 takes the fewest.", 0
    )
    mlp_t: bool = setting(
        "If this is set, a TRM mixes its positions by an MLP, and has no attention.", False
    )
    no_ACT_continue: bool = setting(
        "If this is set, a TRM halts by q_halt alone, and otherwise as the HRM does.", True
    )
    qk_norm: bool = setting("If this is set, each head's queries and keys get an RMSNorm.", False)
    normed_mlp: bool = setting(
        "If this is set, the MLP's hidden layer is sigmoid(gate) · RMSNorm(gate · up).", False
    )
    position_tables: str = setting(
        "The task of this name adds a learned table for each of its coordinates.", ""
    )
    answer_feedback: bool = setting(
        "If this is set, a segment also reads the answer of the one before it.", False
    )
    halt_loss_weight: float = setting(
        "The halting loss counts this many times beside the token loss.", 0.5
    )
    remat: bool = setting(
        "If this is set, the gradient recomputes each pass through a level, to save memory.", False
    )
    local_mixing: bool = setting(
        "If this is set, the tokens are a square grid: a 3 × 3 convolution precedes each MLP, and "
        "RoPE has two dimensions.",
        False,
    )
    puzzle_emb_broadcast: bool = setting(
        "If this is set, the puzzle embedding is added to every token, and needs no position.",
        False,
    )
    puzzle_emb_variants: int = setting(
        "This many consecutive identifiers share a row of the puzzle embedding. A small table, "
        "common to all rows, tells them apart.",
        1,
    )

    def __post_init__(self) -> None:
        check_integers(self, *DATA_FIELDS, least=1)
        check_integers(self, "hidden_size", "num_heads", "halt_max_steps", least=1)
        check_integers(self, "L_layers", "H_cycles", "L_cycles", least=1)
        check_integers(self, "H_layers", "puzzle_emb_ndim", "puzzle_emb_len", least=0)
        check_numbers(self, "halt_loss_weight")
        check_numbers(self, "expansion", "rope_theta", least=1)
        check_numbers(self, "rms_norm_eps", "halt_exploration_prob", most=1)
        check_choices(self, "pos_encodings", among=("rope", "learned", "none"))
        check_choices(self, "loss_type", among=_LOSSES)
        check_choices(self, "forward_dtype", among=_DTYPES)
        check_choices(self, "H_dtype", "L_dtype", among=(*_DTYPES, None))
        check_choices(self, "cudnn_attention", "mlp_t", "no_ACT_continue", among=(True, False))
        check_choices(self, "qk_norm", "normed_mlp", "answer_feedback", among=(True, False))
        check_choices(self, "remat", "local_mixing", "puzzle_emb_broadcast", among=(True, False))
        if not (isinstance(self.architecture, str) and self.architecture.isidentifier()):
            raise ValueError(f"Got architecture={self.architecture!r}. Use a name such as 'hrm'.")
        if not isinstance(self.position_tables, str):
            tables = reprlib.repr(self.position_tables)
            raise ValueError(f"Got position_tables={tables}. Use a task's name, such as 'sudoku'.")
        self._check_combinations()

    def _check_combinations(self) -> None:
        sizes = f"Got hidden_size={self.hidden_size} and num_heads={self.num_heads}."
        if self.hidden_size % self.num_heads:
            raise ValueError(f"{sizes} Use a number of heads that divides the width.")
        if self.pos_encodings == "rope" and self.head_size % 2:
            raise ValueError(f"{sizes} RoPE turns pairs of features: give each head an even width.")
        if self.local_mixing and self.pos_encodings == "rope" and self.head_size % 4:
            raise ValueError(
                f"{sizes} For RoPE on a grid, give each head a multiple of 4 features."
            )
        if self.local_mixing and self.grid_side**2 != self.seq_len:
            raise ValueError(
                f"Got local_mixing=True, but {self.seq_len} tokens are no square. Turn it off."
            )
        if self.mlp_t and self.qk_norm:
            raise ValueError(
                "Got mlp_t=True and qk_norm=True, but a mixer has no queries. Use one."
            )
        if self.num_puzzle_identifiers % self.puzzle_emb_variants:
            raise ValueError(
                f"Got num_puzzle_identifiers={self.num_puzzle_identifiers}. Use a multiple of "
                f"puzzle_emb_variants={self.puzzle_emb_variants}."
            )
        room = self.puzzle_emb_len * self.hidden_size
        if room and not 0 < self.puzzle_emb_ndim <= room:
            raise ValueError(
                f"Got puzzle_emb_ndim={self.puzzle_emb_ndim} and puzzle_emb_len="
                f"{self.puzzle_emb_len}. Use a width from 1 to {room}, or puzzle_emb_len=0."
            )

    @classmethod
    def from_reference(cls, mapping: Mapping[str, Any]) -> "Config":
        """Reads the authors' model fields, as in the `arch` section of their `all_config.yaml`.

        The model is a TRM if `name` says so, or if `H_layers` is 0, unless `architecture` names
        another.
        """
        types = {field.name: field.type for field in dataclasses.fields(cls)}
        return cls(**authors.config_fields(mapping, types))

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(upgrade.config(state))

    @property
    def head_size(self) -> int:
        """The width of one attention head."""
        return self.hidden_size // self.num_heads

    @property
    def intermediate_size(self) -> int:
        """The width inside the MLP."""
        return self._mlp_width(self.hidden_size)

    @property
    def mixer_size(self) -> int | None:
        """The width inside the MLP over the positions, if there is one."""
        return self._mlp_width(self.positions) if self.mlp_t else None

    @property
    def grid_side(self) -> int:
        """The side of the square that the tokens make, for `local_mixing`."""
        return math.isqrt(self.seq_len)

    @property
    def prefix_len(self) -> int:
        """How many positions the puzzle's embedding takes, ahead of its tokens."""
        needed = math.ceil(self.puzzle_emb_ndim / self.hidden_size)
        return self.puzzle_emb_len or (0 if self.puzzle_emb_broadcast else needed)

    @property
    def positions(self) -> int:
        """The length of the sequence that the blocks see."""
        return self.prefix_len + self.seq_len

    def dtype(self, level: Level) -> np.dtype:
        """Returns the type of a level's state and activations."""
        return jnp.dtype({"L": self.L_dtype, "H": self.H_dtype}[level] or self.forward_dtype)

    def _mlp_width(self, inputs: int) -> int:
        return 256 * math.ceil(round(self.expansion * inputs * 2 / 3) / 256)


def sizes_of(description: object) -> dict[str, Any]:
    """Returns the fields of a `Config` that a dataset's description decides."""
    return {name: getattr(description, name) for name in DATA_FIELDS}
