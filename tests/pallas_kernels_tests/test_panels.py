"""A matrix less the product of two packed panels, in place."""

import jax
import numpy as np
import pytest

from pallas_kernels import hardware
from pallas_kernels.gemm.panels import Window, pack, subtract_product
from tests.products import GPU, INTERPRETER, context_of


def run(backend, function, *args):
    device = {"xla": hardware.Device("cpu", "cpu"), "gpu": hardware.target()}.get(backend)
    device = device or hardware.Device("cuda", "Two clusters", hardware.HOPPER, cores=4)
    with context_of(backend), pytest.MonkeyPatch.context() as patch:
        patch.setattr(jax.lax, "platform_dependent", lambda *args, default, cuda: cuda(*args))
        traced = jax.jit(lambda *args: function(device, *args)).trace(*args)
        assert ("flyte_gemm_subtract" in str(traced.jaxpr)) == (backend != "xla")
        return np.asarray(traced.lower().compile()(*args))


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


@pytest.mark.parametrize("backend", ["xla", GPU, INTERPRETER])
def test_a_window_of_the_product_is_subtracted_where_it_is_moved_to(backend):
    a = normal(512, 64) * np.logspace(-15, 15, 512, dtype=np.float32)[:, None]
    b = normal(64, 512)
    matrix = normal(512, 768) * np.abs(a).max(1, keepdims=True)

    def subtract(device, matrix, a, b, row):
        window = Window(row, 256, across=256)
        return subtract_product(matrix, pack(a, 1), pack(b, 0), window, device)

    result = run(backend, subtract, matrix, a, b, np.int32(256))
    exact, bound = matrix.astype(np.float64), np.zeros(matrix.shape)
    exact[256:, 512:] -= a[256:].astype(np.float64) @ b[:, 256:]
    bound[256:, 512:] = 1e-6 * np.abs(a[256:]) @ np.abs(b[:, 256:])
    assert (np.abs(result - exact) <= bound).all()
    np.testing.assert_array_equal(run(backend, subtract, matrix, a, b, np.int32(512)), matrix)


@pytest.mark.parametrize("backend", ["xla", GPU, INTERPRETER])
@pytest.mark.parametrize("start", [256, 0])
def test_a_gram_product_changes_only_the_lower_triangle(backend, start):
    a, matrix = normal(768, 64), normal(768, 768)

    def subtract(device, matrix, a, start):
        return subtract_product(matrix, pack(a, 1), None, Window(start, start), device)

    result = run(backend, subtract, matrix, a, np.int32(start))
    a = np.where(np.arange(768)[:, None] < start, 0, a.astype(np.float64))
    bound = 1e-6 * np.tril(np.abs(a) @ np.abs(a.T))
    assert (np.abs(result - (matrix - np.tril(a @ a.T))) <= bound).all()


@pytest.mark.parametrize("backend", ["xla", GPU])
def test_the_matrix_may_be_a_slice_of_another_in_a_loop(backend):
    a, b, stack = normal(256, 64), normal(64, 512), normal(512, 512)

    def subtract(device, stack, a, b):
        def step(i, total):
            rows = jax.lax.dynamic_slice_in_dim(stack, 256 * i, 256)
            return total + subtract_product(rows, pack(a, 1), pack(b, 0), Window(), device)

        return jax.lax.fori_loop(0, 2, step, np.zeros((256, 512), np.float32))

    exact = stack[:256] + stack[256:] - 2 * a.astype(np.float64) @ b
    np.testing.assert_allclose(run(backend, subtract, stack, a, b), exact, atol=1e-4)
