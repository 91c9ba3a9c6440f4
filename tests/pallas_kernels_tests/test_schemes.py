"""The contract of `precision="fast"`, for each of its schemes on each back end that runs it."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flyte_jax as fj
from pallas_kernels.gemm.config import Config
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.problem import FLOAT32, Matrix, Problem
from pallas_kernels.gemm.schemes.bfloat16 import Bfloat16Passes
from pallas_kernels.gemm.schemes.float16_two import TwoPasses
from pallas_kernels.gemm.schemes.floats import FloatArithmetic
from pallas_kernels.gemm.schemes.int8 import Int8Residues
from tests import oracle
from tests.products import GPU, INTERPRETER, context_of, error, on_hopper, stored

EPSILON = {
    "flyte24": 5e-6,
    "float32": 1e-5,
    "flyte40": 2.0**-29,
    "flyte48": 2.0**-37,
    "flyte56": 2.0**-45,
    "float64": 1e-13,
}
WIDE = ["flyte40", "flyte48", "flyte56", "float64"]
CONFIG = Config("pack_a_pack_b", 64, 64, 64, stages=3)
RNG = np.random.default_rng

# "matmul" is whatever this machine picks. The others are one scheme, on one back end.
NARROW_ROUTES = ["matmul", "bfloat16", "xla", GPU]
ROUTES = [
    *((route, "flyte24") for route in NARROW_ROUTES[:3]),
    ("xla", "float32"),
    *(pytest.param("gpu", kind, marks=GPU.marks) for kind in ("flyte24", "float32")),
    ("xla", "flyte40"),
    ("xla", "float64"),
]
on_fast_routes = pytest.mark.parametrize(("route", "kind"), ROUTES)
on_every_route = pytest.mark.parametrize(
    ("route", "kind"), [*ROUTES, pytest.param("interpreter", "flyte24", marks=INTERPRETER.marks)]
)


def as_matrix(x, transposed=False):
    return Matrix(tuple(jax.tree.leaves(x))).stored(transposed)


@functools.partial(jax.jit, static_argnums=0)
def in_xla(scheme, a, b):
    return scheme.multiply(a, b, FLOAT32)


def multiply(route, x, y, kinds, mutate=lambda scheme: scheme):
    """Returns the product of `x` and `y` as stored in `kinds`, and their stored values."""
    is_wide = any(kind in WIDE for kind in kinds)
    with jax.enable_x64(is_wide), context_of(route):
        (a, x), (b, y) = stored(x, kinds[0]), stored(y, kinds[1])
        if route == "matmul":
            return oracle.widen(fj.matmul(a, b, precision="fast")), x, y
        a, b = as_matrix(a), as_matrix(b)
        kind = Int8Residues if is_wide else Bfloat16Passes if route == "bfloat16" else TwoPasses
        scheme = mutate(kind.of(Problem.of(a, b), "fast"))
        if route in ("gpu", "interpreter"):
            return (
                oracle.widen(on_hopper(Schedule.of(Problem.of(a, b), scheme, CONFIG), a, b)),
                x,
                y,
            )
        return oracle.widen(in_xla(scheme, a, b)), x, y


def exact(x, y):
    """In extended precision, because flyte56's ε is near the error of a float64 product."""
    return np.asarray(x, np.longdouble) @ np.asarray(y, np.longdouble)


def average_error(route, kinds, k, positive, **options):
    draw = RNG(k).random if positive else RNG(k).standard_normal
    result, x, y = multiply(route, draw((32, k)), draw((k, 32)), kinds, **options)
    return error(result, exact(x, y) if "flyte56" in kinds else x @ y)


def assert_each_output_is_bounded(route, kind, x, y):
    result, x, y = multiply(route, x, y, (kind, kind))
    x, y = np.longdouble(x), np.longdouble(y)
    bound = 16 * EPSILON[kind] * np.outer(np.sqrt((x * x).sum(1)), np.sqrt((y * y).sum(0)))
    assert np.all(np.abs(result - x @ y) <= bound)
    return result


@pytest.mark.parametrize("route", NARROW_ROUTES)
@pytest.mark.parametrize(
    "kinds", [("flyte24",) * 2, ("float32", "flyte24"), ("float32",) * 2], ids="@".join
)
@pytest.mark.parametrize("k", [100, 65_536])
def test_narrow_operands_keep_the_contract(route, kinds, k):
    for positive in False, True:
        assert average_error(route, kinds, k, positive) <= EPSILON[kinds[0]]


@pytest.mark.parametrize("k", [768, 100, 33])
def test_float_arithmetic_sums_a_vector_down_the_columns_of_a_flyte(k):
    a, x = stored(RNG(0).standard_normal((2, 1, k)), "float32")
    b, y = stored(RNG(1).standard_normal((1, k, 40)), "flyte24")
    a, b, scheme = as_matrix(a), as_matrix(b), FloatArithmetic(FLOAT32)
    assert error(oracle.widen(in_xla(scheme, a, b)), x @ y) < 3e-7
    assert error(oracle.widen(in_xla(scheme, b.mT, a.mT)), (x @ y).mT) < 3e-7


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["xla", "gpu"])
@pytest.mark.parametrize(("kind", "k"), [("flyte24", 768), ("flyte24", 4096), ("float32", 1536)])
def test_the_longest_runs_of_one_sign_keep_the_contract(route, kind, k):
    """The result is so large that cuBLAS does not split K, which would shorten the runs."""
    for low in 0, 0.5, 0.9:
        x, y = RNG(0).uniform(low, 1, (2048, k)), RNG(1).uniform(low, 1, (k, 2048))
        result, x, y = multiply(route, x, y, (kind, kind))
        assert error(result[:64], x[:64] @ y) <= EPSILON[kind]


@pytest.mark.parametrize(
    ("kinds", "decides", "k"),
    [
        *(((kind, kind), kind, 8192) for kind in WIDE),
        (("flyte40", "flyte56"), "flyte56", 65_536),
        (("float64", "flyte40"), "flyte40", 3),
        (("flyte48", "flyte24"), "flyte48", 100),
        (("bfloat16", "flyte40"), "flyte40", 70_000),
    ],
    ids=str,
)
def test_wide_operands_keep_the_contract(kinds, decides, k):
    for positive in False, True:
        assert average_error("xla", kinds, k, positive) <= EPSILON[decides]


@pytest.mark.parametrize(("m", "k", "n"), [(5, 32, 7), (1, 5, 3), (3, 1, 1), (131, 70, 2)])
def test_int8_passes_serve_odd_shapes(m, k, n):
    x, y = RNG(0).standard_normal((m, k)), RNG(1).standard_normal((k, n))
    assert_each_output_is_bounded("xla", "flyte40", x, y)


def test_the_moduli_follow_from_k_and_the_contract(x64):
    def count(kind, k):
        a = as_matrix(stored(np.zeros((1, 1)), kind)[0])
        return len(Int8Residues.of(dataclasses.replace(Problem.of(a, a), k=k), "fast").moduli)

    assert [count(kind, 8192) for kind in WIDE] == [9, 11, 13, 13]
    assert [count(kind, 65_536) for kind in WIDE] == [10, 12, 14, 13]
    assert [count("flyte40", k) for k in (4, 2**20)] == [8, 10]


@on_every_route
def test_rows_and_columns_of_any_scale(route, kind):
    low, high = (-1000, 1020) if kind in WIDE else (-99, 126)
    x, y = RNG(0).uniform(-1.99, 1.99, (16, 300)), RNG(1).uniform(-1.99, 1.99, (300, 16))
    # Each pair of ranges keeps the outputs and their bounds normal numbers.
    for rows, columns in [
        ((high - 20, high + 1), (low, low + 50)),
        ((low, low + 20), (0, high)),
        ((low // 2, high // 2 - 10), (low // 2 + 40, high // 2 - 10)),
    ][: 1 if route == "interpreter" else 3]:
        scales = (2.0 ** np.linspace(*ends, 16).round() for ends in (rows, columns))
        assert_each_output_is_bounded(route, kind, x * next(scales)[:, None], y * next(scales))


@on_every_route
def test_zero_rows_subnormals_and_values_that_grow_along_k(route, kind):
    """The pack kernel's guess is wrong for every line that starts small."""
    x, y = RNG(0).standard_normal((16, 300)), RNG(1).standard_normal((300, 16))
    for lines in x, y.T:
        lines[0] = 0
        lines[1, :280] = 0
        lines[2] *= 2.0 ** np.linspace(-60, 30, 300)
        lines[3] *= 2.0 ** np.linspace(30, -60, 300)
        lines[4, ::2] = 1e-310 if kind in WIDE else 1e-41
        lines[5, -1] = 300
        lines[6, -1] = 3000
    result = assert_each_output_is_bounded(route, kind, x, y)
    assert not result[0].any()
    assert not result[:, 0].any()


@pytest.mark.parametrize("route", ["xla", GPU, INTERPRETER])
def test_a_moderate_imbalance_along_k_costs_little(route):
    x, y = RNG(0).standard_normal((32, 300)), RNG(1).standard_normal((300, 32))
    d = RNG(2).permutation(np.geomspace(1e-2, 1e2, 300))
    result, x, y = multiply(route, x * d, y / d[:, None], ["float32"] * 2)
    assert error(result, x @ y) <= 1e-5


@on_fast_routes
def test_one_hot_and_constant_matrices(route, kind):
    one_hot = np.eye(300)[RNG(0).permutation(300)[:16]]
    assert_each_output_is_bounded(route, kind, one_hot, RNG(1).standard_normal((300, 16)))
    assert_each_output_is_bounded(route, kind, RNG(1).standard_normal((16, 300)), one_hot.T)
    for seed, k in enumerate([300, 300, 65_536]):  # Here, no rounding cancels another.
        x, y = np.ones((16, k)), np.ones((k, 16))
        rows, columns = RNG(seed).uniform(1, 2, (2, 16))
        assert_each_output_is_bounded(route, kind, x * rows[:, None], y * columns)


@on_every_route
def test_infinity_and_nan_spoil_their_own_row_or_column_alone(route, kind):
    x, y = RNG(0).standard_normal((16, 300)), RNG(1).standard_normal((300, 16))
    x[9], y[:, 9] = 0, 0
    clean, *_ = multiply(route, x, y, (kind, kind))
    for lines in x, y.T:
        lines[1, 0], lines[2, -1], lines[3, 0], lines[4, -1] = np.inf, -np.inf, np.nan, np.nan
    with np.errstate(invalid="ignore"):
        result, *_ = multiply(route, x, y, (kind, kind))
    spoilt = ~np.isfinite(x).all(1)[:, None] | ~np.isfinite(y).all(0)
    np.testing.assert_array_equal(np.isfinite(result), ~spoilt)
    np.testing.assert_array_equal(result[~spoilt], clean[~spoilt])


# The tests can fail.


class OnePass(TwoPasses):
    def split(self, side, planes):
        return planes[0].astype(jnp.float16), jnp.zeros_like(planes[0], jnp.float16)


@pytest.mark.parametrize("route", ["xla", GPU])
def test_a_single_pass_breaks_the_contract(route):
    found = average_error(route, ["float32"] * 2, 100, False, mutate=lambda _: OnePass(64, 768))
    assert 1e-5 < found < 1e-3


@pytest.mark.gpu
def test_an_accumulator_that_is_never_flushed_breaks_the_contract():
    def unflushed(scheme):
        return dataclasses.replace(scheme, flush_k=2**17)

    for positive in False, True:
        assert average_error("gpu", ["flyte24"] * 2, 65_536, positive, mutate=unflushed) > 1e-5


def test_one_modulus_fewer_breaks_the_contract():
    def fewer(scheme):
        return Int8Residues(scheme.moduli[:-1])

    assert 2.0**-29 < average_error("xla", ["flyte40"] * 2, 8192, False, mutate=fewer) < 1e-7
