"""The TPU GEMM. The contract's tests run on it too."""

import functools

import jax.numpy as jnp
import pytest

import flyte_jax as fj
from pallas_kernels.gemm.config import STRATEGIES
from tests.products import as_if_on, error, operand, running, tpu_kernels


@pytest.mark.interpreter
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_in_the_interpreter(strategy):
    (a, x), (b, y) = operand((2, 1, 9, 600), "float32"), operand((2, 600, 130))
    with running("tpu_interpreter") as matmul:
        assert error(matmul(a, b, strategy=strategy), x @ y) <= 1e-5


@pytest.mark.interpreter
def test_a_long_k():
    (a, x), (b, y) = operand((32, 65_536), positive=True), operand((65_536, 32), positive=True)
    with running("tpu_interpreter") as matmul:
        assert error(matmul(a, b), x @ y) <= 5e-6


@pytest.mark.lowering
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_strategy_lowers(strategy):
    (a, _), (b, _) = operand((2, 600, 1100), "float32"), operand((2, 1100, 130))
    product = functools.partial(fj.matmul, implementation="mosaic_tpu", strategy=strategy)
    names = tpu_kernels(product, a, b)
    assert names == ["flyte_pack_h"] * strategy.count("pack") + [f"flyte_gemm_{strategy}"]


def test_it_runs_only_when_named():
    w = fj.encode(jnp.ones((256, 256)), "flyte24")
    assert not tpu_kernels(fj.matmul, w, w)
    with as_if_on("TPU v5p"):
        assert fj.explain(w, w, implementation="mosaic_tpu").implementation == "mosaic_tpu"


@pytest.mark.parametrize("function", [fj.matmul, fj.explain])
def test_it_raises_without_a_tpu(function):
    with pytest.raises(ValueError, match="need a TPU"):
        function(jnp.ones((8, 8)), jnp.ones((8, 8)), implementation="mosaic_tpu")
