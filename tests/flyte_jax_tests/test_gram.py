"""Under `lift`, the product of an array with its own transpose."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import flyte_jax as fj
from flyte_jax._product import gram
from pallas_kernels.gemm import schemes, xla
from pallas_kernels.gemm.config import Config
from pallas_kernels.gemm.hopper.schedule import Schedule
from pallas_kernels.gemm.problem import Matrix, Problem
from pallas_kernels.hardware import H100
from tests.flyte_jax_tests.lifting import assert_close, equations, floats, on_decoded
from tests.products import GPU, INTERPRETER, as_if_on, context_of, error, on_hopper, operand


def is_gram(function, *args):
    return all("Gram" in x.reason for x in fj.explain_lift(function, *args).products)


def assert_hermitian(x):
    np.testing.assert_array_equal(x, np.conj(np.swapaxes(x, -1, -2)))


FORMS = {
    "x @ x.T": lambda x: x @ x.mT,
    "x.T @ x": lambda x: x.mT @ x,
    "over two axes": lambda x: jnp.einsum("bki,bkj->ij", x, x),
    "with two free axes": lambda x: jnp.tensordot(x, x, (1, 1)).reshape(40, 40),
    "under vmap": lambda x: jax.vmap(lambda y: jnp.dot(y, y.T), 1)(x),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("kind", ["float32", "flyte24"])
def test_it_is_exactly_symmetric(form, kind):
    x, function = operand((2, 33, 20), kind)[0], FORMS[form]
    assert is_gram(function, x)
    assert_hermitian(result := jax.jit(fj.lift(function))(x))
    assert_close(result, on_decoded(function, x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[0] @ x[1].T,
        lambda x: x @ x,
        lambda x: jnp.einsum("ikl,jlk->ij", x, x),
        lambda x: jnp.einsum("abk,cdk->abcd", x, x.transpose(1, 0, 2)),
    ],
)
def test_other_products_of_an_array_with_itself_are_not_taken_for_one(function):
    x = floats(6, 6, 6)
    assert not is_gram(function, x)
    assert_close(fj.lift(function)(x), on_decoded(function, x))


@pytest.mark.parametrize(
    ("kind", "tolerance"), [("float64", 1e-15), ("bfloat16", 4e-3), ("float16", 5e-4)]
)
def test_xla_makes_little_more_than_half_of_it(x64, kind, tolerance):
    x, values = operand((101, 40), kind)
    jax.clear_caches()
    with mock.patch.object(xla, "_is_worth_skipping", lambda _, __, quarter: quarter.m > 10):
        lifted = jax.jit(fj.lift(lambda x: x @ x.T))
        (product,) = (e for e in equations(lifted, x) if e.primitive.name == "flyte_matmul")
        result = lifted(x)
    jax.clear_caches()
    dots = equations(jax.extend.core.jaxpr_as_fun(product.params["program"]), x, x)
    conds = [
        e for e in dots if e.primitive.name == "cond" and len(e.invars) > 2
    ]  # Of two operands.
    made = sum(e.outvars[0].aval.size for e in conds)
    assert 0.5 < made / 101**2 < 0.6
    assert result.dtype == kind
    assert error(result, values @ values.T) < tolerance
    assert_hermitian(result)


@pytest.mark.parametrize("shortest", [1, 1024], ids=["by parts", "whole"])
@pytest.mark.parametrize(
    "function", [lambda z: z @ z.conj().T, lambda z: z.T.conj() @ z, lambda z: z @ z.T]
)
def test_complex_forms(function, shortest):
    z = jax.lax.complex(floats(30, 24), floats(30, 24, seed=2))
    jax.clear_caches()
    with mock.patch.object(gram, "_SHORTEST", shortest):
        result = np.asarray(jax.jit(fj.lift(function))(z))
    exact = function(np.asarray(z, np.complex128))
    assert np.linalg.norm(result - exact) < 1e-6 * np.linalg.norm(exact)
    mirrored = result.T if np.allclose(exact, exact.T) else result.T.conj()
    np.testing.assert_array_equal(result, mirrored)


def test_derivatives_and_vmap_from_outside():
    x, weights = floats(3, 20, 24), floats(20, 20, seed=2)

    def loss(x):
        return jnp.sum(weights * jnp.sin(x @ x.T))

    expected = on_decoded(jax.vmap(jax.grad(loss)), x)
    assert_close(jax.jit(jax.vmap(jax.grad(fj.lift(loss))))(x), expected, 1e-4)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [jax.P("x"), jax.P(None, "x")], ids=["rows", "k"])
def test_on_several_devices(axis_type, spec):
    mesh = jax.make_mesh((4,), ("x",), (axis_type,), devices=jax.devices("cpu"))
    x, values = operand((96, 64), "float32")
    out = jax.P("x") if axis_type == AxisType.Explicit else None
    square = fj.lift(lambda x: jnp.einsum("ik,jk->ij", x, x, out_sharding=out))
    jax.clear_caches()
    skips = mock.patch.object(xla, "_is_worth_skipping", lambda _, __, quarter: quarter.m > 10)
    with jax.set_mesh(mesh), skips:
        result = np.asarray(jax.jit(square)(jax.device_put(x, spec)))
    assert error(result, values @ values.T) < 1e-6
    assert_hermitian(result)


@pytest.mark.lowering
def test_on_hopper_it_packs_once_and_makes_half_of_the_tiles():
    x = jax.ShapeDtypeStruct((8192, 4096), jnp.float32)
    with as_if_on(), mock.patch.object(Schedule, "of", wraps=Schedule.of) as of:
        jax.make_jaxpr(fj.lift(lambda x: x @ x.T, "highest"))(x)
    schedule = Schedule.of(*next(c.args for c in of.call_args_list[::-1] if c.args[1].guard))
    assert schedule.packs_once
    assert schedule.tiling.tiles < 0.52 * np.prod(schedule.tiling.grid)


@pytest.mark.parametrize("backend", [GPU, INTERPRETER])
@pytest.mark.parametrize(
    ("scheme", "config", "rows"),
    [
        (schemes.ThreePasses, Config("pack_a_pack_b", 64, 128, 64, 2), 500),
        (schemes.OnePass, Config("pack_a_pack_b", 256, 64, 64, 2, swap=True), 520),
        (schemes.GuardedTwoPasses, Config("pack_a_pack_b", 128, 64, 64, 2, split_k=2), 300),
        (schemes.Bfloat16Passes, Config("kern_a_pack_b", 64, 128, 64, 2), 330),
    ],
)
def test_the_kernel_makes_the_whole_lower_triangle(backend, scheme, config, rows):
    x, values = operand((2, rows, 100), "float32")
    a = Matrix((x,))
    problem = dataclasses.replace(Problem.of(a, a.mT), is_gram=True)
    precisions = "highest", "high", "tensorfloat32"
    chosen = next(filter(None, (scheme.of(problem, p, H100) for p in precisions)))
    with context_of(backend):
        result = on_hopper(Schedule.of(problem, chosen, config), a, a.mT)
    tolerance = 5e-4 if scheme is schemes.OnePass else 1e-5
    assert error(np.tril(result), np.tril(values @ values.swapaxes(1, 2))) < tolerance


@pytest.mark.gpu
@pytest.mark.parametrize("is_refused", [False, True])
def test_a_large_one_at_highest(is_refused):
    x = operand((2100, 1500), "float32")[1]
    x = (x * np.logspace(0, -20 * is_refused, 1500)).astype(np.float32)
    function = jax.jit(lambda x: jnp.dot(x, x.T, precision="highest"))
    assert fj.explain_lift(function, jnp.asarray(x)).kernel_share == 1
    assert_hermitian(result := jax.jit(fj.lift(function))(x))
    assert error(result, x.astype(np.float64) @ x.T) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["float64", "flyte48"])
def test_a_large_one_in_float64_is_cublas_syrk(x64, kind):
    x, values = operand((2400, 3001), kind)
    function = jax.jit(fj.lift(lambda x: x.T @ x))
    assert "syrk" in function.lower(x).as_text()
    assert_hermitian(result := function(x))
    assert error(result, values.T @ values) < 1e-14


@pytest.mark.parametrize(
    ("dtype", "precision"), [("float16", "tensorfloat32"), ("float32", "high")]
)
def test_one_pass_serves_a_float16_result_only_of_float16_operands(dtype, precision):
    def square(x):
        return jnp.dot(x, x.T, preferred_element_type=jnp.float16)

    (product,) = fj.explain_lift(square, jax.ShapeDtypeStruct((8, 8), dtype)).products
    assert product.precision == precision
