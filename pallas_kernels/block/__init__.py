"""A transformer block's work between its products, fused on chip. Hopper and bfloat16 only."""
