"""`flyte-jax tune` and `flyte-jax check`, on whose cases and timer the benchmarks also stand."""
