"""The benchmark of products, run as a user runs it."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.flax import save_file

import flyte_jax as fj
from benchmarks import suites, weights
from benchmarks.compare import compare, contenders
from flyte_jax._measure.cases import Case
from flyte_jax._measure.contenders import Contender
from tests.benchmarks_tests.binaries import benchmark

pytestmark = pytest.mark.unoptimised


@pytest.fixture
def model(tmp_path):
    weight = jax.random.normal(jax.random.key(0), (48, 80))
    tensors = {"w": weight.astype(jnp.bfloat16), "bias": weight[0], "ids": jnp.ones((2, 2), int)}
    save_file(tensors, path := tmp_path / "model.safetensors")
    return str(path)


def test_it_runs_on_the_matrices_of_a_model(model, tmp_path):
    options = "--rows=32", "--implementation=xla", f"--out={tmp_path}/new/out.json"
    run = benchmark("gemm", f"--weights={model}", *options)
    assert run.returncode == 0, run.stderr
    results = json.loads((tmp_path / "new" / "out.json").read_text())
    assert results["jax"] == jax.__version__
    assert results["rows"][0]["contender"] == "fj.matmul, xla"
    ours = [row for row in results["rows"] if row["contender"] == "fj.matmul"]
    assert [row["case"] for row in ours] == [
        "32x48x80:float32@flyte24",
        "32x80x48:float32@flyte24.T",
    ]
    assert all(0 < row["error"] <= 1e-5 and row["tensor"] == "w" for row in ours)
    assert results["device"] in run.stdout


def test_a_mistake_gets_a_message_and_no_traceback():
    run = benchmark("gemm", "--cases=16x16")
    assert run.returncode == 1
    assert "'16x16' is not a product" in run.stderr
    assert "Traceback" not in run.stderr


def test_files_that_it_cannot_use(model, tmp_path):
    fj.save(converted := str(tmp_path / "flytes"), {"w": fj.encode(np.ones((4, 4)), "flyte24")})
    (short := tmp_path / "short").write_bytes(Path(model).read_bytes()[:-9])
    for path, pattern, message in [
        (model, "bias", r"no float matrix named 'bias'.*\['w'\]"),
        (converted, "*", "restore"),
        (str(short), "*", "Cannot read"),
        (str(tmp_path / "absent"), "*", "Cannot read"),
    ]:
        with pytest.raises(ValueError, match=message):
            weights.matrix_shapes(path, pattern)


def test_a_wrong_result_is_not_timed():
    def field(_):
        return {"truncated": Contender(lambda a, b: a.astype(jnp.bfloat16) @ b, 5e-6)}

    with pytest.raises(ArithmeticError, match="truncated on 32x32x32"):
        list(compare(Case(32, 32, 32), field))


@pytest.mark.parametrize("name", ["3x4x5:flyte24@flyte24", "2x3x4x5:bfloat16@flyte40.T"])
def test_a_case_is_its_name(name):
    assert str(Case.parse(name)) == name


def test_every_product_of_the_suite_has_its_contenders():
    fields = {str(case): contenders(case) for case in suites.parse(["gpu"])}
    assert "XLA float64" in fields["8192x8192x8192:flyte40@flyte40"]
    assert "band:4096x4096x4096:float32@float32" in fields
