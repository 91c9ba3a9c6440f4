"""Each operation of a layer alone, fused and as its twin, against NumPy in float64."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Tier, hardware, transformer
from pallas_kernels.transformer import (
    Fusion,
    LayerKernels,
    LayerPlan,
    ResidualStream,
    Tiling,
)
from pallas_kernels.transformer.linear import epilogues, launch
from tests.products import GPU, INTERPRETER, compilers_smem, context_of, error, operand, stored

EPS = 0.25  # Large enough to show.
TOLERANCE = 8e-3  # Each rounding to bfloat16 costs about 2e-3.


TWIN = pytest.param("xla")
SLOW_INTERPRETER = pytest.param("interpreter", marks=[pytest.mark.interpreter, pytest.mark.slow])


class Dense(NamedTuple):
    weight: jax.Array

    def __call__(self, x):
        return x @ self.weight.T

    def bfloat16(self):
        return self.weight


def layer_kernels(backend="gpu", **fusion):
    """Has two cores, so that each program's rings run on from one work item to the next."""
    plan = LayerPlan(Tiling(Tier.H), Tiling(Tier.H), "xla")
    if backend == "xla":
        return LayerKernels(plan, hardware.OTHER_PLATFORM)
    device = dataclasses.replace(hardware.H100, cores=2)
    return LayerKernels(dataclasses.replace(plan, fusion=Fusion(**fusion)), device)


def on(backend, *cases):
    return [pytest.param(backend.values[0], *case, marks=backend.marks) for case in cases]


def both_ways(function):
    def run(g, *inputs):
        result, pull_back = jax.vjp(function, *inputs)
        return function(*inputs), result, *pull_back(g)

    return jax.jit(run)


def check(backend, function, oracle, operands, width):
    """Checks the result without a gradient, the result with one, and every gradient."""
    arrays, values = zip(*operands, strict=True)
    g, g_values = operand((*arrays[0].shape[:-1], width), "bfloat16", seed=9)
    with context_of(backend):
        run = both_ways(function)
        assert ("flyte_" in str(run.trace(g, *arrays).jaxpr)) == (backend != "xla")
        results = run(g, *arrays)
    exact, *gradients = oracle(g_values, *values)
    for result, expected in zip(results, [exact, exact, *gradients], strict=True):
        assert result.dtype == jnp.bfloat16
        assert error(result, expected) < TOLERANCE


def normed(g, x, w, residual):
    h = x @ w.T + residual
    rms = np.sqrt(np.mean(h * h, -1, keepdims=True) + EPS)
    by_h = g / rms - h * np.mean(g * h, -1, keepdims=True) / rms**3
    return h / rms, by_h @ w, by_h.T @ x, by_h


def gated(g, x, gate_up, down):
    gate, up = np.split(x @ gate_up.T, 2, -1)
    sigmoid = 1 / (1 + np.exp(-gate))
    y, g, by_down, by_residual = normed(g, gate * sigmoid * up, down, x)
    by_wide = np.hstack([g * up * sigmoid * (1 + gate * (1 - sigmoid)), g * gate * sigmoid])
    return y, by_wide @ gate_up + by_residual, by_wide.T @ x, by_down


def gated_and_normed(g, x, gate_up, down):
    gate, up = np.split(x @ gate_up.T, 2, -1)
    sigmoid, both = 1 / (1 + np.exp(-gate)), gate * up
    rms = np.sqrt(np.mean(both * both, -1, keepdims=True) + EPS)
    y, g, by_down, by_residual = normed(g, sigmoid * both / rms, down, x)
    by_both = g * sigmoid / rms - both * np.mean(g * sigmoid * both, -1, keepdims=True) / rms**3
    by_gate = by_both * up + g * both / rms * sigmoid * (1 - sigmoid)
    by_wide = np.hstack([by_gate, by_both * gate])
    return y, by_wide @ gate_up + by_residual, by_wide.T @ x, by_down


def weight(outputs, inputs):
    return stored(operand((outputs, inputs), "float32")[1] / np.sqrt(inputs), "bfloat16")


def config_of(epilogue, width, option):
    return list(launch.configs(epilogue, width))[option]


def rejoined(stream):
    """Each side gets a gradient of its own."""
    return jnp.where(np.arange(stream.skip.shape[1])[None] % 3 == 0, *stream)


@pytest.mark.parametrize(
    ("backend", "rows", "inputs", "width", "option"),
    on(TWIN, (5, 64, 384, 0))
    + on(INTERPRETER, (5, 64, 384, 0))
    + on(
        GPU,
        *[(1100, 512, 1536, option) for option in (0, 2, -1)],
        (82, 200, 192, 0),
        (9, 64, 768, 0),
    ),
)
def test_linear(backend, rows, inputs, width, option):
    kernels = layer_kernels(backend, qkv=config_of(epilogues.PLAIN, width, option))

    def function(x, w):
        return transformer.project(kernels, x, Dense(w))

    operands = [operand((rows, inputs), "bfloat16"), weight(width, inputs)]
    check(backend, function, lambda g, x, w: (x @ w.T, g @ w, g.T @ x), operands, width)


@pytest.mark.parametrize(
    ("backend", "rows", "inputs", "width", "option"),
    on(TWIN, (5, 64, 128, 0))
    + on(INTERPRETER, (131, 192, 512, -1))
    + on(
        GPU,
        *[(1001, 1536, 512, option) for option in (0, 1, -1)],
        *[(82, 200, width, 0) for width in (128, 256)],
        (82, 64, 512, 0),
    ),
)
def test_normed_linear(backend, rows, inputs, width, option):
    x, residual = operand((rows, inputs), "bfloat16"), operand((rows, width), "bfloat16", seed=1)
    kernels = layer_kernels(backend, norm=config_of(epilogues.RMS_NORM, width, option))

    def function(x, w, residual):
        return rejoined(transformer.project_and_norm(kernels, x, Dense(w), residual, EPS))

    check(backend, function, normed, [x, weight(width, inputs), residual], width)


@pytest.mark.parametrize(
    ("backend", "rows", "inputs", "option"), on(INTERPRETER, (4, 64, -1)) + on(GPU, (82, 200, 0))
)
def test_an_outer_derivative_also_gets_the_norms_gradient(backend, rows, inputs, option):
    """Only one side of the stream is used here, so the other's cotangent is zero."""
    kernels = layer_kernels(norm=config_of(epilogues.RMS_NORM, 128, option))

    def skip(x, w, residual):
        return transformer.project_and_norm(kernels, x, Dense(w), residual, EPS).skip

    x, residual = operand((rows, inputs), "bfloat16"), operand((rows, 128), "bfloat16", seed=1)
    operands = [x, weight(128, inputs), residual]
    check(backend, lambda *operands: jax.vjp(skip, *operands)[0], normed, operands, 128)


MLPS_ON_A_GPU = [
    *[(1100, 512, 1536, option, True) for option in (0, 2, -1)],
    (82, 200, 256, 0, False),
    (300, 64, 512, 0, False),
    (82, 128, 256, 0, True),
    (1100, 256, 768, 0, True),
]


@pytest.mark.parametrize(
    ("backend", "rows", "width", "inner", "option", "fuses_norm", "is_normed"),
    on(TWIN, (5, 128, 256, 0, False, False), (5, 128, 256, 0, False, True))
    + on(INTERPRETER, (5, 128, 512, 0, False, False))
    + on(SLOW_INTERPRETER, (5, 128, 256, -1, True, False), (5, 128, 256, -1, True, True))
    + on(GPU, *[(*case, is_normed) for case in MLPS_ON_A_GPU for is_normed in (False, True)]),
)
def test_mlp(backend, rows, width, inner, option, fuses_norm, is_normed):
    norm = config_of(epilogues.RMS_NORM, width, option) if fuses_norm else None
    kernels = layer_kernels(backend, swiglu=config_of(epilogues.SWIGLU, inner, option), norm=norm)

    def function(x, *weights):
        stream, weights = ResidualStream(x, x), map(Dense, weights)
        return rejoined(transformer.mlp_and_norm(kernels, stream, *weights, EPS, is_normed))

    operands = [operand((rows, width), "bfloat16"), weight(2 * inner, width), weight(width, inner)]
    check(backend, function, gated_and_normed if is_normed else gated, operands, width)


@pytest.mark.lowering
@pytest.mark.parametrize("option", [0, -1])
def test_products_lower_with_the_predicted_smem(option):
    config = config_of(epilogues.RMS_NORM, 512, option)
    kernels = layer_kernels(qkv=config, swiglu=config, norm=config)

    def loss(x, square, gate_up, down):
        h = ResidualStream(transformer.project(kernels, x, Dense(square)), x)
        return transformer.mlp_and_norm(kernels, h, Dense(gate_up), Dense(down), EPS).skip.sum()

    sizes = {
        epilogues.PLAIN: (512, 512),
        epilogues.SWIGLU: (512, 512),
        epilogues.RMS_NORM: (256, 512),
        epilogues.SWIGLU_BACKWARD: (512, 256),
    }
    schedules = [launch.schedule(epilogue, config, 82, *sizes[epilogue]) for epilogue in sizes]
    assert not any(schedule.obstacle for schedule in schedules)
    operands = (jnp.ones(s, jnp.bfloat16) for s in [(82, 512), (512, 512), (512, 512), (512, 256)])
    *forward, _, backward = compilers_smem(jax.grad(loss), *operands)
    assert [*forward, backward] == [schedule.storage.smem_bytes for schedule in schedules]
    assert backward <= forward[1]  # The planner reserves only the latter.
