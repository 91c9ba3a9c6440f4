"""Complex products: their contract, derivatives, batches and shards, and what `lift` sends."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import flyte_jax as fj
from tests import hard_data
from tests.flyte_jax_tests.test_choice import typed
from tests.products import (
    GPU,
    INTERPRETER,
    as_if_on,
    context_of,
    cuda_text,
    guarded_first,
    implementation_of,
    kernels_in,
    operand,
)

GAUSS = pytest.param("gauss", marks=pytest.mark.gpu)

at_each_precision = pytest.mark.parametrize("precision", list(hard_data.RANDOM))


@contextlib.contextmanager
def running(backend, precision="high"):
    """Yields `matmul` on a back end. Small products take four real ones, but for "gauss"."""
    name = "gpu" if backend == "gauss" else backend
    options = {"precision": precision, "implementation": implementation_of(name)}
    with context_of(name), guarded_first() if backend == "gauss" else contextlib.nullcontext():
        if name == "gpu":
            z, count = typed(64, 64, kind="complex64"), "three" if backend == "gauss" else "four"
            assert f"{count} real products" in fj.explain(z, z, **options).reason
        yield functools.partial(fj.matmul, **options)


def draw(shape, kind="complex64", seed=0):
    if not kind.startswith("complex"):
        return operand(shape, kind, seed)
    real, imaginary = np.random.default_rng([seed, *shape]).standard_normal((2, *shape))
    return as_stored(real + 1j * imaginary, kind)


def as_stored(z, kind="complex64"):
    return jnp.asarray(z.astype(kind)), z.astype(kind).astype(np.complex128)


def error(result, exact):
    assert result.shape == exact.shape
    return np.linalg.norm(np.asarray(result, np.complex128) - exact) / np.linalg.norm(exact)


@pytest.mark.parametrize("backend", ["xla", GPU, GAUSS])
@at_each_precision
@pytest.mark.parametrize(
    "kinds",
    [("complex64", "complex64"), ("complex64", "flyte24"), ("float32", "complex64")],
    ids="@".join,
)
def test_the_error_on_random_data(backend, precision, kinds):
    (a, x), (b, y) = draw((2, 45, 1001), kinds[0]), draw((1001, 70), kinds[1], seed=1)
    with running(backend, precision) as matmul:
        result = matmul(a, b)
    assert result.dtype == jnp.complex64
    assert error(result, x @ y) <= 2 * hard_data.RANDOM[precision]


@pytest.mark.parametrize("backend", [INTERPRETER])
def test_three_and_four_real_products_in_the_interpreter(backend):
    (a, x), (b, y) = draw((16, 64)), draw((64, 16), seed=1)
    for context in contextlib.nullcontext(), guarded_first():
        with running(backend) as matmul, context:
            assert error(matmul(a, b), x @ y) <= 2e-5


@pytest.mark.parametrize("backend", ["xla", GPU, GAUSS])
@at_each_precision
def test_each_output_is_bounded_on_any_data(backend, precision):
    makes = [make for make in hard_data.ALL if make is not hard_data.not_finite]
    with running(backend, precision) as matmul:
        multiply = jax.jit(matmul)
        for make in makes:
            if make is hard_data.top_of_the_range and precision != "highest":
                continue
            real, imaginary = (hard_data.draw(make, 40, 600, 24, seed) for seed in (0, 1))
            (a, x), (b, y) = (as_stored(p + 1j * q) for p, q in zip(real, imaginary, strict=True))
            distance = np.abs(np.asarray(multiply(a, b)) - x @ y)
            assert np.all(distance <= 4 * hard_data.bound(precision, x, y)), make


@pytest.mark.parametrize("backend", ["xla", GPU, GAUSS])
@at_each_precision
def test_real_operands_give_a_real_result(backend, precision):
    (a, x), (b, y) = (as_stored(draw(shape)[1].real) for shape in [(40, 600), (600, 24)])
    with running(backend, precision) as matmul:
        result = matmul(a, b)
    assert not np.asarray(result).imag.any()
    assert error(result, x @ y) <= 2 * hard_data.RANDOM[precision]


@pytest.mark.parametrize("backend", ["xla", GAUSS])
@pytest.mark.parametrize("kind", ["complex64", "flyte24"])
def test_vmap_and_derivatives_are_jaxs(backend, kind):
    (a, x), (b, y) = draw((3, 40, 72)), draw((56, 72), kind)
    g, cotangent = draw((3, 40, 56))
    with running(backend) as matmul:

        def loss(a, b):
            return jnp.sum(jax.vmap(lambda a: matmul(a.conj(), b.T))(a) * g).real

        by_a, by_b = jax.jit(fj.grad(loss, (0, 1)))(a, b)
        _, tangent = jax.jvp(lambda a: matmul(a, b.T), (a,), (1j * a,))
    to_b = (cotangent.mT @ x.conj()).sum(0)
    assert error(by_a, (cotangent @ y).conj()) <= 2e-5
    assert error(by_b, to_b if kind == "complex64" else to_b.real) <= 2e-5
    assert by_b.dtype == (jnp.complex64 if kind == "complex64" else jnp.float32)
    assert error(tangent, 1j * x @ y.T) <= 2e-5


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("kind", ["complex64", "flyte24"])
def test_rows_and_k_divided_between_devices(axis_type, kind):
    mesh = jax.make_mesh((2, 2), ("d", "t"), (axis_type,) * 2, devices=jax.devices("cpu"))
    (a, x), (b, y) = draw((64, 256)), draw((256, 32), kind)
    a, b = jax.device_put((a, b), (NamedSharding(mesh, P("d", "t")), NamedSharding(mesh, P("t"))))
    assert error(jax.jit(fj.matmul)(a, b), x @ y) <= 2e-5


@pytest.mark.parametrize(
    "kinds", [("complex128", "complex64"), ("complex64", "flyte48"), ("float32", "complex128")]
)
def test_complex128_follows_float64(x64, kinds):
    (a, x), (b, y) = draw((40, 300), kinds[0]), draw((300, 40), kinds[1])
    result = fj.matmul(a, b)
    assert result.dtype == jnp.complex128
    assert error(result, x @ y) <= 2e-13


def test_empty_and_vector_shapes():
    for a_shape, b_shape in [((40,), (40,)), ((9, 40), (40,)), ((4, 0), (0, 3)), ((0, 4), (4, 3))]:
        for kind in "complex64", "flyte24":
            (a, x), (b, y) = draw(a_shape), draw(b_shape, kind)
            expected = np.complex64(x @ y)
            np.testing.assert_allclose(fj.matmul(a, b), expected, atol=1e-4, strict=True)


def test_a_real_result_is_refused():
    z, _ = draw((4, 4))
    with pytest.raises(TypeError, match=r"out_dtype=float32 for a complex product.*\.real"):
        fj.matmul(z, z, out_dtype=jnp.float32)


@pytest.mark.parametrize("backend", ["xla", GPU])
def test_lift_and_einsum_multiply_complex_numbers(backend):
    (a, x), (b, y) = draw((3, 40, 72)), draw((56, 72))

    def function(a, b):
        return jnp.einsum("bij,kj->kbi", a, b.conj(), precision="highest")

    exact = np.einsum("bij,kj->kbi", x, y.conj())
    assert [product.precision for product in fj.explain_lift(function, a, b).products] == [
        "highest"
    ]
    assert error(jax.jit(fj.lift(function))(a, b), exact) <= 2e-6
    assert error(fj.einsum("bij,kj->kbi", a, b.conj()), exact) <= 2e-5


@pytest.mark.lowering
def test_a_lifted_adjoint_is_read_as_it_is_stored():
    z = typed(4096, 4096, kind="complex64")
    function = fj.lift(lambda a, b: jnp.matmul(a.conj().T, b, precision="highest"))
    with as_if_on():
        text = cuda_text(function, z, z)
    assert kernels_in(text).count("flyte_scaled_pack") == 1
    assert not re.findall(r"stablehlo\.transpose", text.split("flyte_scaled_pack")[0])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrap", [lambda f: f, fj.lift], ids=["plain", "lifted"])
def test_the_gradient_of_a_bfloat16_operand_is_the_real_part(wrap):
    (z, x), (w, _), (g, cotangent) = draw((4, 20)), draw((20, 4), "bfloat16"), draw((4, 4))
    gradient = wrap(jax.grad(lambda w, z: jnp.sum(fj.matmul(z, w) * g).real))(w, z)
    assert gradient.dtype == jnp.bfloat16
    assert error(gradient.astype(jnp.float32), (x.T @ cotangent).real) <= 2**-8


@pytest.mark.lowering
def test_a_complex_derivative_takes_the_default_if_the_named_kernel_is_real():
    def loss(w, z):
        return jnp.abs(fj.matmul(z, w, implementation="mosaic_gpu_mma")).sum()

    w, z = typed(64, 512, kind="float32"), typed(64, 64, kind="complex64")
    with as_if_on():
        assert kernels_in(cuda_text(jax.grad(loss), w, z)) == ["flyte_gemm_mma"]


def test_lift_leaves_a_product_that_drops_its_imaginary_part():
    z, _ = draw((4, 4))
    real_dot = functools.partial(jax.lax.dot, preferred_element_type=jnp.float32)
    (product,) = fj.explain_lift(real_dot, z, z).products
    assert product.precision is None
