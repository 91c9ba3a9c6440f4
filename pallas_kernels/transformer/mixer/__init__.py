"""Token mixing: an MLP across positions, in place of attention."""
