"""The optimiser benchmark runs, checks its result and reports."""

import json
import os
import subprocess
import sys
from pathlib import Path


def test_a_tiny_run_reports_seven_bytes_against_twelve(tmp_path):
    out = tmp_path / "optimizer.json"
    subprocess.run(
        [
            sys.executable,
            "-m",
            "benchmarks.optimizer",
            "--matrices=2",
            "--width=64",
            f"--out={out}",
        ],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "JAX_PLATFORMS": "cpu"},
        check=True,
    )
    flyte, plain = json.loads(out.read_text())["rows"]
    assert (round(flyte["resident"]), round(plain["resident"])) == (7, 12)
    assert plain["error"] < flyte["error"] < 1e-2
