"""A model of how tensor cores accumulate, after Khattak and Mikaitis (arXiv 2512.07004)."""

import numpy as np

# How many products are added at once, and how many bits they keep beyond float32's.
HOPPER, AMPERE = (16, 2), (8, 1)


def dots(a, b, card):
    """Returns the dot product of each row of `a` with that of `b`. Both hold 16-bit values."""
    at_once, extra_bits = card
    total, products, exponents = np.zeros(len(a)), a * b, _exponent(a) + _exponent(b)
    for k in range(0, a.shape[1], at_once):
        largest = np.maximum(exponents[:, k : k + at_once].max(1), _exponent(total))
        unit = 2.0 ** (largest - 23 - extra_bits)
        aligned = np.trunc(products[:, k : k + at_once] / unit[:, None])
        total = (aligned.sum(1) + np.trunc(total / unit)) * unit
        unit = 2.0 ** (_exponent(total) - 23.0)
        total = np.trunc(total / unit) * unit
    return total


def _exponent(x):
    return np.where(x == 0, -300, np.frexp(x)[1] - 1)
