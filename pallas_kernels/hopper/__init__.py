"""What only Hopper has: `wgmma` and its layouts, and exchanges within a cluster."""

WGMMA_ROWS = 64  # The rows of the left operand that one `wgmma` instruction takes.
