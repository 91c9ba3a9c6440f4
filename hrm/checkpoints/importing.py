"""Reads the authors' checkpoints, and never runs code from them."""

import json
import reprlib
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import yaml

from flyte_jax.internal import excerpt
from hrm import authors
from hrm.checkpoints.checkpoint import Checkpoint
from hrm.checkpoints.exporting import FORMAT_VERSION, OWN_SECTION
from hrm.config import DATA_FIELDS, Config
from hrm.data import Description
from hrm.data._description import describe
from hrm.model import weights

# The authors' config leaves these to the dataset, but they are also the heights of matrices.
_HEIGHTS = {
    "vocab_size": "embed_tokens.embedding_weight",
    "num_puzzle_identifiers": "puzzle_emb.weights",
}
_MAX_CONFIG_BYTES = 2**20


class _Settings(NamedTuple):
    """What a config file says. Only one that `export` wrote has more than the model's fields."""

    fields: dict[str, Any]
    weight_format: str = "flyte24"
    description: Description | None = None


def import_checkpoint(
    path: Path,
    config_path: Path,
    description: Description | None,
    seq_len: int | None,
    weight_format: str | None,
) -> Checkpoint:
    """Returns the model in a file of weights and the YAML or JSON file that describes it.

    Each of the last three arguments overrides the config file, unless it is None.
    """
    arrays, (fields, stored_format, stored) = read_arrays(path), _read_settings(config_path)
    if stored and description and stored.identifiers_digest != description.identifiers_digest:
        stored.check_compatible(description)
    if stored and seq_len in (None, stored.seq_len):
        description = description or stored
    for field, suffix in _HEIGHTS.items():
        for name, array in arrays.items():
            if name.endswith(suffix) and array.ndim == 2:
                fields.setdefault(field, len(array))
    if seq_len is not None:
        fields["seq_len"] = seq_len
    for field in DATA_FIELDS if description else ():
        if fields.setdefault(field, value := getattr(description, field)) != value:
            raise ValueError(
                f"{path} has {field} {fields[field]}, but the dataset has {value}. Name the "
                "dataset that the model was trained on."
            )
    if "seq_len" not in fields:
        raise ValueError(
            f"{config_path} does not say how long a puzzle is. Name the model's dataset with "
            "--data, or give --seq_len: 81 for Sudoku, 900 for mazes and ARC."
        )
    if missing := [name for name in authors.REQUIRED_FIELDS if name not in fields]:
        raise ValueError(
            f"{config_path} lacks {', '.join(missing)}, which the weights in {path} do not show. "
            "Add what the model was trained with."
        )
    config = Config.from_reference(fields)
    params = weights.from_state_dict(arrays, config, weight_format or stored_format)
    model = Checkpoint(params, config, description)
    model.check_finite(f"The weights in {path} are damaged, or their training diverged.")
    return model


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    """Returns a file's arrays by name. Its contents tell its format: the authors use no suffix."""
    with path.open("rb") as file:
        start = file.read(9)
    try:
        if start[8:9] == b"{":
            with safetensors.safe_open(path, framework="numpy") as tensors:
                return {name: tensors.get_tensor(name) for name in tensors.keys()}  # noqa: SIM118
        if start.startswith(b"PK") and _is_npz(path):
            with np.load(path, allow_pickle=False) as archive:
                return dict(archive)
    except Exception as error:  # Each parser has errors of its own.
        raise ValueError(f"Cannot read {path}: {error}. Copy or export it again.") from error
    if start.startswith((b"PK", b"\x80")):
        return _read_torch(path)
    raise ValueError(f"{path} is not a safetensors, npz or PyTorch file. {excerpt(path)}")


def _is_npz(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def _read_torch(path: Path) -> dict[str, np.ndarray]:
    try:
        import torch
    except ImportError:
        raise ValueError(
            f"{path} is a PyTorch file, and torch is not installed. Install it, or export the "
            "weights as safetensors."
        ) from None
    if tuple(map(int, torch.__version__.split(".")[:2])) < (2, 6):
        raise ValueError(
            f"A file can run code in torch {torch.__version__} in spite of weights_only. Upgrade "
            "to 2.6 or newer, or export the weights as safetensors."
        )
    try:
        tensors = torch.load(path, map_location="cpu", weights_only=True)
        return {str(name): tensor.detach().float().numpy() for name, tensor in tensors.items()}
    except Exception as error:  # Torch's own message suggests turning weights_only off.
        raise ValueError(
            f"{path} is damaged, or is more than a dictionary of tensors ({type(error).__name__}). "
            "Export the weights as safetensors."
        ) from error


def _read_settings(path: Path) -> _Settings:
    """Reads a YAML or JSON file. The model's fields are its `arch` section, or all of it."""
    with path.open("rb") as file:
        data = file.read(_MAX_CONFIG_BYTES + 1)
    if len(data) > _MAX_CONFIG_BYTES:
        raise ValueError(
            f"{path} is over the limit of {_MAX_CONFIG_BYTES >> 20} MiB for a config. Name the "
            "authors' all_config.yaml."
        )
    try:
        # Either parser decodes the bytes itself. YAML would refuse JSON that is indented by tabs.
        is_json = data.lstrip().startswith(b"{")
        fields = json.loads(data) if is_json else yaml.safe_load(data)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise ValueError(f"{path} is not plain YAML or JSON: {error}. {excerpt(path)}") from None
    own = None
    if isinstance(fields, Mapping):
        own, fields = fields.get(OWN_SECTION), fields.get("arch", fields)
    if not isinstance(fields, Mapping):
        raise ValueError(
            f"{path} has no model's fields, as the authors' all_config.yaml has. {excerpt(path)}"
        )
    return _with_own_section(path, dict(fields), own) if own else _Settings(dict(fields))


def _with_own_section(path: Path, fields: dict[str, Any], own: Any) -> _Settings:
    try:
        if (version := own["format_version"]) == FORMAT_VERSION:
            description = own["description"] and describe(own["description"])
            return _Settings({**fields, **own["arch"]}, own["weight_format"], description)
    except (KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"The section {OWN_SECTION} of {path} is damaged: {cause}. Export the model again."
        ) from None
    raise ValueError(
        f"{path} has format version {reprlib.repr(version)}, but this release reads version "
        f"{FORMAT_VERSION}. Upgrade flyte-jax."
    )
