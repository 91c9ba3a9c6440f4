"""Pallas kernels and their XLA twins, on raw arrays."""
