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
    stream, eps = ResidualStream(h, h), config.rms_norm_eps
    for block in (blocks[str(i)] for i in range(len(blocks))):
        if config.mlp_t:
            stream = transformer.mix_and_norm(kernels, stream, *_mlp_weights(block["mlp_t"]), eps)
        else:
            stream = _attend_and_norm(block["self_attn"], config, kernels, stream)
        mlp = _mlp_weights(block["mlp"])
        stream = transformer.mlp_and_norm(kernels, stream, *mlp, eps, config.normed_mlp)
    return stream.branch


def _attend_and_norm(
    params: Params, config: Config, kernels: LayerKernels, stream: ResidualStream
) -> ResidualStream:
    theta = config.rope_theta if config.pos_encodings == "rope" else None
    eps = config.rms_norm_eps
    qkv = transformer.project(kernels, stream.branch, _StoredWeight(params["qkv_proj"]))
    mixed = transformer.attend(
        kernels,
        qkv,
        config.num_heads,
        theta,
        config.cudnn_attention,
        eps if config.qk_norm else None,
    )
    return transformer.project_and_norm(
        kernels, mixed, _StoredWeight(params["o_proj"]), stream.skip, eps
    )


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
