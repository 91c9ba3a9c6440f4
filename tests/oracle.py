"""What flytes should do, in NumPy float64 arithmetic.

The product works on bits. This works on values, by scaling with powers of two, so the two share
neither code nor method.
"""

import numpy as np

MANTISSA_BITS = {"flyte16": 7, "flyte24": 15, "flyte40": 28, "flyte48": 36, "flyte56": 44}
NARROW, WIDE = ("flyte16", "flyte24"), ("flyte40", "flyte48", "flyte56")


def itemsize(format):
    return int(str(format).removeprefix("flyte")) // 8


def dtype(format):
    """The IEEE type whose exponent the format has."""
    return np.dtype(np.float32 if str(format) in NARROW else np.float64)


def widen(x):
    with np.errstate(invalid="ignore"):  # Signalling NaNs are among the inputs.
        return np.asarray(x).astype(np.float64)


def round_to(x, format, rounding="nearest"):
    """Rounds to "nearest", or to the neighbour nearer to ("truncate") or "away" from zero."""
    x, info, mantissa_bits = widen(x), np.finfo(dtype(format)), MANTISSA_BITS[str(format)]
    to_integer = {"nearest": np.rint, "truncate": np.floor, "away": np.ceil}[rounding]
    largest = np.ldexp(2 - 2.0**-mantissa_bits, info.maxexp - 1)
    with np.errstate(over="ignore", invalid="ignore"):
        last_place = np.maximum(np.frexp(x)[1] - 1, info.minexp) - mantissa_bits
        size = np.ldexp(to_integer(np.ldexp(np.abs(x), -last_place)), last_place)
    size = np.where(size > largest, largest if rounding == "truncate" else np.inf, size)
    return np.where(np.isfinite(x), np.copysign(size, x), x)


def value_of(patterns, format):
    """Returns the values of bit patterns, which are unsigned integers of the format's width."""
    info, mantissa_bits = np.finfo(dtype(format)), MANTISSA_BITS[str(format)]
    rest, fraction = np.divmod(np.asarray(patterns, np.int64), 2**mantissa_bits)
    negative, exponent = np.divmod(rest, 2**info.nexp)
    significand = np.where(exponent > 0, fraction + 2.0**mantissa_bits, fraction)
    with np.errstate(over="ignore"):
        size = np.ldexp(significand, np.maximum(exponent, 1) - 1 + info.minexp - mantissa_bits)
    size = np.where(exponent == 2**info.nexp - 1, np.where(fraction, np.nan, np.inf), size)
    return np.where(negative, -size, size)


def to_bytes(patterns, format):
    """Returns bit patterns in the published layout."""
    words = np.asarray(patterns).astype("<u8").reshape(-1, 1)
    return words.view(np.uint8)[:, : itemsize(format)].tobytes()


def assert_identical(actual, expected):
    """Values must be equal, zeros must have the same sign, and NaN must meet NaN."""
    actual, expected = widen(actual), widen(expected)
    assert actual.shape == expected.shape
    same = (actual.view(np.uint64) == expected.view(np.uint64)) | (
        np.isnan(actual) & np.isnan(expected)
    )
    assert same.all(), f"{actual[~same][:5]} should be {expected[~same][:5]}"
