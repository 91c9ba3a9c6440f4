"""Token mixing, fused and as its twin, against NumPy in float64."""

import dataclasses
import functools
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from pallas_kernels import transformer
from pallas_kernels.transformer import ResidualStream
from pallas_kernels.transformer.mixer.schedule import Kernel, MixerSchedule
from tests.pallas_kernels_tests.test_block import (
    EPS,
    SLOW_INTERPRETER,
    TOLERANCE,
    TWIN,
    Dense,
    both_ways,
    check,
    gated,
    layer_kernels,
    on,
    rejoined,
    weight,
)
from tests.products import GPU, as_if_on, compilers_smem, error, kernels, operand

KERNELS = {"flyte_mixer", "flyte_mixer_backward", "flyte_mixer_weight_gradient"}


def mixed(g, h, gate_up, down):
    """The feature MLP's oracle, with a row for each feature of each sequence."""
    batch, positions, hidden = h.shape
    y, by_h, *by_weights = gated(*(x.mT.reshape(-1, positions) for x in (g, h)), gate_up, down)
    return *(x.reshape(batch, hidden, positions).mT for x in (y, by_h)), *by_weights


def mixer(backend="gpu", stages=4, cores=2):
    plan, device = layer_kernels(backend, mixer=stages)
    chosen = transformer.LayerKernels(plan, dataclasses.replace(device, cores=cores))

    def mix(h, *weights):
        stream = transformer.mix_and_norm(chosen, ResidualStream(h, h), *map(Dense, weights), EPS)
        return jax.vmap(rejoined)(stream)

    return mix


def operands(batch, positions, hidden, inner):
    h = operand((batch, positions, hidden), "bfloat16")
    return [h, weight(2 * inner, positions), weight(positions, inner)]


def arrays(*sizes):
    return [array for array, _ in operands(*sizes)]


def twice_with_remat(mix, h, *weights):
    return lax.scan(jax.checkpoint(lambda h, _: (mix(h, *weights), None)), h, length=2)[0]


@pytest.mark.parametrize(
    ("backend", "sizes", "stages", "cores"),
    on(TWIN, ((2, 9, 16, 12), None, 2))
    + on(SLOW_INTERPRETER, ((3, 17, 128, 40), 2, 2))
    + on(
        GPU,
        ((41, 97, 512, 512), 4, 132),
        ((5, 128, 256, 512), 2, 2),
        ((3, 82, 384, 200), 3, 5),
        ((1, 7, 128, 256), 4, 132),
    ),
)
def test_mixer(backend, sizes, stages, cores):
    check(backend, mixer(backend, stages, cores), mixed, operands(*sizes), sizes[2])


def test_the_twin_has_float32s_precision():
    values = [operand((2, 9, 16), "bfloat16", seed=1)[1], *(v for _, v in operands(2, 9, 16, 12))]
    with jax.default_matmul_precision("highest"):
        _, *results = both_ways(mixer("xla"))(*map(np.float32, values))
    for result, exact in zip(results, mixed(*values), strict=True):
        assert error(result, exact) < 1e-6


@pytest.mark.gpu
def test_the_gradients_add_up_in_a_rematerialised_scan():
    (h, *weights), (x, *values) = zip(*operands(3, 97, 256, 512), strict=True)
    g, g_values = operand(h.shape, "bfloat16", seed=9)
    _, *results = both_ways(functools.partial(twice_with_remat, mixer()))(g, h, *weights)
    y, by_middle, *second = mixed(g_values, mixed(g_values, x, *values)[0], *values)
    _, by_h, *first = mixed(by_middle, x, *values)
    for result, exact in zip(results, [y, by_h, *map(np.add, first, second)], strict=True):
        assert error(result, exact) < 2 * TOLERANCE


@pytest.mark.slow
@pytest.mark.lowering
def test_the_kernels_go_under_shard_map_vmap_scan_and_checkpoint():
    @jax.shard_map(in_specs=(P("data"), P(), P()), out_specs=P("data"))
    @functools.partial(jax.vmap, in_axes=(0, None, None))
    def run(h, *weights):
        return twice_with_remat(mixer(), h, *weights)

    shapes = (4, 1, 9, 128), (64, 9), (9, 32)
    gradient = jax.grad(lambda *args: run(*args).sum(), argnums=(0, 1, 2))
    with as_if_on(axis_type=AxisType.Auto, data=2):
        names = kernels(gradient, *(jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in shapes))
    assert set(names) == KERNELS


@pytest.mark.lowering
def test_the_kernels_lower_with_the_predicted_smem():
    gradient = jax.grad(lambda *args: mixer()(*args).sum(), argnums=(0, 1, 2))
    predicted = [MixerSchedule(kernel, 97, 512, 4).smem_bytes for kernel in get_args(Kernel)]
    assert compilers_smem(gradient, *arrays(2, 97, 128, 512)) == predicted


@pytest.mark.parametrize("sizes", [(1, 129, 128, 8), (1, 128, 128, 8), (1, 9, 64, 8)])
def test_another_models_plan_is_refused(sizes):
    with pytest.raises(ValueError, match=r"in 4 stages\. Make the plan for this model"):
        mixer()(*arrays(*sizes))


def test_weights_for_other_positions_are_refused():
    h, *weights = arrays(1, 97, 128, 8)
    with pytest.raises(ValueError, match=r"\(16, 97\) and \(97, 8\) for 98 positions"):
        mixer()(jnp.pad(h, [(0, 0), (0, 1), (0, 0)]), *weights)
