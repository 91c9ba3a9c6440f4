"""The product of two matrices of planes, as JAX sees it: shapes, derivatives and sharding."""
