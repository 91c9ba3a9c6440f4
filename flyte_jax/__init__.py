"""Flytes for JAX: IEEE floats with their full range, in fewer bytes."""

from flyte_jax._array import FlyteArray
from flyte_jax._codec import decode, encode, from_bytes, round_to, to_bytes
from flyte_jax._formats import flyte16, flyte24, flyte40, flyte48, flyte56

__all__ = [
    "FlyteArray",
    "decode",
    "encode",
    "flyte16",
    "flyte24",
    "flyte40",
    "flyte48",
    "flyte56",
    "from_bytes",
    "round_to",
    "to_bytes",
]
