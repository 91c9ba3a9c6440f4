"""The benchmark of scientific programs runs, checks its results and reports."""

import json

import jax
import pytest

from benchmarks.science import linear_algebra
from tests.benchmarks_tests.binaries import benchmark

pytestmark = pytest.mark.unoptimised


def test_a_tiny_run_reports_both_contenders(tmp_path):
    out, cases = tmp_path / "science.json", "--cases=cholesky:40,cg_float64:40"
    run = benchmark("science", cases, f"--out={out}", JAX_PLATFORMS="cpu")
    assert run.returncode == 0, run.stderr
    rows = json.loads(out.read_text())["rows"]
    assert [row["contender"] for row in rows] == ["as it is", "lifted"] * 2


@pytest.mark.parametrize("name", ["cholesky", "triangular_solve", "lu", "gram"])
def test_each_check_notices_a_wrong_result(name):
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        work = getattr(linear_algebra, name)(40)
        leaves, tree = jax.tree.flatten(work.function(*work.args))
        wrong = tree.unflatten([leaves[0] * 1.001, *leaves[1:]])
        assert work.error(tree.unflatten(leaves)) < work.tolerance < work.error(wrong)


def test_an_unknown_case_is_refused():
    run = benchmark("science", "--cases=qr:40", JAX_PLATFORMS="cpu")
    assert run.returncode
    assert "Got the case 'qr:40'" in run.stderr
