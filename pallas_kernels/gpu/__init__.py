"""What every Mosaic GPU kernel shares: the launch, the ring of stages, copies and PTX."""
