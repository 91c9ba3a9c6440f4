"""Token mixing, fused and as its twin, against NumPy in float64."""

import functools

import jax

from pallas_kernels import transformer
from pallas_kernels.transformer import ResidualStream
from tests.pallas_kernels_tests.test_block import EPS, Dense, both_ways, gated, layer_kernels
from tests.products import error, operand, stored


def mixed(g, h, gate_up, down):
    """The feature MLP's oracle, with a row for each feature of each sequence."""
    batch, positions, hidden = h.shape
    y, by_h, *by_weights = gated(*(x.mT.reshape(-1, positions) for x in (g, h)), gate_up, down)
    return *(x.reshape(batch, hidden, positions).mT for x in (y, by_h)), *by_weights


def mix(kernels, h, *weights):
    return transformer.mix_and_norm(kernels, ResidualStream(h, h), *map(Dense, weights), EPS).skip


def test_the_twin_has_float32s_precision():
    shapes = (2, 9, 16), (2, 9, 16), (24, 9), (9, 12)
    operands = [stored(operand(s, "float32", i)[1] / 3, "float32") for i, s in enumerate(shapes)]
    arrays, values = zip(*operands, strict=True)
    with jax.default_matmul_precision("highest"):
        _, *results = both_ways(functools.partial(mix, layer_kernels("xla")))(*arrays)
    for result, exact in zip(results, mixed(*values), strict=True):
        assert error(result, exact) < 1e-6
