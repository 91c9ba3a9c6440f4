"""The authors' two implementations: the settings that each has, and how its YAML is read."""

import contextlib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from hrm import upgrade


class Implementation(NamedTuple):
    """The authors' code for one architecture.

    Attributes:
      name: The model's class, as `arch.name` gives it.
      fields: The fields of a `Config` that it has.
      defaults: Its defaults, where they are not those of the published HRM.
      unsupported: Values of those fields that it cannot run.
      data_setting: Its setting for the dataset, with an empty value.
      has_average: Whether it can keep a moving average of the weights.
    """

    name: str
    fields: tuple[str, ...]
    defaults: Mapping[str, Any]
    unsupported: Mapping[str, Any]
    data_setting: Mapping[str, Any]
    has_average: bool


# Both implementations need these, and the weights do not show them.
REQUIRED_FIELDS = "num_heads", "H_cycles", "L_cycles", "pos_encodings", "halt_max_steps"
_SHARED_FIELDS = (
    *REQUIRED_FIELDS,
    *("puzzle_emb_ndim", "hidden_size", "expansion", "H_layers", "L_layers", "rope_theta"),
    *("rms_norm_eps", "halt_exploration_prob", "forward_dtype"),
)
_NOT_ABOUT_THE_MODEL = "name", "batch_size"

HRM = Implementation(
    "hrm.hrm_act_v1@HierarchicalReasoningModel_ACTV1",
    _SHARED_FIELDS,
    defaults={"puzzle_emb_ndim": 0},
    unsupported={"forward_dtype": "float32", "pos_encodings": "none"},  # FlashAttention is 16-bit.
    data_setting={"data_path": ""},
    has_average=False,
)
TRM = Implementation(
    "recursive_reasoning.trm@TinyRecursiveReasoningModel_ACTV1",
    (*_SHARED_FIELDS, "puzzle_emb_len", "mlp_t", "no_ACT_continue"),
    defaults={"puzzle_emb_ndim": 0, "puzzle_emb_len": 16, "H_layers": 0, "architecture": "trm"},
    unsupported={},
    data_setting={"data_paths": []},
    has_average=True,
)
BY_ARCHITECTURE = {"hrm": HRM, "trm": TRM}


def config_fields(arch: Mapping[str, Any], types: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of `Config` for the authors' `arch` section.

    Args:
      arch: The section, with the data's sizes added.
      types: The type of each field of a `Config`.
    """
    values = {name: arch[name] for name in arch if name not in _NOT_ABOUT_THE_MODEL}
    if isinstance(values.get("loss"), Mapping):
        values["loss_type"] = values.pop("loss").get("loss_type")
    if unknown := [name for name in values if name not in types]:
        raise ValueError(f"Got unknown fields {unknown}. A model has {', '.join(types)}.")
    values = {name: _resolve(value, types[name], values) for name, value in values.items()}
    if missing := [name for name in ("seq_len", "vocab_size") if name not in values]:
        raise ValueError(f"The config lacks {missing}. Add them from the data's dataset.json.")
    return upgrade.config({**_implementation(arch.get("name"), values).defaults, **values})


def _implementation(name: Any, values: Mapping[str, Any]) -> Implementation:
    is_named = isinstance(name, str) and name.endswith(TRM.name.partition("@")[2])
    is_other = values.get("architecture", "trm") != "trm"
    return TRM if (is_named or values.get("H_layers") == 0) and not is_other else HRM


def _resolve(value: Any, kind: Any, fields: Mapping[str, Any]) -> Any:
    """Returns what a value from YAML means: that reads `1e-5` and `${.hidden_size}` as strings."""
    if isinstance(value, str) and (reference := re.fullmatch(r"\$\{\.(\w+)\}", value)):
        value = fields.get(reference[1], value)
    if isinstance(value, str) and kind is float:
        with contextlib.suppress(ValueError):  # The field's own check words the error.
            return float(value)
    return value
