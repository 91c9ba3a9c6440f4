"""Refuses to show a flyte's planes to the helpers of optax that would do arithmetic on them.

Planes are bit fields, so such a helper would return NaN or a meaningless number. An opaque dtype, a
guard leaf and a hijax type would stop any arithmetic, but each breaks `jit`, `device_put` or Orbax.
So the flyte looks at who is flattening it.
"""

import inspect

_TREE_MATH = """add add_scale allclose bias_correction cast cast_like clip div dtype full_like max
    min mul norm ones_like random_like scale size sub sum update_infinity_moment update_moment
    update_moment_per_elem_norm vdot"""
_ARITHMETIC = (
    *(f"tree_{name}" for name in _TREE_MATH.split()),
    *("apply_updates", "incremental_update", "projection_"),
)


def refuse_arithmetic() -> None:
    """Raises a TypeError if the nearest caller outside JAX and this package is such a helper."""
    frame = inspect.currentframe()
    while frame and (module := frame.f_globals.get("__name__", "")).startswith(
        ("jax.", __package__)
    ):
        frame = frame.f_back
    if frame and module.startswith("optax.") and frame.f_code.co_qualname.startswith(_ARITHMETIC):
        raise TypeError(
            f"optax's {frame.f_code.co_qualname} got a FlyteArray, whose leaves are bit fields and "
            "not its values. Pass fj.decode_tree(tree). To update flytes, use fj.apply_updates, "
            "and make fj.compress_state the outermost wrapper of the optimiser."
        )
