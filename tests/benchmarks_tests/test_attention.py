"""The attention benchmark runs, checks its results and reports."""

import json

import pytest

from tests.benchmarks_tests.binaries import benchmark

pytestmark = pytest.mark.unoptimised


def test_a_tiny_run_reports_each_contender(tmp_path):
    out, cases = tmp_path / "attention.json", "--cases=2x20x2x32:causal,2x20x2x32:token"
    run = benchmark("attention", cases, f"--out={out}", JAX_PLATFORMS="cpu")
    assert run.returncode == 0, run.stderr
    rows = json.loads(out.read_text())["rows"]
    assert [row["contender"].split(",")[0] for row in rows].count("ours") == 3
    assert all(0 < row["error"] < 2e-5 for row in rows)
