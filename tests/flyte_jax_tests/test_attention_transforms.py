"""Attention under JAX's transformations, in Flax's layers, and lifted.

Without a GPU, these are traced for an H100, so the primitive's own rules run, and its twin
computes.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import flyte_jax as fj
from pallas_kernels import hardware
from pallas_kernels.hardware import H100
from tests.flyte_jax_tests.attending import inputs, ran_kernels
from tests.flyte_jax_tests.lifting import assert_close, floats
from tests.nnx import import_nnx
from tests.products import kernels, posing_as

pytestmark = pytest.mark.lowering


@pytest.fixture(params=["traced for a GPU", pytest.param("gpu", marks=pytest.mark.gpu)])
def on_hopper(request):
    with posing_as(hardware.H100):
        yield


def theirs(q, k, v, bias):
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        return jax.nn.dot_product_attention(q, k, v, bias, is_causal=True)


def ours(q, k, v, bias):
    return fj.dot_product_attention(q, k, v, bias, is_causal=True)


def loss_of(attend):
    return lambda *args: jnp.sum(jnp.sin(attend(*args)))


ALL = 0, 1, 2, 3
TRANSFORMS = {
    "remat": lambda f: jax.grad(loss_of(jax.checkpoint(f)), ALL),
    "jvp": lambda f: lambda *x: jax.jvp(f, x, x[1::-1] + x[2:]),
    "hessian times a vector": lambda f: lambda *x: jax.jvp(jax.grad(loss_of(f), ALL), x, x)[1],
    "grad of grad": lambda f: jax.grad(loss_of(jax.grad(loss_of(f), 1)), ALL),
    "vmap of grad": lambda f: mapped(jax.grad(loss_of(f), ALL)),
    "grad of vmap": lambda f: jax.grad(loss_of(mapped(f)), ALL),
    "vmap of jvp": lambda f: mapped(lambda *x: jax.jvp(f, x, x)[1]),
}


def mapped(f):
    return lambda q, *rest: jax.vmap(f, (1, None, None, None))(jnp.stack([q, -q, 2 * q], 1), *rest)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transformations(on_hopper, name):
    args = *next(inputs(queries=64, keys=64)).values(), floats(1, 2, 64, 64)
    function = jax.jit(TRANSFORMS[name](ours))
    assert ran_kernels(function, *args)
    assert_close(function(*args), jax.jit(TRANSFORMS[name](theirs))(*args), 1e-4)


def test_reverse_mode_runs_all_three_kernels():
    args = *next(inputs()).values(), None
    with posing_as(hardware.H100):
        names = kernels(jax.grad(loss_of(ours), (0, 1, 2)), *args)
    assert sorted(names) == [f"flyte_attention_{x}" for x in ("by_keys", "by_queries", "forward")]


def test_shard_map(on_hopper):
    args = *next(inputs(queries=64, keys=64)).values(), floats(1, 2, 64, 64)
    mesh = jax.make_mesh((min(2, jax.device_count()),), ("x",), (AxisType.Auto,))
    specs = (jax.P("x"),) * 3 + (jax.P(),)
    sharded = jax.shard_map(ours, mesh=mesh, in_specs=specs, out_specs=jax.P("x"))
    gradient = jax.jit(jax.grad(loss_of(sharded), ALL))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hardware, "target", lambda *_: hardware.H100)
        assert ran_kernels(gradient, *args)
        assert_close(gradient(*args), jax.grad(loss_of(theirs), ALL)(*args), 1e-4)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_on_a_mesh_the_compiler_divides_the_twin(axis_type):
    args = *next(inputs(queries=300, heads=4)).values(), None
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2, devices=jax.devices("cpu"))
    expected = jax.device_get(jax.grad(loss_of(theirs), (0, 1))(*args))
    with jax.set_mesh(mesh):
        placed = jax.device_put(args, jax.P("x", None, "y"))
        assert_close(jax.jit(jax.grad(loss_of(ours), (0, 1)))(*placed), expected, 1e-4)


def test_lift_hands_a_flyte_cache_to_the_kernel(on_hopper):
    arrays, _ = inputs(kinds=("flyte24",) * 2)
    args = *arrays.values(), None
    assert_close(jax.jit(fj.lift(ours))(*args), theirs(*fj.decode_tree(args)), 1e-4)
    report = fj.explain_lift(ours, *args)
    assert report.kernel_share == 1
    assert [(w.products, w.decoded) for w in report.weights] == [(1, ())] * 2
    gradient = fj.lift(jax.grad(loss_of(ours), (0, 1)))
    assert_close(
        jax.jit(gradient)(*args), jax.grad(loss_of(theirs), (0, 1))(*fj.decode_tree(args)), 1e-4
    )


def test_in_linen(on_hopper):
    x = floats(2, 3, 70, 64)
    mask, layer = (
        nn.make_causal_mask(x[..., 0]),
        functools.partial(nn.MultiHeadAttention, 2, precision="highest"),
    )
    with jax.numpy_rank_promotion("allow"):
        params = layer().init(jax.random.key(0), x)
        fused = layer(attention_fn=fj.dot_product_attention)
        assert_close(fused.apply(params, x, mask=mask), layer().apply(params, x, mask=mask))
        assert ran_kernels(fused.clone(precision=None).apply, params, x)
        dropping = fused.clone(dropout_rate=0.1)
        with pytest.raises(ValueError, match="dropout_rate"):
            dropping.apply(params, x, deterministic=False, rngs={"dropout": jax.random.key(0)})


def test_in_nnx(on_hopper):
    nnx, x = import_nnx(), floats(2, 70, 64)

    def run(**options):
        layer = nnx.MultiHeadAttention(2, 64, decode=False, rngs=nnx.Rngs(0), **options)
        return layer(x, mask=nnx.make_causal_mask(x[..., 0]))

    with jax.numpy_rank_promotion("allow"):
        assert_close(
            run(attention_fn=fj.dot_product_attention),
            run(),
            3e-3 if jax.default_backend() == "gpu" else 1e-5,
        )


@pytest.mark.lowering
@pytest.mark.parametrize(("device", "share"), [(H100.name, 1), ("NVIDIA A100", 0), ("cpu", 0)])
def test_explain_lift_answers_for_a_card_that_is_not_here(device, share):
    x = jax.ShapeDtypeStruct((2, 300, 2, 32), jnp.float32)
    assert fj.explain_lift(fj.dot_product_attention, x, x, x, device=device).kernel_share == share
