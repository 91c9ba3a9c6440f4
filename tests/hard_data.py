"""Operands that are made to defeat the guard, and the bound of each precision on any data."""

import numpy as np

RANDOM = {"tensorfloat32": 5e-4, "high": 1e-5, "highest": 1e-6}


def bound(precision, x, y):
    """Returns each output's allowed error. Every value may also count as 2⁻¹²⁶ away."""
    x, y, k = np.abs(x), np.abs(y), x.shape[-1]
    share = {"tensorfloat32": 2**-9, "high": 2**-14, "highest": max(k, 128) * 2**-24}[precision]
    return share * (x @ y) + 2.0**-126 * (x.sum(-1)[..., None] + y.sum(-2)[..., None, :] + k)


def is_within_bound(precision, result, x, y):
    """Says whether finite outputs are within the bound, and the others are IEEE's."""
    with np.errstate(invalid="ignore"):
        exact, allowed = np.einsum("ik,kj", x, y), bound(precision, x, y)
        same = (result == exact) | (np.isnan(result) & np.isnan(exact))
        return np.where(np.isfinite(exact), np.abs(result - exact) <= allowed, same).all()


def normal(rng, x, y):
    return x, y


def positive(rng, x, y):
    return np.abs(x), np.abs(y)


def scaled_lines(rng, x, y):
    return x * 2.0 ** rng.integers(-40, 40, (len(x), 1)), y * 2.0 ** rng.integers(
        -40, 40, y.shape[1]
    )


def zero_lines(rng, x, y):
    x[::3], y[:, 1] = 0, 0
    return x, y


def relu(rng, x, y):
    return np.maximum(x, 0), y


def late_outlier(rng, x, y):
    """It outgrows the packer's guess, so its strip is packed again."""
    x[1, -1], y[-1, 2] = 3000, -500
    return x, y


def one_large_then_small(rng, x, y):
    """The accumulator truncates every product after the first."""
    x, y = (2.0**-6.5 * rng.uniform(0.9, 1.1, z.shape) for z in (x, y))
    x[:, 0], y[0] = 1, 1
    return x, y


def scales_along_k(rng, x, y):
    d = rng.permutation(np.geomspace(1e-9, 1e9, len(y)))
    return x * d, y / d[:, None]


def scales_of_each_value(rng, x, y):
    return (z * 2.0 ** rng.integers(-45, 45, z.shape) for z in (x, y))


def outlier_meets_zeros(rng, x, y):
    x[:, 5], y[5] = 1e15, 0
    return x, y


def small_first_block(rng, x, y):
    x[:, :256] *= 1e-20
    y[256:] *= 1e-20
    return x, y


def large_first_block(rng, x, y):
    x[:, :256] *= 1e14
    y[:256] = 0
    return x, y


def softmax_rows(rng, x, y):
    x = np.exp(12 * (x - x.max(1, keepdims=True)))
    return x / x.sum(1, keepdims=True), np.exp(8 * y)


def kernel_matrix(rng, x, y):
    def kernel(rows, columns):
        distances = np.linspace(0, 1, rows)[:, None] - np.linspace(0, 1, columns)
        return np.exp(-60 * distances**2)

    return kernel(*x.shape), kernel(*y.shape)


def sparse(rng, x, y):
    return (z * np.exp(6 * z) * (rng.random(z.shape) < 0.03) for z in (x, y))


def triangular(rng, x, y):
    return np.tril(x), np.triu(y)


def one_hot(rng, x, y):
    return np.eye(len(y))[rng.integers(len(y), size=len(x))], y * np.exp(8 * y)


def top_of_the_range(rng, x, y):
    x = np.clip(x * 2.0**127, -1.9999 * 2.0**127, 1.9999 * 2.0**127)
    return x, y * 2.0**-40


def bottom_of_the_range(rng, x, y):
    return x * 2.0**-122, y * 2.0**90


def not_finite(rng, x, y):
    x[1, 0], x[2, -1], x[3, 7], y[4, 1], y[0, 2] = np.inf, -np.inf, np.nan, np.inf, 0
    return x, y


ACCEPTED = [normal, positive, scaled_lines, zero_lines, relu, late_outlier, one_large_then_small]
REFUSED = [
    scales_along_k,
    scales_of_each_value,
    outlier_meets_zeros,
    small_first_block,
    large_first_block,
    softmax_rows,
    kernel_matrix,
    sparse,
    triangular,
    one_hot,
    top_of_the_range,
    not_finite,
]
ALL = [*ACCEPTED, *REFUSED, bottom_of_the_range]


def draw(make, m, k, n, seed=0):
    """Returns operands of one kind, as float64."""
    rng = np.random.default_rng(seed)
    return tuple(make(rng, rng.standard_normal((m, k)), rng.standard_normal((k, n))))
