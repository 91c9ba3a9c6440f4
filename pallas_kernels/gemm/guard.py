"""The guard, which proves before a product that scaled float16 passes will keep their bound.

Write a and b for the magnitudes in a scaled row of A and a scaled column of B, and S for Σ a·b. A
scheme's error in that output has three parts. Its split and the accumulator's truncation each cost
a fixed share of S, which the scheme's own module adds up. The third part comes from *tiny* values,
which fall among float16's subnormals. Each is off by at most a `floor`, whatever its size, so with
μ for the mean of a line's nonzero magnitudes

    loss ≤ floor · K · (μa + μb + 2⁻¹⁴).

The guard shows that this is within the share of S that the scheme can `spare`. It needs a lower
bound on S that comes from each line alone. Define a line's *spread* as D = Σ ln(μ / a), over its
nonzero values. At least n = K − zeros(a) − zeros(b) places are nonzero in both lines. The other
line's zeros hide up to z of a line's values, which add up to at most K·μ. An arithmetic mean is at
least the geometric mean, so they take at most H = z · ln(K / z) from Σ ln(a / μ), or K / e once z
passes K / e. The same inequality, on the places that are left, gives

    S ≥ n · μa · μb · exp(−(Da + Db + Ha + Hb) / n).

With μ for the smaller mean, which this forces above 2⁻¹⁴, the loss is therefore small enough if

    n · μ · exp(−(Da + Db + Ha + Hb) / n) ≥ 3 · K · floor / spare.

The guard tests that once, with the worst zeros, spread and mean of any line of each operand. A line
of zeros gives exact zeros, and is left out. An infinity or a NaN makes its line's spread infinite.
"""

import dataclasses
import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from pallas_kernels import bits

# Up to this K, exponents add up in an int32, and a float32 sum gives μ to within 2%. That error
# cancels in the bound on S, and the factor 3 covers it in the loss.
LONGEST_K = 2**20

# Of a line, for each of its values. A wider line leaves too little of the bound for its partner.
_WIDEST_SPREAD = 6
_ROUNDING = 2**-10  # More than rounding a logarithm can take from a spread, for each value.
_LARGEST_SUM = 2.0**125  # A few such sums can still be added, as a complex product does.
_MANTISSA_BITS, _BIAS = 23, 127


class Tally(NamedTuple):
    """Sums over magnitudes. A subnormal float32 counts as a zero, which only lowers the bound.

    Attributes:
      total: The sum of the magnitudes.
      exponents: The sum of their biased exponents. An exponent is at most the logarithm.
      nonzeros: The number of magnitudes that are not zero.
    """

    total: jax.Array
    exponents: jax.Array
    nonzeros: jax.Array

    @classmethod
    def of(cls, magnitudes: jax.Array) -> Self:
        """Returns each float32 magnitude's own share of the sums."""
        exponents = bits.bitcast(magnitudes, jnp.int32) >> _MANTISSA_BITS
        return cls(magnitudes, exponents, jnp.minimum(exponents, 1))

    def spread(self, k: int) -> jax.Array:
        """Returns an upper bound on each line's spread, or infinity for a line that is refused."""
        logarithms = (self.exponents - _BIAS * self.nonzeros).astype(jnp.float32) * math.log(2)
        count = self.nonzeros.astype(jnp.float32)
        spread = count * jnp.log(self.total / count) - logarithms + _ROUNDING * k
        spread = jnp.where(spread <= _WIDEST_SPREAD * k, spread, jnp.inf)
        return jnp.where(self.total == 0, 0, spread)


class Evidence(NamedTuple):
    """What the guard must know of each line. In every field, a larger number is worse.

    Attributes:
      zeros: The number of zeros.
      spread: Its spread, which no scale changes.
      inverse_mean: 1 / μ, after scaling.
      largest: The largest magnitude, before scaling.
    """

    zeros: jax.Array
    spread: jax.Array
    inverse_mean: jax.Array
    largest: jax.Array

    @classmethod
    def of(cls, tally: Tally, largest: jax.Array, factors: jax.Array, k: int) -> Self:
        """Returns it for lines of `k` values, which are multiplied by `factors`."""
        count, is_zero = tally.nonzeros.astype(jnp.float32), tally.total == 0
        zeros = jnp.where(is_zero, 0, k - count)
        inverse_mean = jnp.where(is_zero, 0, count / (tally.total * factors))
        return cls(zeros, tally.spread(k), inverse_mean, largest)


@dataclasses.dataclass(frozen=True)
class Guard:
    """What a scheme can lose to tiny values.

    Attributes:
      floor: The most by which a tiny value is off, after scaling.
      spare: The share of |A| @ |B| that the scheme's other errors leave of its bound.
    """

    floor: float
    spare: float

    def accepts(self, of_a: jax.Array, of_b: jax.Array, k: int) -> jax.Array:
        """Returns whether every output will be within the bound, and far from overflow.

        Each operand's `Evidence` is given as an array of (matrices, fields, lines).
        """
        a, b = (Evidence(*jnp.max(evidence, axis=(0, 2))) for evidence in (of_a, of_b))
        needed = 3 * k * self.floor / self.spare * jnp.maximum(a.inverse_mean, b.inverse_mean)
        return (witness(a, b, k) > needed) & (a.largest * b.largest < _LARGEST_SUM / k)


def witness(a: Evidence, b: Evidence, k: int) -> jax.Array:
    """Returns the lower bound on S / (μa · μb), for two lines of `k` values."""

    def hidden(zeros: jax.Array) -> jax.Array:
        return jnp.minimum(zeros, k / math.e) * jnp.log(k / jnp.clip(zeros, 1, k / math.e))

    overlap, deficit = (
        k - a.zeros - b.zeros,
        a.spread + b.spread + hidden(a.zeros) + hidden(b.zeros),
    )
    return jnp.where(overlap > 0, overlap * jnp.exp(-deficit / overlap), 0)
