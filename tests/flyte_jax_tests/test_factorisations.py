"""Blocked factorisations, held to LAPACK's residual tests and to the library's own error."""

import contextlib
import functools
import itertools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import flyte_jax as fj
from flyte_jax._linalg import choice, cholesky, elimination
from pallas_kernels import hardware
from tests.flyte_jax_tests.lifting import assert_close, equations, primitives
from tests.products import GPU

EPS = 2.0**-24


@contextlib.contextmanager
def small_leaves(leaf):
    jax.clear_caches()
    with mock.patch.multiple(
        choice, _LEAVES=dict.fromkeys(choice.BLOCKED, (leaf,)), objection=lambda *_: None
    ):
        yield
    jax.clear_caches()


@pytest.fixture(scope="module", params=["xla", GPU])
def n(request):
    """A size of a few leaves and a part of one, at which everything takes the blocked form."""
    leaf = 256 if hardware.target().platform == "cuda" else 32
    with small_leaves(leaf):
        yield 4 * leaf - 9


@functools.cache
def lifted(function, **options):
    compiled = jax.jit(fj.lift(functools.partial(function, **options)))

    def call(*args):
        assert "flyte_blocked" in primitives(compiled, *args)
        return compiled(*args)

    return call


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape)


def graded(n, decades, seed=0):
    return np.random.default_rng(seed).permutation(np.logspace(-decades, decades, n))


def rbf(n, noise):
    x = normal(n, 4) * 0.5
    return np.exp(-0.5 * ((x[:, None] - x) ** 2).sum(-1)) + noise * np.eye(n)


def with_spectrum(n, smallest):
    q, _ = np.linalg.qr(normal(n, n))
    return q * np.geomspace(1, smallest, n) @ q.T


def wide(*arrays):
    return [np.asarray(x, np.float64) for x in arrays]


def assert_as_good(ours, theirs):
    """A backward error is within a few roundings of the library's. LAPACK's tests allow 30 n."""
    assert ours <= 2 * theirs + EPS, (ours / EPS, theirs / EPS)


POSITIVE = {
    "well conditioned": lambda n: with_spectrum(n, 0.1),
    "nearly singular": lambda n: with_spectrum(n, 3e-6),
    "kernel": lambda n: rbf(n, 0.1),
    "kernel with little noise": lambda n: rbf(n, 3e-4),
    "huge": lambda n: rbf(n, 0.1) * 1e37,
    "graded": lambda n: rbf(n, 0.1) * np.outer(graded(n, 15), graded(n, 15)),
    "banded": lambda n: np.exp(-np.abs(np.subtract.outer(range(n), range(n))) / 3),
}


def cholesky_error(a, factor):
    a, factor = wide(a, factor)
    sizes = np.sqrt(np.outer(a.diagonal(), a.diagonal()))
    return np.abs(np.tril(factor @ factor.T - a) / sizes).max()


@pytest.mark.parametrize("kind", POSITIVE)
def test_cholesky_is_as_accurate_as_the_librarys(n, kind):
    a = np.where(np.tri(n), POSITIVE[kind](n), np.nan).astype(np.float32)
    factor = lifted(lax.linalg.cholesky, symmetrize_input=False)(a)
    theirs = lax.linalg.cholesky(a, symmetrize_input=False)
    assert_as_good(cholesky_error(a, factor), cholesky_error(a, theirs))
    assert not np.triu(factor, 1).any()
    assert (factor != theirs).any()  # The library did not run instead.


@pytest.mark.parametrize("flaw", [-1.0, 0.0, np.nan, 1e30])
def test_a_matrix_that_is_not_positive_definite_gives_nan(n, flaw):
    a = rbf(n, 0.1).astype(np.float32)
    a[n - 1, 2 if flaw == 1e30 else n - 1] = flaw
    result = lifted(jnp.linalg.cholesky)(a)
    assert np.isnan(result[-1, -1])
    np.testing.assert_array_equal(result[-1, -1], jnp.linalg.cholesky(a)[-1, -1])


def test_a_symmetrised_operand_is_recognised():
    def flags(function):
        with small_leaves(32):
            found = equations(fj.lift(function), jnp.eye(8))
        return [e.params["original"].is_symmetric for e in found if "original" in e.params]

    raw = functools.partial(lax.linalg.cholesky, symmetrize_input=False)
    assert flags(jnp.linalg.cholesky) == [True]
    assert flags(lambda a: raw((a + (2 * a).T) / 2)) == flags(lambda a: raw(a / 2)) == [False]


def test_the_library_factorises_what_the_blocked_form_cannot(n):
    a, pack = POSITIVE["graded"](n).astype(np.float32), cholesky.pack
    with mock.patch.object(cholesky, "pack", lambda x, *rest, **kw: pack(x * np.inf, *rest, **kw)):
        factor = jax.jit(lambda a: choice.run("cholesky", hardware.target(), a))(a)
    assert_as_good(cholesky_error(a, np.tril(factor)), cholesky_error(a, jnp.linalg.cholesky(a)))


def solve_error(t, x, b):
    """The largest backward error of a right-hand side, with each equation beside its own terms."""
    t, x, b = wide(t, x, b)
    terms = np.abs(t) @ np.abs(x)
    sizes = terms.max(1, keepdims=True)
    residuals = np.linalg.norm((t @ x - b) / sizes, axis=0)
    return (residuals / np.linalg.norm(terms / sizes, axis=0)).max()


def smooth_system(n):
    """A product with a leaf's inverse cancels here, and would lose two digits."""
    t = np.eye(n) - 1.99 * np.eye(n, k=-1) + 0.995 * np.eye(n, k=-2)
    return t, t @ normal(n, 40)


def tame(n):
    return np.tril(normal(n, n)) / n**0.5 + 3 * np.eye(n)


SYSTEMS = {
    "well conditioned": lambda n: (tame(n), normal(n, 40)),
    "ill conditioned": smooth_system,
    "mildly graded": lambda n: (
        tame(n) * graded(n, 1.5)[:, None] * graded(n, 0.5, seed=1),
        normal(n, 40) * graded(n, 1.5)[:, None],
    ),
    "graded sides": lambda n: (tame(n), normal(n, 40) * graded(40, 25)),
    "decaying": lambda n: (np.linalg.cholesky(POSITIVE["banded"](n)), np.eye(n)),
}


@pytest.mark.parametrize("kind", SYSTEMS)
def test_a_triangular_solve_is_as_accurate_as_the_librarys(n, kind):
    t, b = (x.astype(np.float32) for x in SYSTEMS[kind](n))
    options = {"left_side": True, "lower": True}
    x = lifted(lax.linalg.triangular_solve, **options)(t, b)
    theirs = lax.linalg.triangular_solve(t, b, **options)
    assert_as_good(solve_error(t, x, b), solve_error(t, theirs, b))
    assert (x != theirs).any()


def test_the_residuals_of_tiny_right_hand_sides_are_checked_too(n):
    t, smooth = smooth_system(n)
    t, b = np.float32(t), np.float32(np.where(np.arange(40) % 2, 1e-25 * smooth, normal(n, 40)))
    x = lifted(lax.linalg.triangular_solve, left_side=True, lower=True)(t, b)
    assert solve_error(t, x, b) < elimination._TOLERANCE


def test_the_residual_test_fails_if_no_leaf_is_checked(n):
    t, b = (x.astype(np.float32) for x in smooth_system(n))
    options = {"left_side": True, "lower": True, "transpose_a": False, "unit_diagonal": False}
    solve = functools.partial(choice.run, "triangular_solve", hardware.target(), **options)
    with mock.patch.object(elimination, "_TOLERANCE", 1.0):
        assert solve_error(t, jax.jit(solve)(t, b), b) > 30 * EPS


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=3)), ids=str)
def test_every_side_triangle_and_transposition(n, flags):
    left_side, lower, transpose_a = flags
    unit = sum(flags) % 2 == 1
    t = (tame(n) / 3 if lower else tame(n).T / 3).astype(np.float32)
    np.fill_diagonal(t, 1 if unit else t.diagonal())
    unread = np.tri(n, k=unit - 1, dtype=bool)
    given = np.where(unread.T if lower else unread, np.nan, t)
    b = (normal(n, 40) if left_side else normal(40, n)).astype(np.float32)
    options = {"left_side": left_side, "lower": lower, "transpose_a": transpose_a}
    solve = lifted(lax.linalg.triangular_solve, unit_diagonal=unit, **options)
    x, t = solve(given, b), t.T if transpose_a else t
    assert (solve_error(t, x, b) if left_side else solve_error(t.T, x.T, b.T)) < 12 * EPS
    assert (x != lax.linalg.triangular_solve(given, b, unit_diagonal=unit, **options)).any()


@pytest.mark.parametrize("diagonal", [0, 1e-30, np.inf, np.nan])
def test_the_library_solves_a_system_with_an_extreme_diagonal(n, diagonal):
    t, b = tame(n).astype(np.float32), normal(n, 40).astype(np.float32)
    t[n // 2, n // 2], options = diagonal, {"left_side": True, "lower": True}
    x = lifted(lax.linalg.triangular_solve, **options)(t, b)
    np.testing.assert_array_equal(x, lax.linalg.triangular_solve(t, b, **options))


def with_outlier(b):
    """Its first column is zero but for one large value."""
    b[:, 0] = 1e12 * (np.arange(len(b)) == len(b) // 3)
    return b


def two_units(n):
    return np.where(np.arange(n) < n // 3, 1e10, 1)[:, None]


BADLY_SCALED = {
    "graded rows": lambda n: (
        tame(n) * graded(n, 9)[:, None],
        normal(n, 40) * graded(n, 9)[:, None],
    ),
    "graded columns": lambda n: (tame(n) * graded(n, 9), normal(n, 40)),
    "an outlier": lambda n: (tame(n), with_outlier(normal(n, 40))),
    "an inverse": lambda n: (tame(n) * two_units(n), np.diag(two_units(n)[:, 0])),
}


@pytest.mark.parametrize("kind", BADLY_SCALED)
def test_a_badly_scaled_system_loses_nothing(n, kind):
    t, b = (x.astype(np.float32) for x in BADLY_SCALED[kind](n))
    x = lifted(lax.linalg.triangular_solve, left_side=True, lower=True)(t, b)
    t, exact = wide(t, b)
    for i in range(n):
        exact[i] = (exact[i] - t[i, :i] @ exact[:i]) / t[i, i]
    assert column_error(x, exact) < 1e-6


def test_nor_does_the_inverse_of_a_matrix_with_rows_in_two_units(n):
    a = ((normal(n, n) / n**0.5 + 3 * np.eye(n)) * two_units(n)).astype(np.float32)
    assert column_error(lifted(jnp.linalg.inv)(a), np.linalg.inv(*wide(a))) < 1e-5


def column_error(x, exact):
    return (np.abs(np.float64(x) - exact).max(0) / np.abs(exact).max(0)).max()


def lu_error(a, factors, pivots, permutation):
    np.testing.assert_array_equal(permutation, lax.linalg.lu_pivots_to_permutation(pivots, len(a)))
    (a, factors), k = wide(a, factors), min(a.shape)
    lower, upper = np.tril(factors, -1)[:, :k] + np.eye(len(a), k), np.triu(factors)[:k]
    assert np.abs(lower).max() <= 1 + 4 * EPS
    return solve_error(lower, upper, a[np.asarray(permutation)])


GENERAL = {
    "square": lambda n: normal(n, n),
    "tall": lambda n: normal(n, n // 2),
    "wide": lambda n: normal(n // 2, n),
    "graded": lambda n: normal(n, n) * np.outer(graded(n, 5), graded(n, 8, seed=1)),
    "graded columns": lambda n: normal(n, n) * graded(n, 25),
    "nearly singular": lambda n: with_spectrum(n, 1e-7),
    "repeated pivots": lambda n: np.roll(np.eye(n), -1, 0) + normal(n, n) / n,
}


UNEVEN = {
    "graded rows": lambda n: normal(n, n) * graded(n, 15)[:, None],
    "rank deficient": lambda n: normal(n, 10) @ normal(10, n),
    "an outlier": lambda n: with_outlier(normal(n, n))[:, ::-1] + 30 * np.eye(n),
}


@pytest.mark.parametrize("kind", GENERAL | UNEVEN)
def test_lu_is_as_accurate_as_the_librarys(n, kind):
    a = (GENERAL | UNEVEN)[kind](n).astype(np.float32)
    ours, theirs = lifted(lax.linalg.lu)(a), lax.linalg.lu(a)
    assert_as_good(lu_error(a, *ours), lu_error(a, *theirs))
    assert (ours[0] != theirs[0]).any() == (kind in GENERAL)


def test_lu_of_a_matrix_with_a_zero_column_or_an_infinity(n):
    a = normal(n, n).astype(np.float32)
    a[:, 5] = 0
    assert lifted(lax.linalg.lu)(a)[0][5, 5] == 0
    a[7, n - 1] = np.inf
    jax.tree.map(
        np.testing.assert_array_equal, *(list(f(a)) for f in (lifted(lax.linalg.lu), lax.linalg.lu))
    )


def gaussian_process(a, b):
    factor = jnp.linalg.cholesky(a)
    return (
        jnp.sum(b * jax.scipy.linalg.cho_solve((factor, True), b))
        + jnp.log(factor.diagonal()).sum()
    )


def general(a, b):
    return (
        jnp.sum(b * jnp.linalg.solve(a, b)) + jnp.linalg.slogdet(a)[1] + jnp.linalg.inv(a).trace()
    )


@pytest.mark.unoptimised
@pytest.mark.parametrize("function", [gaussian_process, general])
@pytest.mark.parametrize("outside", [False, True], ids=["inside", "outside"])
def test_derivatives(function, outside):
    a, b = with_spectrum(48, 0.2), normal(48, 5)
    both = functools.partial(jax.value_and_grad, argnums=(0, 1))
    with jax.enable_x64(True):
        exact = jax.tree.map(np.float32, jax.jit(both(function))(a, b))
    ours, args = (
        both(fj.lift(function)) if outside else fj.lift(both(function)),
        (np.float32(a), np.float32(b)),
    )
    with small_leaves(256 if hardware.target().platform == "cuda" else 32):
        args = jax.tree.map(jnp.asarray, args)
        assert not {"cholesky", "lu", "triangular_solve"} & set(primitives(ours, *args))
        assert_close(jax.jit(ours)(*args)[1], exact[1])


def test_batches_vmap_and_shard_map(n):
    a = jnp.asarray(np.stack([rbf(n, 0.5), -np.eye(n), rbf(n, 2), rbf(n, 1)]), jnp.float32)
    factorise = fj.lift(jnp.linalg.cholesky)
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("x",))
    mapped = jax.shard_map(factorise, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"))
    placed = jax.device_put(a, jax.NamedSharding(mesh, jax.P("x")))
    for function, x in (jax.vmap(factorise), a), (mapped, placed):
        assert "flyte_blocked" in primitives(function, x)
        assert_close(np.asarray(jax.jit(function)(x)), np.asarray(jnp.linalg.cholesky(a)))
