"""Which of JAX's linear algebra primitives have a blocked form here, and where that is faster."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from flyte_jax._linalg.cholesky import cholesky
from flyte_jax._linalg.leaves import Blocking
from flyte_jax._linalg.lu import lu
from flyte_jax._linalg.triangular import triangular_solve
from pallas_kernels import dispatch
from pallas_kernels.hardware import Device

BLOCKED: dict[str, Any] = {"cholesky": cholesky, "lu": lu, "triangular_solve": triangular_solve}

# The sizes of a leaf that are fastest on an H200. Of those, the one that pads least is taken.
_LEAVES = {"cholesky": (2048, 1792, 1536, 1280), "lu": (1024, 768), "triangular_solve": (1024, 768)}
# The shortest side, of any operand, from which the blocked form is faster.
_SMALLEST = {"cholesky": 8192, "lu": 12_288, "triangular_solve": 4096}


def objection(name: str, types: Sequence[Any], device: Device) -> str | None:
    """Says why the primitive of this name should stay as it is, on operands of these JAX types."""
    mesh = max((x.sharding.mesh for x in types), key=lambda mesh: mesh.size)
    if types[0].dtype != jnp.float32:
        return "only float32 has a blocked form"
    if min(size for x in types for size in x.shape[-2:]) < _SMALLEST[name] or not types[0].size:
        return f"the kernels gain only on matrices with both sides of {_SMALLEST[name]:,} or more"
    if any(size > 1 for axis, size in mesh.shape.items() if axis not in mesh.manual_axes):
        return "it is on several devices, outside shard_map"
    return dispatch.HOPPER.obstacle(device)


def run(name: str, device: Device, *operands: jax.Array, **options: bool) -> Any:
    """Returns what the primitive of this name does. The matrices of a batch take turns."""
    leaf = min(_LEAVES[name], key=lambda leaf: -min(operands[0].shape[-2:]) % leaf)
    function = functools.partial(BLOCKED[name], blocking=Blocking(leaf, device), **options)
    if not (batch := operands[0].shape[:-2]):
        return function(*operands)
    stacks = [x.reshape(-1, *x.shape[-2:]) for x in operands]
    results = lax.map(lambda matrices: function(*matrices), stacks)
    return jax.tree.map(lambda x: x.reshape(*batch, *x.shape[1:]), results)
