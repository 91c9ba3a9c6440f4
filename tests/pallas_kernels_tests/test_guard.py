"""The guard's proof, on a NumPy model of the packer and of Hopper's tensor cores."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels.gemm.guard import Evidence, Tally, witness
from pallas_kernels.gemm.schemes.float16_one import OnePass
from pallas_kernels.gemm.schemes.float16_three import ThreePasses
from pallas_kernels.gemm.schemes.float16_two import GuardedTwoPasses
from tests import hard_data, tensor_core

SCHEMES = {"tensorfloat32": OnePass(), "high": GuardedTwoPasses(64), "highest": ThreePasses()}
K = 1024


@jax.jit
def evidence(lines, factors):
    sums = Tally(*(x.sum(1) for x in Tally.of(jnp.abs(lines))))
    return jnp.stack(Evidence.of(sums, jnp.abs(lines).max(1), factors, lines.shape[1]))[None]


def model(scheme, x, y, top):
    """Returns the dot product of each row of `x` with that of `y`, and the guard's verdict."""
    factors = [2.0 ** (top + 1 - np.frexp(np.abs(z).max(1))[1]) for z in (x, y)]
    factors = [np.minimum(f, 2.0**126) for f in factors]
    a, b = (
        [np.float64(term) for term in scheme.split(side, [jnp.float32(z * f[:, None])])]
        for side, (z, f) in enumerate(zip((x, y), factors, strict=True))
    )
    run = min(scheme.accumulation.longest_run, K)
    runs = [np.s_[:, start : start + run] for start in range(0, K, run)]
    leading = sum(tensor_core.dots(a[0][part], b[0][part], tensor_core.HOPPER) for part in runs)
    cross = sum(tensor_core.dots(a[i], b[j], tensor_core.HOPPER) for i, j in scheme.passes[1:])
    sums = leading + cross * getattr(scheme.accumulation, "cross_scale", 1)
    both = (evidence(np.float32(z), np.float32(f)) for z, f in zip((x, y), factors, strict=True))
    return sums / factors[0] / factors[1], bool(scheme.guard.accepts(*both, K))


def lines(make, seed=0):
    x, y = (np.float64(np.float32(z)) for z in hard_data.draw(make, 8, K, 8, seed))
    return x, y.T


def holds(precision, result, x, y):
    return np.all(np.abs(result - (x * y).sum(1)) <= hard_data.bound(precision, x, y.T).diagonal())


@pytest.mark.parametrize("precision", SCHEMES)
@pytest.mark.parametrize("make", hard_data.ACCEPTED)
def test_ordinary_data_is_accepted_and_within_the_bound(precision, make):
    x, y = lines(make)
    result, accepted = model(SCHEMES[precision], x, y, top=13)
    assert accepted
    assert holds(precision, result, x, y)


@pytest.mark.parametrize("precision", SCHEMES)
def test_whatever_is_accepted_is_within_the_bound(precision):
    """Lines of any spread, sparsity and height, which are large where their partners are small."""
    verdicts = []
    for seed in range(150):
        rng = np.random.default_rng(seed)
        exponents = rng.uniform(0, 3) ** 3 * rng.standard_normal(K) * (rng.random(K) < rng.random())
        x, y = (
            rng.uniform(1, 2, (8, K))
            * 2 ** (sign * exponents)
            * (rng.random(K) > rng.random() ** 4)
            for sign in (1, -1)
        )
        x, y = (np.float64(np.float32(np.clip(z, 0, 1e17))) for z in (x, y))
        result, accepted = model(SCHEMES[precision], x, y, top=rng.integers(-16, 15))
        verdicts.append((accepted, bool(holds(precision, result, x, y))))
    assert set(verdicts) == {(True, True), (False, True), (False, False)}


@pytest.mark.parametrize("seed", range(20))
def test_the_witness_is_at_most_the_sum_of_magnitudes(seed):
    rng = np.random.default_rng(seed)
    logs = rng.uniform(0, 1.5) * rng.standard_normal(K)
    x, y = (np.float32(np.exp(s * logs) * (rng.random((1, K)) > 0.3 * seed / 20)) for s in (1, -1))
    a, b = (Evidence(*evidence(z, np.ones(1, np.float32)).ravel()) for z in (x, y))
    least = witness(a, b, K) / a.inverse_mean / b.inverse_mean
    assert 0 < least <= (np.float64(x) * y).sum()
