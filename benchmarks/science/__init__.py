"""Scientific programs, as they are and under `fj.lift`."""
