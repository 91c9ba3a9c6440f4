"""The matrices of a real model, from a safetensors file."""

import fnmatch

import jax
import jax.numpy as jnp
import safetensors

_FLOATS = ("F64", "F32", "F16", "BF16")


def matrix_shapes(path: str, pattern: str) -> dict[str, tuple[int, int]]:
    """Returns the shapes of the float matrices whose names match a shell pattern."""
    try:
        with safetensors.safe_open(path, "flax") as file:
            tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            shapes = {
                name: t.get_shape() for name, t in tensors.items() if t.get_dtype() in _FLOATS
            }
            is_converted = "flyte_jax" in (file.metadata() or {})
    except (safetensors.SafetensorError, OSError) as error:
        raise ValueError(f"Cannot read {path!r} as a safetensors file: {error}") from None
    if is_converted:
        raise ValueError(f"{path!r} holds flytes. Run `python -m flyte_jax restore` on it first.")
    matrices = {name: (s[0], s[1]) for name, s in shapes.items() if len(s) == 2 and min(s) > 1}
    if not (matching := fnmatch.filter(matrices, pattern)):
        raise ValueError(
            f"{path!r} has no float matrix named {pattern!r}. Its first are {list(matrices)[:5]}."
        )
    return {name: matrices[name] for name in matching}


def read(path: str, name: str) -> jax.Array:
    with safetensors.safe_open(path, "flax") as file:
        weight = file.get_tensor(name).astype(jnp.float32)
    if not jnp.isfinite(weight).all():
        raise ValueError(
            f"{name!r} is not finite, so it has no error. Leave it out with --tensors."
        )
    return weight
