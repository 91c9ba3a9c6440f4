"""The fused operations and their gradients, on every implementation and in both tiers."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import pallas_kernels as pk
from pallas_kernels import Tier
from tests import oracle
from tests.products import (
    as_if_on,
    checked,
    context_of,
    error,
    kernels,
    operand,
    stored,
    tpu_kernels,
)

pytestmark = pytest.mark.unoptimised


def norm(x, residual):
    h = x + residual
    return h / np.sqrt(np.mean(h * h, -1, keepdims=True) + 1e-5)


def swiglu(gate_up):
    gate, up = np.split(gate_up, 2, -1)
    return gate / (1 + np.exp(-gate)) * up


def softmax(x):
    weights = np.exp(x - x.real.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


# The function, its oracle, and the widths of its inputs in units of the result's.
OPERATIONS = {
    "rms_norm": (pk.residual_rms_norm, norm, (1, 1)),
    "swiglu": (pk.swiglu, swiglu, (2,)),
    "softmax": (pk.softmax, softmax, (1,)),
}
MARKS = {"gpu": pytest.mark.gpu, "interpreter": pytest.mark.interpreter}
ROUTES = [pytest.param("xla", None, id="xla")] + [
    pytest.param(backend, tier, marks=MARKS[backend.split("_")[-1]], id=f"{backend}-{tier.name}")
    for backend in ("gpu", "interpreter", "tpu_interpreter")
    for tier in Tier
]
on_every_route = pytest.mark.parametrize(("backend", "tier"), ROUTES)
on_fast_routes = pytest.mark.parametrize(("backend", "tier"), ROUTES[:3])
every_operation = pytest.mark.parametrize("name", OPERATIONS)


def routed(function, name, backend, tier):
    kernel = f"flyte_{name}_{tier.name.lower() if tier else ''}"
    return functools.partial(checked(function, backend, kernel), tier=tier)


def inputs(name, shape, kind):
    widths = enumerate(OPERATIONS[name][2])
    return zip(*(operand((*shape[:-1], n * shape[-1]), kind, i) for i, n in widths), strict=True)


def check(name, backend, tier, shape, kind):
    """Compares the result, and the gradient along a random direction of each row."""
    function, exact, _ = OPERATIONS[name]
    args, values = inputs(name, shape, kind)
    g, weights = operand(shape, kind, seed=9)
    with context_of(backend):
        result, pull_back = jax.vjp(routed(function, name, backend, tier), *args)
        gradients = pull_back(g)
    chex.assert_type([result, *gradients], jnp.dtype(kind))
    tolerance = 2e-6 if kind == "float32" else 4e-3
    assert error(result, exact(*values)) <= tolerance

    for i, gradient in enumerate(map(oracle.widen, gradients)):
        direction = np.random.default_rng(i).standard_normal(gradient.shape)
        nudged = [x + 1e-30j * direction * (j == i) for j, x in enumerate(values)]
        slopes = (exact(*nudged).imag / 1e-30 * weights).sum(-1)  # A complex-step derivative.
        allowed = 10 * tolerance * np.linalg.norm(gradient, axis=-1) + 1e-6
        assert np.all(np.abs((gradient * direction).sum(-1) - slopes) <= allowed)


@every_operation
@on_every_route
@pytest.mark.parametrize(
    ("shape", "kind"), [((3, 7, 200), "bfloat16"), ((2, 4224), "float32")], ids=str
)
def test_result_and_gradient(name, backend, tier, shape, kind):
    check(name, backend, tier, shape, kind)


@every_operation
@on_fast_routes
@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((81,), "float32"),
        ((3001, 512), "float32"),
        ((777, 1536), "bfloat16"),
        ((9, 16_384), "bfloat16"),
    ],
    ids=str,
)
def test_other_shapes(name, backend, tier, shape, kind):
    check(name, backend, tier, shape, kind)


@every_operation
@pytest.mark.parametrize(("backend", "tier"), ROUTES[:5:2])
def test_rows_too_wide_for_the_chip(name, backend, tier):
    check(name, backend, tier, (1, 50_257), "float32")


@on_every_route
def test_softmax_of_large_and_masked_entries(backend, tier):
    rows = [[3e38, 3e38, -3e38], [1e4, 1e4 - 1, -np.inf], [-np.inf, -1e4, -np.inf], [-np.inf] * 3]
    expected = [[0.5, 0.5, 0], [*softmax(np.array([1.0, 0.0])), 0], [0, 1, 0], [0, 0, 0]]
    with context_of(backend):
        function = routed(pk.softmax, "softmax", backend, tier)
        result, pull_back = jax.vjp(function, stored(rows, "float32")[0])
        (gradient,) = pull_back(jnp.arange(12.0).reshape(4, 3))
    np.testing.assert_allclose(result, expected, rtol=1e-6)
    chex.assert_tree_all_finite(gradient)
    assert not np.asarray(gradient)[np.isinf(rows)].any()


@on_fast_routes
def test_swiglu_of_large_gates(backend, tier):
    function = routed(pk.swiglu, "swiglu", backend, tier)
    result, pull_back = jax.vjp(function, jnp.array([-1e4, 1e4, 3.0, 3.0]))
    np.testing.assert_array_equal(result, [0, 3e4])
    np.testing.assert_array_equal(pull_back(jnp.ones(2))[0], [0, 3, 0, 1e4])


@every_operation
@on_fast_routes
def test_vmap_and_empty_batches(name, backend, tier):
    function = routed(OPERATIONS[name][0], name, backend, tier)
    args, values = inputs(name, (3, 5, 128), "float32")
    assert error(jax.vmap(function)(*args), OPERATIONS[name][1](*values)) <= 2e-6
    chex.assert_shape(function(*(x[:0] for x in args)), (0, 5, 128))
    chex.assert_shape(function(*(x[..., :0] for x in args)), (3, 5, 0))


@pytest.mark.lowering
@every_operation
@pytest.mark.parametrize("tier", Tier)
@pytest.mark.parametrize("implementation", ["mosaic_gpu", "mosaic_tpu"])
def test_each_tier_lowers_to_its_own_kernels(name, tier, implementation):
    function = functools.partial(OPERATIONS[name][0], tier=tier, implementation=implementation)
    args, _ = inputs(name, (70, 4224), "bfloat16")
    lower = kernels if implementation == "mosaic_gpu" else tpu_kernels
    names = lower(jax.value_and_grad(lambda *args: function(*args).sum()), *args)
    assert sorted(names) == [
        f"flyte_{name}_{part}{tier.name.lower()}" for part in ("backward_", "")
    ]


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("width", "kernel"), [(512, "flyte_softmax_l"), (50_257, "flyte_softmax_h")]
)
def test_the_default_is_the_l_tier_where_rows_fit(width, kernel):
    with as_if_on():
        assert kernels(pk.softmax, jnp.ones((4, width))) == [kernel]


@pytest.mark.lowering
def test_on_a_mesh_the_kernels_run_inside_shard_map():
    def loss(x):
        return jax.lax.psum(pk.residual_rms_norm(x, jnp.ones(x.shape)).sum(), "d")

    with as_if_on(d=4):
        x = jax.eval_shape(lambda: jnp.ones((64, 256), out_sharding=P("d")))
        assert len(kernels(jax.value_and_grad(jax.shard_map(loss, out_specs=P())), x)) == 2
        assert not kernels(pk.softmax, x)
        with pytest.raises(ValueError, match="inside shard_map"):
            kernels(functools.partial(pk.softmax, implementation="mosaic_gpu"), x)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pk.softmax(x.astype(int)), "int32.*bfloat16 or float32"),
        (lambda x: pk.softmax(x[0, 0]), "scalar"),
        (lambda x: pk.softmax(x, tier="L"), "tier='L'.*Tier.L"),
        (lambda x: pk.softmax(x, implementation="triton"), "'triton'.*mosaic_gpu"),
        (lambda x: pk.softmax(x, implementation="mosaic_gpu"), "'mosaic_gpu' cannot run here"),
        (lambda x: pk.softmax(x, implementation="mosaic_tpu"), "need a TPU"),
        (lambda x: pk.softmax(jnp.tile(x, 9999), tier=Tier.L), "49,995 columns.*Tier.H"),
        (lambda x: pk.swiglu(x), r"\(2, 5\).*odd"),
        (lambda x: pk.residual_rms_norm(x, x[0]), r"\[2, 5\].*\[5\].*Broadcast"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(jax.device_put(np.ones((2, 5), np.float32), jax.devices("cpu")[0]))
