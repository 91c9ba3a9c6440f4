"""Blocked factorisations and triangular solves in float32, whose products run on the kernels."""
