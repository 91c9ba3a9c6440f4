"""From floats to planes and back: rounding, and the derivatives that pass around it."""
