"""Where `lift` takes a blocked factorisation, and what it reports."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import flyte_jax as fj
from pallas_kernels.hardware import H100
from tests.flyte_jax_tests.lifting import primitives
from tests.products import as_if_on, kernels

pytestmark = pytest.mark.lowering


def square(n, dtype=jnp.float32):
    return jax.ShapeDtypeStruct((n, n), dtype)


@pytest.mark.parametrize("function", [jnp.linalg.cholesky, lax.linalg.lu])
def test_a_large_factorisation_has_a_few_kernels_whatever_its_size(function):
    with as_if_on():
        names = kernels(fj.lift(function), square(30_000))
    assert set(names) == {"flyte_gemm_subtract"}
    assert len(names) <= 5
    report = fj.explain_lift(function, square(30_000), device=H100.name)
    assert report.kernel_share == 1
    assert report.products[0].scheme == "three float16 passes"


@pytest.mark.parametrize(
    ("a", "device", "reason"),
    [
        (square(512), H100.name, "or more"),
        (square(16_384, jnp.complex64), H100.name, "only float32"),
        (square(16_384), "NVIDIA A100", "Hopper"),
        (square(16_384), "cpu", "Hopper"),
    ],
)
def test_elsewhere_the_equation_stays(a, device, reason):
    (left,) = fj.explain_lift(jnp.linalg.cholesky, a, device=device).others
    assert left.name == "cholesky"
    assert reason in left.reason


def test_a_solve_for_one_vector_stays_beside_its_blocked_factorisation():
    b = jax.ShapeDtypeStruct((16_384,), jnp.float32)
    with as_if_on():
        names = primitives(fj.lift(jnp.linalg.solve), square(16_384), b)
    assert names.count("flyte_blocked") == 1
    assert "triangular_solve" in names


def test_a_matrix_on_several_devices_stays():
    with as_if_on(x=2):
        assert "cholesky" in primitives(fj.lift(jnp.linalg.cholesky), square(16_384))


@pytest.mark.parametrize(
    "function",
    [
        jnp.linalg.cholesky,
        lambda x: jnp.dot(x, x.T, precision="highest"),
        lambda x: (y := x.astype(jnp.bfloat16)) @ y.T,
    ],
)
def test_with_a_symbolic_shape_the_equation_stays(function):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, n"), jnp.float32)
    exported, a = jax.export.export(jax.jit(fj.lift(function)))(x), jnp.eye(3) + 1
    assert jnp.allclose(exported.call(a), function(a))
