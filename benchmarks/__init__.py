"""Benchmarks. Each checks its results before it times them."""
