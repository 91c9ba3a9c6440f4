"""The transformer block from which both levels are built."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

import flyte_jax as fj
from hrm.config import Config
from hrm.model.architecture import Params
from pallas_kernels import transformer
from pallas_kernels.transformer import LayerKernels, ResidualStream

Weight = fj.FlyteArray | jax.Array


def stack(blocks: Params, config: Config, kernels: LayerKernels, h: jax.Array) -> jax.Array:
    """Returns `h`, (batch, positions, hidden_size), after all `blocks`.

    Each mixes the positions, by attention or by an MLP, and then the features, by an MLP. Both are
    followed by a residual sum and a norm.
    """
    stream, block = ResidualStream(h, h), _mixer_block if config.mlp_t else _attention_block
    for i in range(len(blocks)):
        stream = block(blocks[str(i)], config, kernels, stream)
    return stream.branch


def _attention_block(
    params: Params, config: Config, kernels: LayerKernels, h: ResidualStream
) -> ResidualStream:
    eps = config.rms_norm_eps
    qk_eps = eps if config.qk_norm else None
    qkv = transformer.project(kernels, h.branch, _StoredWeight(params["self_attn"]["qkv_proj"]))
    mixed = transformer.attend(
        kernels, qkv, config.num_heads, _rotary(config), config.cudnn_attention, qk_eps
    )
    weights = _StoredWeight(params["self_attn"]["o_proj"]), *_mlp_weights(params["mlp"])
    if not config.local_mixing:
        return transformer.project_and_mlp(kernels, mixed, h.skip, weights, eps, config.normed_mlp)
    h = transformer.project_and_norm(kernels, mixed, weights[0], h.skip, eps)
    return _mlp(params, config, kernels, h)


def _mixer_block(
    params: Params, config: Config, kernels: LayerKernels, h: ResidualStream
) -> ResidualStream:
    h = transformer.mix_and_norm(kernels, h, *_mlp_weights(params["mlp_t"]), config.rms_norm_eps)
    return _mlp(params, config, kernels, h)


def _mlp(
    params: Params, config: Config, kernels: LayerKernels, h: ResidualStream
) -> ResidualStream:
    if config.local_mixing:
        taps = params["local"]["taps"].astype(h.branch.dtype)
        h = h._replace(branch=transformer.mix_locally(h.branch, taps, config.grid_side))
    weights = _mlp_weights(params["mlp"])
    return transformer.mlp_and_norm(kernels, h, *weights, config.rms_norm_eps, config.normed_mlp)


def _rotary(config: Config) -> transformer.Rotary | None:
    grid = (config.grid_side, config.prefix_len) if config.local_mixing else ()
    return transformer.Rotary(config.rope_theta, *grid) if config.pos_encodings == "rope" else None


def _mlp_weights(params: Params) -> tuple["_StoredWeight", "_StoredWeight"]:
    return _StoredWeight(params["gate_up_proj"]), _StoredWeight(params["down_proj"])


def multiply(x: jax.Array, w: Weight) -> jax.Array:
    """Returns `x @ w` in the type of `x`, which decides how much of `w` is read."""
    return fj.matmul(x, w.astype(x.dtype) if x.dtype == jnp.bfloat16 else w, out_dtype=x.dtype)


def linear(params: Params, x: jax.Array) -> jax.Array:
    """Returns (..., outputs), for `x` of (..., inputs) and a "weight" of (outputs, inputs)."""
    return multiply(x, params["weight"].T)


class _StoredWeight(NamedTuple):
    """A weight of the model, flyte or float, as the transformer's operations take it."""

    params: Params

    def __call__(self, x: jax.Array) -> jax.Array:
        return linear(self.params, x)

    def bfloat16(self) -> jax.Array:
        return self.params["weight"].astype(jnp.bfloat16)
