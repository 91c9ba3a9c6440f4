"""The model's weights: random ones made on the device, or the public ones from a folder."""

import functools
import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.gpt2.model import GPT2Config
from benchmarks.gpt2.programs import weight_shapes
from flyte_jax.internal import Filter, open_checkpoint

_DEVIATION = 0.02  # GPT-2's own, for every matrix.

_CONFIG_KEYS = ("n_embd", "n_layer", "n_head", "vocab_size", "n_positions", "layer_norm_epsilon")
_FUSED = ("query", "key", "value")  # The checkpoint has them side by side, in one tensor.
_NAMES = {
    **{"tokens": "wte", "positions": "wpe", "blocks": "h", "norm": "ln_f"},
    **{"attention_norm": "ln_1", "mlp_norm": "ln_2", "up": "mlp.c_fc", "down": "mlp.c_proj"},
    **{"attention": "attn", "out": "c_proj", **dict.fromkeys(_FUSED, "c_attn")},
    **dict.fromkeys(("embedding", "kernel", "scale"), "weight"),
}


@functools.partial(jax.jit, static_argnames="config")
def random_weights(config: GPT2Config) -> Any:
    """Returns the weights before training, cut from one draw, which compiles much sooner."""
    leaves, structure = jax.tree.flatten_with_path(weight_shapes(config))
    *starts, size = itertools.accumulate((leaf.size for _, leaf in leaves), initial=0)
    noise = jax.lax.optimization_barrier(jax.random.normal(jax.random.key(0), (size,)))

    def initial(kind: str, like: jax.ShapeDtypeStruct, start: int) -> jax.Array:
        if kind in ("scale", "bias"):
            return jnp.full(like.shape, kind == "scale", like.dtype)
        return _DEVIATION * noise[start : start + like.size].reshape(like.shape)

    pairs = zip(leaves, starts, strict=True)
    weights = [initial(_keys(path)[-1], like, start) for (path, like), start in pairs]
    return jax.tree.unflatten(structure, weights)


def read_config(folder: str) -> GPT2Config:
    path = Path(folder, "config.json")
    try:
        entries = json.loads(path.read_bytes())
        return GPT2Config(*(entries[key] for key in _CONFIG_KEYS))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(
            f"{path} does not describe a GPT-2 ({error!r}). Download openai-community/gpt2."
        ) from None


def read_tensors(folder: str) -> dict[str, jax.Array]:
    """Returns a folder's tensors as they are stored."""
    return open_checkpoint(folder, Filter()).map(lambda file, name: jnp.asarray(file.read(name)))


def from_hugging_face(config: GPT2Config, tensors: Mapping[str, Any]) -> Any:
    """Returns the weights, from the checkpoint's `tensors`, which may be arrays or flytes."""
    tensors = {name.removeprefix("transformer."): tensor for name, tensor in tensors.items()}

    def weight(path: jax.tree_util.KeyPath, like: jax.ShapeDtypeStruct) -> Any:
        keys = _keys(path)
        name, parts = ".".join(_NAMES.get(key, key) for key in keys), 3 if keys[-2] in _FUSED else 1
        if name not in tensors or tensors[name].size != parts * like.size:
            raise ValueError(
                f"The checkpoint has no tensor {name!r} of the size that config.json gives. "
                "Download openai-community/gpt2."
            )
        tensor = tensors[name]
        if keys[-2] in _FUSED:
            tensor = tensor.reshape(-1, parts, config.width)[:, _FUSED.index(keys[-2])]
        return tensor.reshape(like.shape)

    return jax.tree.map_with_path(weight, weight_shapes(config))


def _keys(path: jax.tree_util.KeyPath) -> list[str]:
    """Returns the names from the model down to a parameter, such as "norm" and "scale"."""
    return [jax.tree_util.keystr((key,), simple=True) for key in path[:-1]]
