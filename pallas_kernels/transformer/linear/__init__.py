"""Products with a fused epilogue: plain, with SwiGLU, and with the residual sum and the norm."""
