"""The transformer block from which both levels are built."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import flyte_jax as fj
from hrm.config import Config
from hrm.memory import LevelPlan
from hrm.weights import Params, Weight
from pallas_kernels import hardware


def block(params: Params, config: Config, tier: LevelPlan, h: jax.Array) -> jax.Array:
    """Applies attention and then the MLP, each followed by a residual sum and a norm."""
    h = tier.norm(_self_attention(params["self_attn"], config, h), h, config.rms_norm_eps)
    return tier.norm(_mlp(params["mlp"], tier, h), h, config.rms_norm_eps)


def multiply(x: jax.Array, w: Weight) -> jax.Array:
    """Returns `x @ w` in the type of `x`, which decides how much of `w` is read."""
    return fj.matmul(x, w.astype(x.dtype) if x.dtype == jnp.bfloat16 else w, out_dtype=x.dtype)


def linear(params: Params, x: jax.Array) -> jax.Array:
    return multiply(x, params["weight"].T)


def _mlp(params: Params, tier: LevelPlan, h: jax.Array) -> jax.Array:
    return linear(params["down_proj"], tier.swiglu(linear(params["gate_up_proj"], h)))


def _self_attention(params: Params, config: Config, h: jax.Array) -> jax.Array:
    heads = linear(params["qkv_proj"], h).reshape(*h.shape[:2], -1, config.head_size)
    q, k, v = jnp.split(heads, 3, axis=2)
    if config.pos_encodings == "rope":
        q, k = _rotate(q, config.rope_theta), _rotate(k, config.rope_theta)
    if config.cudnn_attention and _suits_cudnn(q):
        mixed = lax.platform_dependent(q, k, v, cuda=_attend_with_cudnn, default=_attend)
    else:
        mixed = _attend(q, k, v)
    return linear(params["o_proj"], mixed.reshape(h.shape))


def _rotate(x: jax.Array, theta: float) -> jax.Array:
    """Turns features j and j + half of each head by an angle that grows with the position."""
    positions, half = x.shape[1], x.shape[3] // 2
    angles = np.outer(np.arange(positions), theta ** (-np.arange(half) / half))[None, :, None]
    cos, sin = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
    a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1).astype(x.dtype)


def _attend(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    def contract(subscripts: str, x: jax.Array, y: jax.Array) -> jax.Array:
        precision = "highest" if x.dtype == jnp.float32 else None  # Or a GPU would use TF32.
        return jnp.einsum(subscripts, x, y, precision=precision, preferred_element_type=jnp.float32)

    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    shares = jax.nn.softmax(contract("bhqd,bhkd->bhqk", q, k) * q.shape[-1] ** -0.5)
    return contract("bhqk,bhkd->bhqd", shares.astype(v.dtype), v).astype(v.dtype).swapaxes(1, 2)


def _attend_with_cudnn(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(q, k, v, implementation="cudnn")


def _suits_cudnn(q: jax.Array) -> bool:
    gpu, head_size = hardware.find_gpu(), q.shape[-1]
    if gpu is None or q.dtype != jnp.bfloat16 or head_size % 8 or head_size > 128:
        return False
    capabilities = (getattr(device, "compute_capability", 0) for device in jax.local_devices())
    return gpu.is_hopper or all(float(capability) >= 8 for capability in capabilities)
