"""Brings the fields of a stored config or recipe up to this release.

A checkpoint, an export or a pickle lacks the fields that were added after it was written. Each then
gets the value below, which gives the behaviour from before the field. So a change to a default in
`Config` or `Recipe` never changes a stored model. Add each new field here, and never edit a value.
"""

from collections.abc import Mapping
from typing import Any

CONFIG = {
    "H_dtype": None,
    "L_dtype": None,
    "cudnn_attention": True,
    "architecture": "hrm",
    "puzzle_emb_len": 0,
    "mlp_t": False,
    "no_ACT_continue": True,
    "qk_norm": False,
    "normed_mlp": False,
    "position_tables": "",
    "answer_feedback": False,
    "halt_loss_weight": 0.5,
    "remat": False,
    "local_mixing": False,
    "puzzle_emb_broadcast": False,
    "puzzle_emb_variants": 1,
}
RECIPE = {
    "extra_clues": 0.0,
    "muon_lr": 0.0,
    "muon_momentum": 0.6,
    "muon_weight_decay": 0.005,
    "clip_norm": 0.0,
    "auxiliary_loss": 0.0,
    "feedback_noise": 0.0,
    "average_warmup": True,
}


def config(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `Config` for the fields of a stored one."""
    return {**CONFIG, **stored}


def recipe(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `Recipe` for the fields of a stored one."""
    return {**RECIPE, **stored}
