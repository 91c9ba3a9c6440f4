"""Attention where it is not fused: the norm and RoPE in XLA, and then cuDNN or XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels import dispatch, hardware
from pallas_kernels.dispatch import Backend, Target
from pallas_kernels.hardware import Device
from pallas_kernels.transformer.attention.rope_table import Rotary


def attend(
    device: Device,
    qkv: jax.Array,
    heads: int,
    rotary: Rotary | None,
    allow_cudnn: bool,
    qk_eps: float | None,
) -> jax.Array:
    """Returns what `attention.attend` does, in bfloat16, for any even size of head."""
    q, k, v = split_heads(qkv, heads, rotary, qk_eps)
    problem = jax.ShapeDtypeStruct(q.shape, q.dtype)
    choice = dispatch.choose((CUDNN, XLA), problem, device, None if allow_cudnn else "xla")
    return choice.run(problem, q, k, v).reshape(*qkv.shape[:2], qkv.shape[2] // 3)


def split_heads(
    qkv: jax.Array, heads: int, rotary: Rotary | None, qk_eps: float | None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Returns the normed and rotated queries and keys, and the values."""
    batch, positions, width = qkv.shape
    q, k, v = jnp.split(qkv.reshape(batch, positions, 3 * heads, width // (3 * heads)), 3, axis=2)
    if qk_eps is not None:
        q, k = _norm(q, qk_eps), _norm(k, qk_eps)
    return (_rotate(q, rotary), _rotate(k, rotary), v) if rotary else (q, k, v)


def _norm(x: jax.Array, eps: float) -> jax.Array:
    """Divides each head by its root mean square."""
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide * wide, -1, keepdims=True) + eps)).astype(x.dtype)


def _rotate(x: jax.Array, rotary: Rotary) -> jax.Array:
    """Rotates features j and j + half of each head by an angle that grows with the position."""
    positions, half = x.shape[1], x.shape[3] // 2
    angles = rotary.angles(positions, half)[None, :, None, None]
    cos, sin = np.float32(np.cos(angles)), np.float32(np.sin(angles) * [[-1], [1]])
    # With no concatenation here, XLA makes the queries, keys and values in one pass.
    pairs = x.astype(jnp.float32).reshape(*x.shape[:3], 2, half)
    return (pairs * cos + pairs[:, :, :, ::-1] * sin).astype(x.dtype).reshape(x.shape)


def in_xla(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Returns softmax(q kᵀ / √size) v. All four are (batch, positions, heads, size)."""

    def contract(subscripts: str, x: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.einsum(subscripts, x, y, precision="default", preferred_element_type=jnp.float32)

    q, k, v = (x.swapaxes(1, 2) for x in (q, k, v))
    shares = jax.nn.softmax(contract("bhqd,bhkd->bhqk", q, k) * q.shape[-1] ** -0.5)
    return contract("bhqk,bhkd->bhqd", shares.astype(v.dtype), v).astype(v.dtype).swapaxes(1, 2)


def in_cudnn(q: jax.Array, k: jax.Array, v: jax.Array) -> jax.Array:
    """Returns what `in_xla` does.

    JAX refuses cuDNN's gradient at an odd length, such as a maze's. Only then does this pad.
    """
    cudnn = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    batch, positions = q.shape[:2]
    if positions % 2 == 0:
        return cudnn(q, k, v)

    def padded(*qkv: jax.Array) -> jax.Array:
        longer = (jnp.pad(x, [(0, 0), (0, 1), (0, 0), (0, 0)]) for x in qkv)
        lengths = jnp.full(batch, positions, jnp.int32)
        return cudnn(*longer, key_value_seq_lengths=lengths)[:, :positions]

    attend = jax.custom_vjp(lambda q, k, v: cudnn(q, k, v))
    attend.defvjp(functools.partial(jax.vjp, padded), lambda pull_back, g: pull_back(g))
    return attend(q, k, v)


def _lacks_cudnn(device: Device) -> str | None:
    if device.capability < (8, 0):
        return f"cuDNN's attention needs an Ampere GPU or a newer one, and this is {device.name}"
    # JAX has no public query for cuDNN. Tracing a call raises if it is missing or too old.
    q = jax.ShapeDtypeStruct((1, 64, 1, 64), jnp.bfloat16)
    try:
        jax.eval_shape(functools.partial(in_cudnn), q, q, q)  # A new function, so never cached.
    except RuntimeError as error:
        return f"JAX cannot use cuDNN ({error})"
    return None


def _unsupported(q: jax.ShapeDtypeStruct, _: Device) -> str | None:
    if q.dtype != jnp.bfloat16 or q.shape[-1] % 8 or q.shape[-1] > 128:
        return "cuDNN's attention takes bfloat16 heads of a multiple of 8 features, up to 128"
    return None


_AMPERE = Target("an Ampere GPU or a newer one, with cuDNN", hardware.H100, _lacks_cudnn)

CUDNN = Backend("cudnn", lambda _, __, *qkv: in_cudnn(*qkv), _AMPERE, _unsupported)
XLA = Backend("xla", lambda _, __, *qkv: in_xla(*qkv))
