"""The optimiser benchmark runs, checks its result and reports."""

import json

import pytest

from tests.benchmarks_tests.binaries import benchmark

pytestmark = pytest.mark.unoptimised


def test_a_tiny_run_reports_seven_bytes_against_twelve(tmp_path):
    out = tmp_path / "optimizer.json"
    run = benchmark("optimizer", "--matrices=2", "--width=64", f"--out={out}", JAX_PLATFORMS="cpu")
    assert run.returncode == 0, run.stderr
    flyte, plain = json.loads(out.read_text())["rows"]
    assert (round(flyte["resident"]), round(plain["resident"])) == (7, 12)
    assert plain["error"] < flyte["error"] < 1e-2
