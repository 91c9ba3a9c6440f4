"""Attention and its gradient, fused and as their twin, against NumPy in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import transformer
from pallas_kernels.transformer.attention.schedule import schedules
from tests.pallas_kernels_tests.test_block import (
    EPS,
    SLOW_INTERPRETER,
    TOLERANCE,
    TWIN,
    both_ways,
    check,
    layer_kernels,
    on,
)
from tests.products import GPU, INTERPRETER, compilers_smem, context_of, error, operand, stored


def attention(backend, stages, heads, theta=None, eps=None):
    kernels = layer_kernels(backend, attention=stages)
    return lambda qkv: transformer.attend(
        kernels, qkv, heads, theta and transformer.Rotary(theta), qk_eps=eps
    )


def attended(theta, eps, g, qkv):
    batch, positions, _ = qkv.shape
    angles = np.arange(positions)[:, None] / theta ** (np.arange(32) / 32) if theta else 0

    def rotate(x, sign):
        rotated = (x[..., :32] + 1j * x[..., 32:]) * np.exp(sign * 1j * angles)
        return np.concatenate([rotated.real, rotated.imag], -1)

    def norm(x):
        """Returns the result, and the function that pulls a gradient back."""
        if eps is None:
            return x, lambda g: g
        rms = np.sqrt(np.mean(x * x, -1, keepdims=True) + eps)
        return x / rms, lambda g: g / rms - x * np.mean(g * x, -1, keepdims=True) / rms**3

    def pack(*parts):
        return np.concatenate(parts, axis=1).swapaxes(1, 2).reshape(batch, positions, -1)

    q, k, v = np.split(qkv.reshape(batch, positions, -1, 64).swapaxes(1, 2), 3, axis=1)
    (q, q_back), (k, k_back) = norm(q), norm(k)
    q, k, g = rotate(q, 1), rotate(k, 1), g.reshape(batch, positions, -1, 64).swapaxes(1, 2)
    shares = np.exp(q @ k.mT / 8)
    shares /= shares.sum(-1, keepdims=True)
    by_shares = g @ v.mT
    by_scores = shares * (by_shares - (shares * by_shares).sum(-1, keepdims=True)) / 8
    by_q, by_k = rotate(by_scores @ k, -1), rotate(by_scores.mT @ q, -1)
    return pack(shares @ v), pack(q_back(by_q), k_back(by_k), shares.mT @ g)


@pytest.mark.parametrize(
    ("backend", "batch", "positions", "heads", "theta", "eps", "stages"),
    on(TWIN, (2, 9, 2, 100.0, None, None), (2, 9, 2, 100.0, EPS, None))
    + on(INTERPRETER, (1, 82, 3, 100.0, EPS, 4), (1, 130, 1, None, None, 1))
    + on(SLOW_INTERPRETER, (1, 200, 3, 100.0, EPS, 4))
    + on(
        GPU,
        (9, 82, 4, None, EPS, 4),
        (3, 901, 2, 1e4, None, 4),
        (5, 97, 2, 1e4, None, 4),
        (3, 916, 2, 1e4, EPS, 4),
        (5, 17, 3, 1e4, EPS, 4),
        (2, 300, 1, None, EPS, 1),
        (5, 82, 3, None, None, 1),
        (3, 128, 3, 1e4, EPS, 2),
        (3, 256, 1, None, None, 2),
        *[(3, positions, 2, 1e4, None, 4) for positions in (2, 64, 82, 96, 129, 1030)],
    ),
)
def test_attention(backend, batch, positions, heads, theta, eps, stages):
    qkv = operand((batch, positions, 3 * 64 * heads), "bfloat16")
    function = attention(backend, stages, heads, theta, eps)
    check(backend, function, functools.partial(attended, theta, eps), [qkv], 64 * heads)


def check_scores(backend, values):
    qkv, values = stored(values, "bfloat16")
    g, g_values = operand((*qkv.shape[:2], 64), "bfloat16")
    with context_of(backend):
        result, _, gradient = both_ways(attention(backend, 4, 1))(g, qkv)
    exact, exact_gradient = attended(None, None, g_values, values)
    assert error(result, exact) < TOLERANCE
    assert error(gradient, exact_gradient) < 3 * TOLERANCE  # The sum over large keys cancels.


@pytest.mark.parametrize(("backend", "positions"), on(GPU, (5,), (133,)) + on(INTERPRETER, (5,)))
def test_scores_far_below_those_of_the_padding_stay_finite(backend, positions):
    values = operand((1, positions, 192), "bfloat16")[1]
    values[..., :64], values[..., 64:128] = 4, -4  # Every score is −128, and the padding's is 0.
    check_scores(backend, values)


@pytest.mark.parametrize(
    ("backend", "positions"), on(GPU, (82,), (300,)) + on(SLOW_INTERPRETER, (130,))
)
def test_scores_that_rise_beyond_the_range_of_float32_are_rescaled(backend, positions):
    """The long kernel starts at the last keys. From there, a third of the rows rise by 200."""
    values = operand((1, positions, 192), "bfloat16")[1]
    values[0, :, 0] = 16 * (np.arange(positions) % 3 == 0)
    values[0, :, 64] = 25 * (4 - np.arange(positions) * 5 // positions)
    check_scores(backend, values)


@pytest.mark.lowering
@pytest.mark.parametrize(("positions", "stages"), [(82, 4), (901, 4)])
def test_attention_lowers_with_the_predicted_smem(positions, stages):
    gradient = jax.grad(lambda qkv: attention("gpu", stages, 2, 1e4)(qkv).sum())
    predicted = [schedules(positions, stages, back)[0].smem_bytes for back in (False, True)]
    assert compilers_smem(gradient, jnp.ones((2, positions, 384), jnp.bfloat16)) == predicted
