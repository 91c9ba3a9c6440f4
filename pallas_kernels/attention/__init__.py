"""Attention at the accuracy of float32, on floats or on the planes of flytes."""
