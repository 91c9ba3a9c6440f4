"""Stochastic rounding is unbiased, and independent across elements and keys."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flyte_jax as fj
from tests import oracle

SHAPE = (64, 32, 64)
SIGMAS = 5


def stochastic(x, format, seed=0):
    return oracle.widen(fj.round_to(x, format, "stochastic", jax.random.key(seed)))


def coin_flips(seed):
    """Returns ±1 for each element of an array of ties, by the way that it was rounded."""
    tie = 1 + 2**-16
    return np.sign(stochastic(np.full(SHAPE, tie, np.float32), fj.flyte24, seed) - tie)


def assert_uncorrelated(a, b):
    assert abs(np.mean(a * b)) < SIGMAS / np.sqrt(a.size)


@pytest.mark.parametrize("format", oracle.NARROW + oracle.WIDE)
def test_each_neighbour_is_chosen_in_proportion(format, x64):
    dtype, step, draws = oracle.dtype(format), 2.0 ** -oracle.MANTISSA_BITS[format], 2**14
    chances = np.array([0, 1, 77, 128, 255]) / 256
    smallest_normal = float(np.finfo(dtype).tiny)
    # Beside 1, across a power of two, and among the subnormals.
    starts, scales = np.array([[1, 2 - step, step], [1, -1, smallest_normal]])[..., None, None]
    x = ((starts + chances[:, None] * step) * scales).astype(dtype).repeat(draws, axis=-1)

    result = stochastic(x, format)
    moved_away = result != oracle.round_to(x, format, "truncate")
    oracle.assert_identical(result[moved_away], oracle.round_to(x, format, "away")[moved_away])
    spread = np.sqrt(chances * (1 - chances) / draws)
    assert (abs(moved_away.mean(axis=-1) - chances) <= SIGMAS * spread).all()


@pytest.mark.parametrize("format", oracle.NARROW)
def test_exact_values_never_move(format):
    x = np.float32([0.0, -0.0, 2**-133, 1.5, 2.0**127, np.inf, -np.inf]).repeat(4096)
    oracle.assert_identical(stochastic(x, format), x)


def test_elements_are_independent():
    flips = coin_flips(0).ravel()
    for lag in {*range(1, 100), *(2**i for i in range(17))}:
        assert_uncorrelated(flips[:-lag], flips[lag:])


def test_keys_are_independent():
    for a, b in itertools.combinations(map(coin_flips, range(8)), 2):
        assert_uncorrelated(a, b)


def test_one_element_is_unbiased_over_keys():
    keys, x = jax.random.split(jax.random.key(0), 2**14), jnp.float32(1 + 2**-17)
    results = jax.vmap(lambda key: fj.round_to(x, fj.flyte24, "stochastic", key))(keys)
    assert abs(np.mean(np.asarray(results) > 1) - 1 / 4) < SIGMAS * np.sqrt(3 / 16 / len(keys))


def test_a_key_repeats_its_bits_under_jit_and_in_either_style():
    x = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)
    jitted = jax.jit(lambda x, key: fj.round_to(x, fj.flyte24, "stochastic", key))
    for key in (jax.random.key(3), jax.random.PRNGKey(3)):
        oracle.assert_identical(jitted(x, key), stochastic(x, fj.flyte24, 3))


def test_arrays_beyond_four_billion_elements_count_in_64_bits():
    encode = jax.jit(lambda x, key: fj.encode(x, fj.flyte24, "stochastic", key))
    x = jax.ShapeDtypeStruct((2**16, 2**17), jnp.float32)
    assert "131072xui64" in encode.lower(x, jax.random.key(0)).as_text()
