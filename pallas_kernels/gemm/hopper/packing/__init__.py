"""Packers, which split operands into terms before the GEMM. Each has a record and a kernel."""
