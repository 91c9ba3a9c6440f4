"""A narrow block's tail in one kernel: the output projection, the MLP and both norms."""
