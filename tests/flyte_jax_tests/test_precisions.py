"""Each precision keeps its contract on every back end, on data that is made to defeat the guard."""

import contextlib
import dataclasses
import functools
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flyte_jax as fj
from pallas_kernels import hardware
from pallas_kernels.gemm.guard import Guard
from pallas_kernels.gemm.hopper.backend import HOPPER
from pallas_kernels.gemm.problem import Matrix, Problem
from pallas_kernels.gemm.request import Call, Request
from tests import hard_data, oracle
from tests.flyte_jax_tests.test_choice import typed
from tests.products import (
    GPU,
    INTERPRETER,
    MMA,
    as_if_on,
    context_of,
    error,
    guarded_first,
    implementation_of,
    kernels,
    operand,
    stored,
)

PRECISIONS = list(hard_data.RANDOM)
GUARDED = {
    "tensorfloat32": "one float16 pass",
    "high": "two float16 passes",
    "highest": "three float16 passes",
}

at_each_precision = pytest.mark.parametrize("precision", PRECISIONS)


@contextlib.contextmanager
def guarding(backend, precision, is_off=False):
    """Yields Hopper's product by the guarded scheme. It also returns the guard's verdict."""
    verdicts, accepts = [], Guard.accepts
    device = dataclasses.replace(hardware.H100, cores=2 if backend == "interpreter" else 16)

    def spy(guard, *args):
        verdicts.append(accepts(guard, *args))
        return verdicts[-1] | is_off

    @jax.jit
    def multiply(a, b):
        a, b = (Matrix(tuple(jax.tree.leaves(x))) for x in (a, b))
        call = Call(Problem.of(a, b), Request(precision, "mosaic_gpu"))
        assert HOPPER.explain(call, device).scheme == GUARDED[precision]
        return HOPPER.run(call, device, a, b), verdicts.pop()

    with context_of(backend), guarded_first(), mock.patch.object(Guard, "accepts", spy):
        yield multiply


def run(multiply, make, shape, kinds=("float32", "float32")):
    """Returns what `multiply` makes of one kind of data, and the operands' stored values."""
    (a, x), (b, y) = map(stored, hard_data.draw(make, *shape), kinds)
    return multiply(a, b), x, y


def check_guarded(multiply, precision, makes, shape, kinds=("float32", "float32")):
    for make in makes:
        (result, accepted), x, y = run(multiply, make, shape, kinds)
        if not (make is hard_data.top_of_the_range and precision != "highest"):
            assert hard_data.is_within_bound(precision, oracle.widen(result), x, y), make
        assert make not in (hard_data.REFUSED if accepted else hard_data.ACCEPTED), make


@pytest.mark.gpu
@at_each_precision
@pytest.mark.parametrize(
    ("shape", "kinds"),
    [
        ((256, 2048, 512), ("float32", "float32")),
        ((256, 2048, 512), ("flyte24", "flyte24")),
        ((131, 1001, 277), ("float32", "flyte24")),
        ((40, 40_000, 72), ("flyte24", "float32")),
    ],
    ids=str,
)
def test_guarded_schemes_hold_on_any_data(precision, shape, kinds):
    with guarding("gpu", precision) as multiply:
        check_guarded(multiply, precision, hard_data.ALL, shape, kinds)


@pytest.mark.interpreter
@at_each_precision
def test_guarded_schemes_hold_in_the_interpreter(precision):
    makes = hard_data.late_outlier, hard_data.outlier_meets_zeros
    with guarding("interpreter", precision) as multiply:
        check_guarded(multiply, precision, makes, (16, 576, 16))


@pytest.mark.parametrize("backend", [GPU, INTERPRETER])
@at_each_precision
def test_with_the_guard_off_a_bound_breaks(backend, precision):
    with guarding(backend, precision, is_off=True) as multiply:
        (result, _), x, y = run(multiply, hard_data.outlier_meets_zeros, (16, 64, 16))
    assert not hard_data.is_within_bound(precision, oracle.widen(result), x, y)


@pytest.mark.gpu
@at_each_precision
@pytest.mark.parametrize("kind", ["float32", "flyte24"])
@pytest.mark.parametrize("k", [128, 4096, 65_536])
def test_guarded_schemes_keep_the_error_on_random_data(precision, kind, k):
    limit = 5e-6 if (precision, kind) == ("high", "flyte24") else hard_data.RANDOM[precision]
    with guarding("gpu", precision) as multiply:
        for positive in False, True:
            (a, x), (b, y) = (operand(s, kind, 0, positive) for s in [(128, k), (k, 256)])
            (result, accepted), again = multiply(a, b), multiply(a, b)[0]
            assert accepted
            assert error(result, x @ y) <= limit
            chex.assert_trees_all_equal(result, again)


@pytest.mark.gpu
@at_each_precision
@pytest.mark.parametrize("seed", range(2))
def test_random_spreads_on_the_gpu(precision, seed):
    def spread(rng, x, y):
        d = 2 ** (rng.uniform(0, 2.5) ** 3 * rng.standard_normal(len(y)).clip(-3, 3))
        return np.abs(x) * d, np.abs(y) / d[:, None] * (rng.random(y.shape) > rng.random() ** 3)

    verdicts = set()
    with guarding("gpu", precision) as multiply:
        for draw in range(40):
            x, y = hard_data.draw(spread, 128, 512 + 1536 * seed, 128, draw)
            (a, x), (b, y) = stored(x, "float32"), stored(y, "float32")
            result, accepted = multiply(a, b)
            assert hard_data.is_within_bound(precision, oracle.widen(result), x, y)
            verdicts.add(bool(accepted))
    assert verdicts == {False, True}


@pytest.mark.parametrize("backend", ["xla", "xla_passes", GPU, *MMA])
@at_each_precision
@pytest.mark.parametrize("kinds", [("float32", "float32"), ("bfloat16", "flyte24")], ids="@".join)
def test_unguarded_back_ends_hold_on_any_data(backend, precision, kinds):
    if backend.startswith("mma") and precision == "highest":
        pytest.skip("The mma kernel refuses it.")
    options = {"precision": precision, "implementation": implementation_of(backend)}
    with context_of(backend):
        multiply = jax.jit(functools.partial(fj.matmul, **options))
        for make in hard_data.ALL:
            if make is not hard_data.top_of_the_range or precision == "highest":
                result, x, y = run(multiply, make, (48, 1000, 40), kinds)
                assert hard_data.is_within_bound(precision, oracle.widen(result), x, y), make


@pytest.mark.parametrize("backend", ["xla", GPU, INTERPRETER])
@pytest.mark.parametrize("kind", ["flyte24", "float32"])
def test_a_one_hot_product_is_exact_at_highest(backend, kind):
    options = {"precision": "highest", "implementation": implementation_of(backend)}
    with context_of(backend):
        multiply = functools.partial(fj.matmul, **options)
        result, x, y = run(multiply, hard_data.one_hot, (16, 64, 16), ("float32", kind))
    np.testing.assert_array_equal(result, x @ y)


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("precision", "size", "kind", "scheme", "fallback"),
    [
        ("tensorfloat32", 8192, "float32", "one float16 pass", "one TF32 pass"),
        ("high", 8192, "float32", "two float16 passes", "three bfloat16 passes"),
        ("highest", 8192, "float32", "three float16 passes", "six bfloat16 passes"),
        ("highest", 8192, "flyte24", "three float16 passes", "four bfloat16 passes"),
        ("fast", 8192, "float32", "two float16 passes", ""),
        ("tensorfloat32", 256, "float32", "one TF32 pass", ""),
        ("high", 256, "float32", "three bfloat16 passes", ""),
        ("highest", 256, "float32", "float32 arithmetic", ""),
        ("highest", 1024, "float32", "six bfloat16 passes", ""),
    ],
)
def test_explain_names_the_scheme_and_its_fallback(precision, size, kind, scheme, fallback):
    a = typed(size, size, kind=kind)
    with as_if_on():
        chosen = fj.explain(a, a, precision=precision)
    assert (chosen.scheme, chosen.fallback) == (scheme, fallback)
    assert fallback in chosen.reason


@pytest.mark.parametrize(
    ("card", "precision", "scheme"),
    [
        ("NVIDIA A100-SXM4-80GB", "tensorfloat32", "one TF32 pass"),
        ("NVIDIA A100-SXM4-80GB", "highest", "float32 arithmetic"),
        ("Tesla T4", "tensorfloat32", "float32 arithmetic"),
        ("TPU v5p", "tensorfloat32", "three bfloat16 passes"),
    ],
)
def test_off_hopper_it_is_xlas_dot_or_better(card, precision, scheme):
    a = typed(4096, 4096, kind="float32")
    with as_if_on(card):
        chosen = fj.explain(a, a, precision=precision)
    assert (chosen.implementation, chosen.scheme, chosen.fallback) == ("xla", scheme, "")


@pytest.mark.lowering
def test_a_named_kernel_falls_back_on_a_kernel():
    a = typed(8192, 8192, kind="float32")
    with as_if_on():
        chosen = fj.explain(a, a, precision="tensorfloat32", implementation="mosaic_gpu")
    assert chosen.fallback == "three bfloat16 passes"


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("setting", "precision", "expected"),
    [("highest", "high", "highest"), (None, "tensorfloat32", "tensorfloat32")],
)
def test_lift_sends_a_product_and_its_gradients_at_the_programs_precision(
    setting, precision, expected
):
    x = typed(4096, 4096, kind="float32")
    gradients = jax.grad(lambda x, w: jnp.tanh(x @ w).sum(), (0, 1))
    with as_if_on(), jax.default_matmul_precision(setting):
        products = fj.explain_lift(gradients, x, x, precision=precision).products
        names = kernels(fj.lift(gradients, precision), x, x)
    assert [(p.precision, p.scheme) for p in products] == [(expected, GUARDED[expected])] * 3
    assert names.count("flyte_scaled_pack") == 3


@pytest.mark.gpu
@at_each_precision
def test_a_large_product_by_default(precision):
    """No test's patch chooses here. The second operands go to the fallback, which may be XLA's."""
    shape, multiply = (4096, 4096, 4096), jax.jit(functools.partial(fj.matmul, precision=precision))
    a, b = typed(*shape[:2], kind="float32"), typed(*shape[1:], kind="float32")
    assert fj.explain(a, b, precision=precision).scheme == GUARDED[precision]
    for make in hard_data.normal, hard_data.scales_along_k:
        result, x, y = run(multiply, make, shape)
        assert hard_data.is_within_bound(precision, oracle.widen(result[-32:]), x[-32:], y)


@pytest.mark.gpu
@at_each_precision
def test_batches_vmap_and_derivatives(precision):
    (a, x), (b, y) = operand((3, 40, 72), "float32"), operand((2, 1, 56, 72))
    g, cotangent = operand((2, 3, 40, 56), "float32")
    matmul = functools.partial(fj.matmul, precision=precision, implementation="mosaic_gpu")

    def loss(a, b):
        product = jax.vmap(lambda b: matmul(a, b.mT))(b)
        return jnp.sum(product * g), product

    with guarded_first():
        gradients = fj.grad(loss, (0, 1), has_aux=True)
        assert kernels(gradients, a, b).count("flyte_scaled_pack") == 3
        (by_a, by_b), product = jax.jit(gradients)(a, b)
    assert error(product, x @ y.mT) <= hard_data.RANDOM[precision]
    assert error(by_a, (cotangent @ y).sum(0)) <= hard_data.RANDOM[precision]
    assert error(by_b, (cotangent.mT @ x).sum(1, keepdims=True)) <= hard_data.RANDOM[precision]
