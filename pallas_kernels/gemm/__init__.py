"""Matrix products of planes: the Hopper kernels, their XLA twin, and the choice between them."""
