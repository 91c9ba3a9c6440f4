"""The product on Hopper, in two steps: pack the operands, then multiply them with `wgmma`."""
