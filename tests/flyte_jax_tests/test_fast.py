"""What `precision="fast"` picks, and that its schemes serve all that `matmul` does."""

import contextlib
import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import flyte_jax as fj
from pallas_kernels import hardware
from pallas_kernels.gemm import schemes, xla
from tests.flyte_jax_tests.test_choice import typed
from tests.products import GPU, as_if_on, error, kernels, operand, tensor_core_passes_on_cpu

A100, T4, RTX = "NVIDIA A100-SXM4-80GB", "Tesla T4", "NVIDIA GeForce RTX 4090"
TWO, THREE = "two float16 passes", "three bfloat16 passes"
TWO_PASS_KERNELS = ["flyte_scaled_pack", "flyte_gemm_pack_a_pack_b"]

fast = functools.partial(fj.matmul, precision="fast")


def explained(m, k, n, a="flyte24", b="flyte24", precision="fast", **options):
    return fj.explain(typed(m, k, kind=a), typed(k, n, kind=b), precision=precision, **options)


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("product", "scheme"),
    [
        ((2048, 2048, 2048), TWO),
        ((8192, 8192, 8192, "float32", "float32"), TWO),
        ((1024, 8192, 8192, "float32"), TWO),
        ((4096, 4096, 4096, "float16", "float32"), TWO),
        ((4097, 4097, 4097), TWO),
        ((512, 8192, 8192, "float32"), THREE),
        ((16, 8192, 8192), THREE),
        ((1024, 1024, 1024), THREE),
        ((1000, 1000, 1000), THREE),
        ((4096, 4096, 4096, "float16"), TWO),
        ((4096, 4096, 4096, "bfloat16"), "two bfloat16 passes"),
        ((4096, 4096, 4096, "flyte16", "flyte16"), "one bfloat16 pass"),
        ((8192, 8192, 8192, "flyte40", "flyte40"), "9 int8 passes"),
        ((8192, 8192, 8192, "float64", "float64"), "13 int8 passes"),
        ((512, 512, 512, "flyte40", "flyte40"), "float64 arithmetic"),
        ((16_384, 16_384, 1, "flyte40", "float64"), "float64 arithmetic"),
    ],
    ids=str,
)
def test_hopper_takes_fewer_passes_only_where_they_pay(x64, product, scheme):
    with as_if_on():
        chosen, high = explained(*product), explained(*product, precision="high")
    assert chosen.scheme == scheme
    assert scheme in chosen.reason
    # With a float16 and no float32, the bound is the narrow one, and so it runs what "high" does.
    is_high = product[3:] == ("float16",) or not (scheme == TWO or "int8" in scheme)
    assert not is_high or (chosen.scheme, chosen.config) == (high.scheme, high.config)
    assert bool(chosen.fallback) == (is_high and scheme == TWO)
    assert is_high or "times as long in" in chosen.reason


@pytest.mark.parametrize(
    ("device", "kind", "size", "scheme"),
    [
        (A100, "float32", 8192, TWO),
        (T4, "float32", 8192, "float32 arithmetic"),
        (A100, "flyte48", 8192, "11 int8 passes"),
        (A100, "flyte48", 1024, "float64 arithmetic"),
        (RTX, "flyte48", 1024, "11 int8 passes"),
        ("Tesla V100-SXM2-16GB", "flyte48", 8192, "float64 arithmetic"),
        ("TPU v5p", "float32", 8192, THREE),
    ],
)
def test_other_devices_choose_in_xla(x64, device, kind, size, scheme):
    with as_if_on(device):
        chosen = explained(size, size, size, kind, kind)
    assert (chosen.implementation, chosen.scheme) == ("xla", scheme)


def test_on_a_cpu_it_is_high():
    with jax.default_device(jax.devices("cpu")[0]):
        (a, _), (b, _) = operand((40, 300)), operand((300, 40), "float32")
        assert explained(8192, 8192, 8192).scheme == "float32 arithmetic"
        np.testing.assert_array_equal(fast(a, b), fj.matmul(a, b))


@pytest.mark.lowering
def test_what_is_named_decides_the_scheme():
    size = 4096, 4096, 4096
    with as_if_on():
        config = explained(*size).config
        assert explained(*size, config=config).scheme == TWO
        assert explained(*size, strategy="kern_a_pack_b").scheme == THREE
        assert explained(*size, precision="high", config=config).fallback == THREE
        assert explained(*size, precision="high", strategy="pack_a_pack_b").scheme == THREE
        with pytest.raises(ValueError, match="does not fit"):
            explained(*size, precision="highest", config=config)


@pytest.mark.slow
@pytest.mark.lowering
def test_derivatives_and_shards_run_two_passes():
    x, w = typed(8192, 4096, kind="float32"), typed(4096, 4096)
    with as_if_on():
        gradients = fj.grad(lambda x, w: jnp.sum(fast(x, w) ** 2), argnums=(0, 1))
        assert kernels(gradients, x, w) == TWO_PASS_KERNELS * 3
    with as_if_on(d=2):
        assert kernels(lambda x, w: fast(jax.reshard(x, P("d")), w), x, w) == TWO_PASS_KERNELS


@contextlib.contextmanager
def fewest_passes(backend):
    """Has small products take the scheme of large ones, on Hopper or in XLA on this machine."""
    taken = []

    def last(call, device):
        taken.append(schemes.within_contract(call.problem, "fast", hardware.H100)[-1])
        return taken[-1]

    if backend == "gpu":
        scaled_first = mock.Mock(side_effect=lambda plan, _: 2 - (plan.scheme.name == TWO))
        with mock.patch("pallas_kernels.gemm.hopper.backend.estimate", scaled_first):
            yield functools.partial(fast, strategy="pack_a_pack_b")
        assert any(call.args[0].scheme.name == TWO for call in scaled_first.call_args_list)
    else:
        with tensor_core_passes_on_cpu(), mock.patch.object(xla, "_fastest_scheme", last):
            yield functools.partial(fast, implementation="xla")
        assert {scheme.name.split()[1] for scheme in taken} in ({"float16"}, {"int8"})


ROUTES = [
    ("xla", "flyte24", 1e-5),
    ("xla", "flyte40", 2.0**-29),
    pytest.param("gpu", "flyte24", 1e-5, marks=GPU.marks),
]


@pytest.mark.parametrize(("backend", "kind", "epsilon"), ROUTES)
def test_batches_vmap_and_derivatives(x64, backend, kind, epsilon):
    plain = "float32" if kind == "flyte24" else "float64"
    (a, x), (b, y) = operand((3, 40, 72), plain), operand((2, 1, 56, 72), kind)
    g, cotangent = operand((2, 3, 40, 56), plain)
    with fewest_passes(backend) as matmul:

        def loss(a, b):
            product = jax.vmap(lambda b: matmul(a, b.mT))(b)
            return jnp.vdot(product, g), product

        (by_a, by_b), product = jax.jit(fj.grad(loss, (0, 1), has_aux=True))(a, b)
    assert error(product, x @ y.mT) <= epsilon
    assert error(by_a, (cotangent @ y).sum(0)) <= epsilon
    assert error(by_b, (cotangent.mT @ x).sum(1, keepdims=True)) <= epsilon


@pytest.mark.parametrize(
    ("axis_type", "kind", "epsilon"),
    [(AxisType.Auto, "flyte24", 5e-6), (AxisType.Explicit, "flyte40", 2.0**-29)],
)
def test_rows_and_k_divided_between_devices(x64, axis_type, kind, epsilon):
    mesh = jax.make_mesh((2, 2), ("d", "t"), (axis_type,) * 2, devices=jax.devices("cpu"))
    (a, x), (b, y) = operand((64, 256), kind), operand((256, 32), kind)
    a, b = jax.device_put((a, b), (NamedSharding(mesh, P("d", "t")), NamedSharding(mesh, P("t"))))
    with fewest_passes("xla") as matmul:
        assert error(jax.jit(matmul)(a, b), x @ y) <= epsilon


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["flyte24", "float32"])
def test_two_passes_run_with_four_bytes_for_each_value(kind):
    (a, x), (b, y) = operand((2048, 4096), kind), operand((4096, 2048), kind)
    assert kernels(fast, a, b) == TWO_PASS_KERNELS
    compiled = jax.jit(fast).lower(a, b).compile()
    assert compiled.memory_analysis().temp_size_in_bytes <= 4.01 * (a.size + b.size)
    assert error(compiled(a, b)[:64], x[:64] @ y) <= (5e-6 if kind == "flyte24" else 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["flyte24", "float32"])
def test_large_products_keep_the_contract_of_high_in_xla(kind):
    """Here the cross terms skip the flushes, and cuBLAS does not split K."""
    (a, x), (b, y) = (operand(shape, kind, positive=True) for shape in [(2048, 4096), (4096, 2048)])
    result = fj.matmul(a, b, implementation="xla")
    assert error(result[:64], x[:64] @ y) <= (5e-6 if kind == "flyte24" else 1e-5)
