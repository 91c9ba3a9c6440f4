"""The leaves of a flyte, and the conversions that keep its derivative beside its planes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from flyte_jax._codec.noise import Seed
from flyte_jax._codec.rounding import Rounding, round_to_planes
from flyte_jax._codec.tangents import with_tangent_of
from flyte_jax._formats import Format
from pallas_kernels import bits

_join = jax.jit(bits.join)  # One pass, and no temporaries, outside `jit` too.


class Encoded(NamedTuple):
    """The planes of a flyte, and inside `fj.grad` the tap that takes their derivative."""

    planes: bits.Planes
    tap: jax.Array | None = None

    def values(self) -> jax.Array:
        """Returns the exact values, as float32 or float64."""
        return self.differentiable(_join(self.planes))

    def differentiable(self, values: jax.Array) -> jax.Array:
        """Returns `values`, which were read from the planes, with the derivative of the tap."""
        return values if self.tap is None else with_tangent_of(values, self.tap)

    def converted(
        self, format: Format, rounding: Rounding = "nearest", seed: Seed | None = None
    ) -> "Encoded":
        """Returns the same values in `format`. Rounding has the derivative of the identity."""
        planes = self.planes
        if tuple(plane.dtype for plane in planes) != format.plane_dtypes:
            planes = round_to_planes(_join(planes), format, rounding, seed)
        return Encoded(planes, None if self.tap is None else self.tap.astype(format.dtype))


def straight_through(x: jax.Array | np.ndarray, format: Format) -> Encoded:
    """Returns the nearest flytes to the floats `x`. Their derivative goes to `x`."""
    if not isinstance(x, jax.Array):
        return Encoded(round_to_planes(x, format, "nearest", None))
    planes = round_to_planes(lax.stop_gradient(x), format, "nearest", None)
    return Encoded(planes, x.astype(format.dtype))


def move(function: Callable[..., jax.Array], *flytes: Encoded) -> Encoded:
    """Returns the flyte whose every leaf is `function` of that leaf of each of `flytes`.

    The flytes have one format, and `function` only moves elements. If some have a tap, the others
    are constants, and get a tap of zeros.
    """
    if taps := [w.tap for w in flytes if w.tap is not None]:
        flytes = tuple(
            Encoded(w.planes, jnp.zeros_like(w.planes[0], taps[0].dtype)) if w.tap is None else w
            for w in flytes
        )
    return jax.tree.map(lambda *leaves: function(*map(jnp.asarray, leaves)), *flytes)


def as_floats(x: Any) -> jax.Array | np.ndarray:
    """Returns `x` as an array that can be encoded, or raises a TypeError."""
    if not isinstance(x, jax.Array):
        x = np.asarray(x)
        x = x.astype(x.dtype.newbyteorder("="), copy=False)
    if not jnp.issubdtype(x.dtype, jnp.floating) or x.dtype.itemsize > 8:
        raise TypeError(
            f"Flytes hold real floats of up to 64 bits, but got {x.dtype}. Convert the input "
            "first, for example with x.astype(jnp.float32)."
        )
    return x
