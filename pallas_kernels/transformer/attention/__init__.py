"""Attention in bfloat16: kernels for short and for long heads, and their XLA twin."""
