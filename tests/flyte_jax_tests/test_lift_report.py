"""The summary of `explain_lift`, and questions about a card that is not here."""

import re

import jax
import jax.extend
import jax.numpy as jnp
import pytest
from jax import lax

import flyte_jax as fj
from pallas_kernels import hardware
from tests.flyte_jax_tests.test_choice import typed

H100 = hardware.H100.name
N = 2048


def floats(*shape):
    return typed(*shape, kind="float32")


@pytest.mark.lowering
def test_the_share_counts_factorisations_convolutions_and_the_steps_of_a_scan():
    def function(x, stack, image, kernel):
        x, _ = lax.scan(lambda x, w: (x @ w, None), x, stack)
        return jnp.linalg.cholesky(x), lax.conv(image, kernel, (1, 1), "SAME")

    args = floats(N, N), typed(3, N, N), floats(8, 64, 128, 128), typed(64, 64, 3, 3)
    report = fj.explain_lift(function, *args, device=H100)
    products, cholesky, convolution = 3 * 2 * N**3, N**3 / 3, 2 * 8 * 64 * 128**2 * 64 * 9
    assert report.kernel_share == pytest.approx(products / (products + cholesky + convolution))
    first, _, heaviest, *_ = str(report).splitlines()
    assert first == f"On {H100}, 80% of the arithmetic reaches the kernels, in 1 of 1 products."
    assert heaviest.startswith("  15% conv_general_dilated of float32[8,64,128,128] and")
    assert "test_lift_report.py" in str(report)
    assert re.search("4% cholesky of .*, at test_lift_report.py", str(report))
    assert "args[3], flyte24[64,64,3,3]" in str(report)


def test_the_summary_of_a_deep_model_fits_a_screen():
    def function(x, weights):
        for w in weights:
            x = jnp.tanh(x @ w) @ w.T + jnp.cumsum(w, 0)[-1, 0]
        return x

    report = fj.explain_lift(function, floats(8, 64), [typed(64, 64 + i) for i in range(30)])
    lines = str(report).splitlines()
    assert len(report.products) == 60
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 100


def test_another_librarys_primitive_comes_first():
    solve = jax.extend.core.Primitive("their_solve")
    solve.def_impl(lambda x: x)
    solve.def_abstract_eval(lambda x: x)
    report = fj.explain_lift(lambda x: jax.jit(solve.bind)(x @ x), floats(64, 64), device="cpu")
    assert [(x.name, x.flops) for x in report.others] == [("their_solve", 0)]
    assert str(report).splitlines()[2].startswith("  ? their_solve of float32[64,64]")


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("device", "implementation"),
    [(H100, "mosaic_gpu"), ("NVIDIA A100", "mosaic_gpu_mma"), ("Tesla T4", "xla"), ("cpu", "xla")],
)
def test_a_card_that_is_not_here(device, implementation):
    x, w = floats(16, N), typed(N, N)
    assert fj.explain(x, w, device=device).implementation == implementation
    for function in jnp.matmul, fj.matmul:
        (product,) = fj.explain_lift(function, x, w, device=device).products
        assert product.implementation == implementation


@pytest.mark.parametrize("device", ["H1000", "", 0])
def test_an_unknown_card_is_refused(device):
    with pytest.raises(ValueError, match=f"Unknown device={device!r}.*{H100}"):
        fj.explain(floats(4, 4), floats(4, 4), device=device)
