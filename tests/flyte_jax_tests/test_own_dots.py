"""The dots that XLA runs for us: when they are float32, how long they run, and who sets them."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flyte_jax as fj
from pallas_kernels import hardware
from pallas_kernels.gemm.problem import Matrix, Problem
from pallas_kernels.gemm.schemes.bfloat16 import Bfloat16Passes
from tests import tensor_core
from tests.flyte_jax_tests.test_choice import typed
from tests.products import GPU, RTX_3090, as_if_on, cuda_text, error, on_a_machine_with, operand

CARDS = [hardware.H100.name, "NVIDIA A100-SXM4-80GB"]


def rotary_angles(positions, frequencies):
    return jnp.einsum("i,j->ij", positions, frequencies)


@pytest.mark.parametrize("backend", ["xla", GPU])
def test_lifted_rotary_angles_are_those_of_float32(backend):
    positions, frequencies = jnp.arange(32768.0), 1e4 ** (-jnp.arange(64.0) / 64)
    angles = jax.jit(fj.lift(rotary_angles))(positions, frequencies)
    np.testing.assert_array_equal(angles, np.outer(positions, frequencies))


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize("precision", ["fast", "high"])
@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        ((32768, 1, 64), "float32"),
        ((8192, 3, 8192), "flyte24"),
        ((64, 16, 8192), "float32"),
        ((1, 8192, 8192), "float32"),
        ((8192, 8192, 1), "float32"),
    ],
    ids=str,
)
def test_where_passes_gain_nothing_it_is_float32_arithmetic(card, precision, shape, kind):
    a, b = typed(*shape[:2], kind="float32"), typed(*shape[1:], kind=kind)
    with on_a_machine_with(card):
        chosen = fj.explain(a, b, precision=precision)
        text = cuda_text(functools.partial(fj.matmul, precision=precision), a, b)
    assert (chosen.implementation, chosen.scheme) == ("xla", "float32 arithmetic")
    assert all("HIGHEST" in dot for dot in re.findall(r"stablehlo\.dot_general.*", text))
    assert "mosaic_gpu" not in text


@pytest.mark.parametrize("setting", ["BF16_BF16_F32_X3", "F16_F16_F16", "bfloat16", "highest"])
@pytest.mark.parametrize(
    ("kind", "precision"),
    [("flyte48", "fast"), ("flyte48", "high"), ("flyte24", "fast"), ("flyte24", "high")],
)
def test_no_setting_of_the_callers_changes_them(x64, setting, kind, precision):
    def dots():
        with as_if_on(CARDS[1]):
            text = cuda_text(lambda w: fj.matmul(w, w.T, precision=precision), w)
        return re.findall(r"stablehlo\.dot_general.*", text)

    w = typed(8192, 8192, kind=kind)
    usual = dots()
    with jax.default_matmul_precision(setting):
        assert dots() == usual != []


@pytest.mark.parametrize(
    ("card", "model"), [(RTX_3090, tensor_core.AMPERE), (hardware.H100, tensor_core.HOPPER)]
)
def test_runs_are_short_enough_for_the_cards_tensor_cores(card, model):
    (a, x), (b, y) = (operand((1024, 2048), "float32", seed, positive=True) for seed in (0, 1))
    scheme = Bfloat16Passes.of(Problem.of(Matrix((a,)), Matrix((b,), True)), "high", card)
    left, right = ([np.float64(term) for term in scheme.split(0, [z])] for z in (a, b))

    def error_with_runs_of(k):
        runs = [np.s_[:, start : start + k] for start in range(0, 2048, k)]
        passes = ((left[i][run], right[j][run]) for run in runs for i, j in scheme.passes)
        return error(sum(tensor_core.dots(*terms, model) for terms in passes), (x * y).sum(1))

    assert error_with_runs_of(scheme.xla_flush_k) <= 1e-5
    assert (error_with_runs_of(2048) > 1e-5) == (card == RTX_3090)
