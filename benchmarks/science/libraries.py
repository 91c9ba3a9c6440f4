"""Programs that are written with other libraries, which the extra `science` installs."""

import importlib
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.science.work import Work, beside_float64, normal


def tinygp(n: int) -> Work:
    """The log-likelihood of a Gaussian process on `n` points, with its gradient."""
    library, x = _imported("tinygp"), normal(n, 8)
    y = jnp.sin(x).sum(1) + 0.3 * normal(n)

    def log_likelihood(logs: jax.Array, x: jax.Array, y: jax.Array) -> jax.Array:
        amplitude, scale, noise = jnp.exp(logs)
        kernel = amplitude * library.kernels.ExpSquared(scale)
        return library.GaussianProcess(kernel, x, diag=noise).log_probability(y)

    logs = jnp.log(jnp.array([1, 1.5, 0.1]))
    return beside_float64(jax.value_and_grad(log_likelihood), logs, x, y, tolerance=1e-3)


def dynamiqs(n: int) -> Work:
    """A coherent state that decays under a dense random Hamiltonian of `n` states."""
    dq, noise = _imported("dynamiqs"), normal(n, n, dtype="complex64")

    def evolve(hamiltonian: jax.Array) -> jax.Array:
        decay, start = dq.destroy(n) / n**0.5, dq.coherent(n, 2.0)
        result = dq.mesolve(hamiltonian, [decay], start, jnp.arange(2.0), progress_meter=False)
        return result.final_state.to_jax()

    return beside_float64(evolve, (noise + noise.conj().T) / n**0.5, tolerance=1e-4)


def _imported(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise ValueError(f"{name} is missing. Run pip install '.[science]'.") from None
