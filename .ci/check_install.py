"""Checks an installed flyte-jax: it has its data files, and it multiplies."""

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
for pattern in "flyte_jax/py.typed", "pallas_kernels/py.typed", "pallas_kernels/gemm/tables/*.json":
    assert any(file.match(pattern) for file in files), f"the package has no {pattern}"

x, w = np.random.default_rng(0).standard_normal((2, 64, 64), np.float32)
product = jax.jit(fj.matmul)(x, fj.encode(w, fj.flyte24))
exact = x.astype(np.float64) @ w.astype(np.float64)
error = np.linalg.norm(np.asarray(product) - exact) / np.linalg.norm(exact)
assert error < 2**-15, f"the product's relative error is {error:.1e}"
print(f"flyte-jax multiplies on jax {jax.__version__}, with a relative error of {error:.1e}")
