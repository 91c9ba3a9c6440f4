"""Checks and times products, for `flyte-jax check`, `flyte-jax tune` and the benchmarks."""
