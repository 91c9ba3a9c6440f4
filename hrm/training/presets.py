"""Models, each with a recipe that trains it."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from hrm import tasks


class Preset(NamedTuple):
    """The fields of a `Config` and a `Recipe` that differ from their defaults."""

    config: Mapping[str, Any]
    recipe: Mapping[str, Any]
    validate_every: int
    epochs: int | None = None  # In place of the recipe's steps.
    by_task: Mapping[str, "Preset"] = MappingProxyType({})  # For tasks with settings of their own.

    def for_task(self, task: str | None) -> "Preset":
        return self.by_task.get(task or "", self)

    def changed(self, config: Mapping[str, Any], recipe: Mapping[str, Any]) -> "Preset":
        return self._replace(config={**self.config, **config}, recipe={**self.recipe, **recipe})

    def config_for(self, task: str | None) -> dict[str, Any]:
        """Returns the config's fields. Position tables are the task's own, or else RoPE."""
        if not self.config.get("position_tables"):
            return dict(self.config)
        if tasks.find(task).coordinates:
            return {**self.config, "position_tables": task}
        encodings = "learned" if self.config.get("pos_encodings") == "learned" else "rope"
        return {**self.config, "position_tables": "", "pos_encodings": encodings}

    def recipe_for(self, task: str | None) -> dict[str, Any]:
        """Returns the recipe's fields, but for those parts that the task lacks."""
        found = tasks.find(task)
        offered = {"extra_clues": found.takes_extra_clues, "auxiliary_loss": found.auxiliary_loss}
        fields = {name: value for name, value in self.recipe.items() if offered.get(name, True)}
        return {**fields, "augment": found.augment is not None}


# What the published Tiny Recursive Models share.
_TRM = {"architecture": "trm", "H_layers": 0, "L_layers": 2, "H_cycles": 3, "puzzle_emb_len": 16}
_TRM_AVERAGE = {"average_decay": 0.999, "average_warmup": False}

# docs/reference/reasoners.md credits its parts.
_QUICK = Preset(
    config={
        "architecture": "trm",
        "hidden_size": 256,
        "puzzle_emb_ndim": 256,
        "num_heads": 4,
        "H_layers": 0,
        "L_layers": 2,
        "H_cycles": 3,
        "L_cycles": 4,
        "pos_encodings": "none",
        "position_tables": "sudoku",
        "qk_norm": True,
        "normed_mlp": True,
        "answer_feedback": True,
        "halt_max_steps": 32,
        "halt_loss_weight": 0.05,
        "loss_type": "softmax_cross_entropy",
    },
    recipe={
        "steps": 13_000,
        "batch_size": 204,  # Its rows are then just under 128 for each of 132 cores.
        "lr": 1e-3,
        "weight_decay": 0.1,
        "muon_lr": 0.01,
        "puzzle_emb_lr": 3e-4,
        "puzzle_emb_weight_decay": 0.1,
        "lr_warmup_steps": 100,
        # As the rate nears zero, the model stops revising its answers to puzzles that it has not
        # solved, and solves a third fewer. So the average removes the noise instead.
        "lr_min_ratio": 0.25,
        "average_decay": 0.999,
        "clip_norm": 1.0,
        "auxiliary_loss": 0.3,
        "feedback_noise": 0.15,
    },
    validate_every=2000,
)
_QUICK_MAZE = _QUICK.changed(
    config={
        "hidden_size": 128,
        "puzzle_emb_ndim": 0,
        "num_heads": 2,
        "expansion": 3.0,
        "H_cycles": 1,
        "L_cycles": 6,
        "local_mixing": True,
        "pos_encodings": "rope",
        "rope_theta": 60.0,
        "position_tables": "",
        "normed_mlp": False,
        "answer_feedback": False,
        "halt_max_steps": 8,
        "halt_exploration_prob": 0.5,
    },
    recipe={"steps": 9000, "batch_size": 32, "muon_weight_decay": 0.03, "feedback_noise": 0.0},
)
# The cycles are priml's, at half of its width, so that one kernel does a block's tail.
_THOROUGH = _QUICK.changed(
    config={"H_cycles": 6, "L_cycles": 9},
    recipe={"steps": 17_000, "batch_size": 408, "muon_lr": 0.015},
)._replace(validate_every=6000)
# More steps do not help the small model, so this one is wider and deeper, and sees its last answer.
_THOROUGH_MAZE = _QUICK_MAZE.changed(
    config={
        "hidden_size": 256,
        "num_heads": 4,
        "H_cycles": 3,
        "L_cycles": 7,
        "normed_mlp": True,
        "answer_feedback": True,
    },
    recipe={"steps": 24_000, "muon_weight_decay": 0.02, "feedback_noise": 0.15},
)._replace(validate_every=6000)


def _with_grids(preset: Preset, maze: Preset, arc_steps: int) -> Preset:
    """Adds settings for mazes and for ARC.

    ARC has one segment, because in so short a run new examples teach far more than further
    segments. Muon's decay keeps it from learning its few pairs by heart. Its embedding has the
    TRM's rate.
    """
    arc = maze.changed(
        config={
            "puzzle_emb_ndim": maze.config["hidden_size"],
            "puzzle_emb_broadcast": True,
            "H_cycles": 1,
            "L_cycles": 5,
            "answer_feedback": False,
            "halt_max_steps": 1,
        },
        recipe={
            "steps": arc_steps,
            "batch_size": 64,
            "puzzle_emb_lr": 1e-2,
            "muon_weight_decay": 0.05,
            "feedback_noise": 0.0,
        },
    )
    return preset._replace(by_task={"maze": maze, "arc": arc})


DEFAULT = "small"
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
    # For 9×9 Sudoku in a few minutes on one GPU. At this base, two rotary frequencies have periods
    # of 9 and 27 positions, which are those of a grid's columns and boxes.
    "small": Preset(
        config={
            "hidden_size": 256,
            "puzzle_emb_ndim": 256,
            "num_heads": 4,
            "H_layers": 2,
            "L_layers": 2,
            "H_cycles": 3,
            "L_cycles": 1,
            "rope_theta": 335.0,
        },
        recipe={
            "steps": 36_000,
            "batch_size": 256,
            "lr": 3e-4,
            "puzzle_emb_lr": 4e-4,
            "lr_warmup_steps": 300,
            "lr_min_ratio": 0.1,
            "average_decay": 0.999,
            "extra_clues": 0.5,
        },
        validate_every=3000,
    ),
    # For about one and eight minutes on one H100 or H200.
    "quick": _with_grids(_QUICK, _QUICK_MAZE, arc_steps=6000),
    "thorough": _with_grids(_THOROUGH, _THOROUGH_MAZE, arc_steps=25_000),
    # The HRM's authors' model and recipe for Sudoku-Extreme and Maze-Hard.
    "published": Preset(config={}, recipe={}, validate_every=2000, epochs=20_000),
    # The TRM's authors' models and recipes for Sudoku-Extreme, Maze-Hard and ARC.
    "trm-sudoku": Preset(
        config=_TRM | {"L_cycles": 6, "mlp_t": True, "pos_encodings": "none"},
        recipe=_TRM_AVERAGE,
        validate_every=2000,
        epochs=50_000,
    ),
    "trm-maze": Preset(
        config=_TRM | {"L_cycles": 4}, recipe=_TRM_AVERAGE, validate_every=2000, epochs=50_000
    ),
    "trm-arc": Preset(
        config=_TRM | {"L_cycles": 4},
        recipe=_TRM_AVERAGE
        | {"puzzle_emb_lr": 1e-2, "weight_decay": 0.1, "puzzle_emb_weight_decay": 0.1},
        validate_every=2000,
        epochs=100_000,
    ),
}
