"""Checks an installed flyte-jax: it has its data files and commands, and it multiplies."""

import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import jax
import numpy as np

import flyte_jax as fj
import hrm

for package in fj, hrm:
    assert Path(package.__file__).is_relative_to(sys.prefix), f"{package} is not the installed copy"

files = metadata.files("flyte-jax") or []
tables = "pallas_kernels/gemm/hopper/tables/*.json"
for pattern in "flyte_jax/py.typed", "hrm/py.typed", "pallas_kernels/py.typed", tables:
    assert any(file.match(pattern) for file in files), f"the package has no {pattern}"
assert fj.__version__ == metadata.version("flyte-jax"), f"the version is {fj.__version__}"


def check_command(command: str, status: int, expected: str, given: str = "") -> None:
    script, *arguments = command.split()
    environment = {"JAX_PLATFORMS": "cpu", "PATH": os.environ["PATH"]}  # No PYTHONPATH.
    done = subprocess.run(
        [Path(sys.prefix, "bin", script), *arguments],
        env=environment,
        input=given,
        capture_output=True,
        text=True,
    )
    assert done.returncode == status, done
    assert expected in done.stdout + done.stderr, done
    assert "Traceback" not in done.stderr, done


check_command("flyte-jax --version", 0, f"flyte-jax {fj.__version__}")
check_command("flyte-jax tune", 1, "error: There is nothing to time here")
check_command("hrm train --help", 0, "--preset")
puzzle = ".3....8.5...82...1.6...53.42...314..1...96.....42..........96....8.........7...58"
check_command("hrm solve", 0, "obeys the rules, keeps the clues", puzzle)

x, w = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
product = jax.jit(fj.matmul)(x, fj.encode(w, fj.flyte24))
exact = x.astype(np.float64) @ w.astype(np.float64)
error = np.linalg.norm(np.asarray(product) - exact) / np.linalg.norm(exact)
assert error < 2**-15, f"the product's relative error is {error:.1e}"
print(f"flyte-jax multiplies on jax {jax.__version__}, with a relative error of {error:.1e}")
