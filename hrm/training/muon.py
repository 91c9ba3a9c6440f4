"""Muon (Jordan et al., 2024): momentum whose singular values are all brought near 1."""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

# Each Newton–Schulz step maps a singular value s to a·s + b·s³ + c·s⁵.
_A, _B, _C = 3.4445, -4.775, 2.0315
_STEPS = 3


def muon(
    learning_rate: optax.ScalarOrSchedule, momentum: float, weight_decay: float
) -> optax.GradientTransformation:
    """Muon for (outputs, inputs) matrices. With m ← momentum · m + g:

    w ← w − η · (√max(1, outputs / inputs) · orthogonalise(g + momentum · m) + weight_decay · w)
    """
    return optax.chain(
        optax.trace(momentum, nesterov=True),
        optax.stateless(lambda updates, _: _directions(updates)),
        optax.add_decayed_weights(weight_decay),
        optax.scale_by_learning_rate(learning_rate),
    )


def _directions(updates: Any) -> Any:
    """Orthogonalises all matrices with the same shorter side at once, which saves launches."""
    matrices, structure = jax.tree.flatten(updates)
    groups = collections.defaultdict(list)
    for i, matrix in enumerate(matrices):
        groups[min(matrix.shape)].append(i)
    directions = {}
    for members in groups.values():
        longest = max(max(matrices[i].shape) for i in members)
        stack = _orthogonalise(jnp.stack([_widened(matrices[i], longest) for i in members]))
        for i, wide in zip(members, stack, strict=True):
            outputs, inputs = matrices[i].shape
            direction = (wide.T if outputs > inputs else wide)[:outputs, :inputs]
            directions[i] = max(1, outputs / inputs) ** 0.5 * direction.astype(matrices[i].dtype)
    return jax.tree.unflatten(structure, [directions[i] for i in range(len(matrices))])


def _widened(matrix: jax.Array, columns: int) -> jax.Array:
    """Returns the matrix on its long side, padded. Columns of zeros change no singular value."""
    wide = matrix.T if matrix.shape[0] > matrix.shape[1] else matrix
    return jnp.pad(wide, [(0, 0), (0, columns - wide.shape[1])])


def _orthogonalise(stack: jax.Array) -> jax.Array:
    """Runs the Newton–Schulz steps on (matrices, rows, columns), in bfloat16."""
    norms = jnp.linalg.norm(stack, axis=(1, 2), keepdims=True)
    x = (stack / (norms + 1e-7)).astype(jnp.bfloat16)
    dot = functools.partial(jnp.matmul, precision="default")
    for _ in range(_STEPS):
        gram = dot(x, x.mT)
        x = _A * x + dot(_B * gram + _C * dot(gram, gram), x)
    return x
