"""Flytes for JAX: IEEE floats with their full range, in fewer bytes."""

from flyte_jax._array import FlyteArray
from flyte_jax._files.loading import load
from flyte_jax._files.storage import save
from flyte_jax._formats import Format, flyte16, flyte24, flyte40, flyte48, flyte56
from flyte_jax._lift.api import explain_lift, lift
from flyte_jax._lift.einsum import einsum
from flyte_jax._ops.assembly import concatenate, stack
from flyte_jax._ops.attention import dot_product_attention
from flyte_jax._ops.dot_general import dot_general
from flyte_jax._ops.encoding import decode, encode, from_bytes, round_to, to_bytes
from flyte_jax._ops.matmul import explain, matmul
from flyte_jax._ops.trees import decode_tree, encode_like, encode_tree
from flyte_jax._optim import apply_updates, compress_state
from flyte_jax._training.autodiff import grad, value_and_grad
from pallas_kernels.gemm.config import Config

__version__ = "0.1.0"

__all__ = [
    "Config",
    "FlyteArray",
    "Format",
    "apply_updates",
    "compress_state",
    "concatenate",
    "decode",
    "decode_tree",
    "dot_general",
    "dot_product_attention",
    "einsum",
    "encode",
    "encode_like",
    "encode_tree",
    "explain",
    "explain_lift",
    "flyte16",
    "flyte24",
    "flyte40",
    "flyte48",
    "flyte56",
    "from_bytes",
    "grad",
    "lift",
    "load",
    "matmul",
    "round_to",
    "save",
    "stack",
    "to_bytes",
    "value_and_grad",
]
