"""Runs a benchmark as a user does."""

import os
import subprocess
import sys
from pathlib import Path


def benchmark(name, *flags, **environment):
    return subprocess.run(
        [sys.executable, "-m", f"benchmarks.{name}", *flags],
        cwd=Path(__file__).parents[2],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
