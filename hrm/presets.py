"""Models and recipes that are known to learn."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Preset(NamedTuple):
    """The fields of a `Config` and a `Recipe` that differ from the published ones."""

    config: Mapping[str, Any]
    recipe: Mapping[str, Any]
    validate_every: int
    epochs: int | None = None  # In place of the recipe's steps.


PRESETS = {
    # For 4×4 Sudoku on a CPU. With short segments it often halts on a first answer that is wrong,
    # so it has two long ones. The average does better than a falling rate would.
    "tiny": Preset(
        config={
            "hidden_size": 64,
            "puzzle_emb_ndim": 64,
            "num_heads": 4,
            "H_layers": 1,
            "L_layers": 1,
            "pos_encodings": "learned",
            "H_cycles": 4,
            "halt_max_steps": 2,
            "forward_dtype": "float32",
        },
        recipe={
            "steps": 1200,
            "batch_size": 32,
            "lr": 3e-3,
            "puzzle_emb_lr": 3e-3,
            "weight_decay": 0.1,
            "puzzle_emb_weight_decay": 0.1,
            "lr_warmup_steps": 50,
            "average_decay": 0.99,
        },
        validate_every=400,
    ),
    # For 9×9 Sudoku in a few minutes on one GPU.
    "small": Preset(
        config={
            "hidden_size": 256,
            "puzzle_emb_ndim": 256,
            "num_heads": 4,
            "H_layers": 2,
            "L_layers": 2,
        },
        recipe={
            "steps": 28_000,
            "batch_size": 256,
            "lr": 4e-4,
            "puzzle_emb_lr": 4e-4,
            "lr_warmup_steps": 300,
            "lr_min_ratio": 0.1,
            "average_decay": 0.999,
        },
        validate_every=2000,
    ),
    # The authors' model and recipe for Sudoku-Extreme and Maze-Hard.
    "published": Preset(config={}, recipe={}, validate_every=2000, epochs=20_000),
}
