"""The parameters: their names and shapes, fresh values, and the authors' values.

They are nested dictionaries whose paths are the authors' names, split at the dots. Matrices are
stored (out, in).
"""

import functools
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import flyte_jax as fj
from flyte_jax.internal import named_leaves
from hrm.config import Config
from hrm.model import position_tables
from hrm.model.architecture import Parameter, Params, architecture_of

FORMATS = "flyte16", "flyte24", "float32"

_PREFIXES = re.compile(r"^(_orig_mod\.|model\.|inner\.)*")
_STD_OF_TRUNCATED_NORMAL = 0.87962566
_NOT_DENSELY_TRAINED = "H_init", "L_init", "puzzle_emb"
_MUST_BE_READ = "embed_", "puzzle_emb.", "H_level.", "L_level."
_UNCHECKED = "H_init", "L_init"  # A caller may bring the latents.
_REMEDY = "Use the config that the weights were trained with."


def init(key: jax.Array, config: Config, weight_format: Any = "flyte24") -> Params:
    """Returns fresh parameters.

    Args:
      key: A PRNG key.
      config: The model.
      weight_format: How the matrices are stored: flyte24, flyte16, or None for float32. Vectors and
        the puzzle embedding are always float32.
    """
    return _init(key, config, _format_name(weight_format))


def from_state_dict(
    mapping: Mapping[str, Any], config: Config, weight_format: Any = None
) -> Params:
    """Returns the parameters in a state dictionary of the authors' implementation.

    Args:
      mapping: Arrays by name. A name may begin with any of `_orig_mod.`, `model.` and `inner.`.
      config: The model that they belong to.
      weight_format: As in `init`.
    """
    weight_format, specs = _format_name(weight_format), _specs(config)
    arrays: dict[str, np.ndarray] = {}
    for name, value in mapping.items():
        if (bare := _PREFIXES.sub("", name)) in arrays:
            raise ValueError(f"{name!r} is a second value for {bare}. Pass one model's weights.")
        arrays[bare] = np.asarray(value)
    _refuse(missing=_without(specs, arrays), extra=_without(arrays, specs))
    for name, array in arrays.items():
        if array.shape != specs[name].shape or not jnp.issubdtype(array.dtype, jnp.floating):
            raise ValueError(
                f"{name} is {array.dtype} of shape {array.shape}, but the config needs floats of "
                f"shape {specs[name].shape}. {_REMEDY}"
            )
    return _stored({name: jnp.asarray(x, jnp.float32) for name, x in arrays.items()}, weight_format)


def check_names(params: Params, config: Config) -> None:
    """Raises ValueError if `params` lack a part of the model, or have one that it would ignore.

    They may hold arrays of the caller's own.
    """
    names = dict(named_leaves(params, lambda node: not isinstance(node, Mapping)))
    given = [name for name in names if name not in _UNCHECKED]
    needed = [name for name in _specs(config) if name not in _UNCHECKED]
    ignored = [name for name in _without(given, needed) if name.startswith(_MUST_BE_READ)]
    _refuse(missing=_without(needed, given), extra=ignored)


def dense_part(params: Params) -> Params:
    """Returns the parameters that Adam or Muon trains."""
    return {name: tree for name, tree in params.items() if name not in _NOT_DENSELY_TRAINED}


def _specs(config: Config) -> dict[str, Parameter]:
    """Returns every parameter by its dotted name. Their order decides what a seed gives each."""
    width = config.hidden_size
    specs = {
        "H_init": Parameter((width,), std=1),
        "L_init": Parameter((width,), std=1),
        "embed_tokens.embedding_weight": Parameter.matrix(config.vocab_size, width),
        "lm_head.weight": Parameter.matrix(config.vocab_size, width),
        "q_head.weight": Parameter((2, width)),
        "q_head.bias": Parameter((2,), fill=-5),
    }
    if config.pos_encodings == "learned":
        specs["embed_pos.embedding_weight"] = Parameter.matrix(config.positions, width)
    if config.puzzle_emb_ndim:
        variants, ndim = config.puzzle_emb_variants, config.puzzle_emb_ndim
        specs["puzzle_emb.weights"] = Parameter((config.num_puzzle_identifiers // variants, ndim))
        if variants > 1:
            specs["embed_variant.embedding_weight"] = Parameter((variants, ndim))
    if config.answer_feedback:
        specs["embed_answer.embedding_weight"] = Parameter((config.vocab_size, width))
    return specs | position_tables.parameters(config) | architecture_of(config).parameters(config)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _init(key: jax.Array, config: Config, weight_format: str) -> Params:
    specs = _specs(config)
    sizes = [int(np.prod(spec.shape)) if spec.std else 0 for spec in specs.values()]
    # One draw for all, because each is slow to compile.
    noise = jax.random.truncated_normal(key, -2, 2, (sum(sizes),), jnp.float32)
    parts = jnp.split(noise / _STD_OF_TRUNCATED_NORMAL, np.cumsum(sizes[:-1]))
    arrays = {
        name: std * part.reshape(shape) if std else jnp.full(shape, fill, jnp.float32)
        for (name, (shape, std, fill)), part in zip(specs.items(), parts, strict=True)
    }
    return _stored(arrays, weight_format)


def _stored(arrays: Mapping[str, jax.Array], weight_format: str) -> Params:
    params: Params = {}
    for name, array in arrays.items():
        *path, leaf = name.split(".")
        functools.reduce(lambda node, key: node.setdefault(key, {}), path, params)[leaf] = array
    if weight_format == "float32":
        return params
    return params | fj.encode_tree(dense_part(params), weight_format, lambda _, x: x.ndim == 2)


def _format_name(weight_format: Any) -> str:
    name = "float32" if weight_format is None else str(weight_format)
    if name not in FORMATS:
        raise ValueError(f"Got {weight_format=}. Use one of {', '.join(FORMATS)}, or None.")
    return name


def _without(names: Iterable[str], others: Container[str]) -> list[str]:
    return [name for name in names if name not in others]


def _refuse(missing: list[str], extra: list[str]) -> None:
    if missing:
        raise ValueError(f"The weights lack {_some(missing)}. {_REMEDY}")
    if extra:
        raise ValueError(f"The config has no place for {_some(extra)}. {_REMEDY}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
