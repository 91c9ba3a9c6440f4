"""Files of flytes and ordinary checkpoints: reading, writing and converting them."""
