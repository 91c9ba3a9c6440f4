"""Trials that need no GPU, for the sweep's workers to import. The stage count picks the fate."""

import os


def build(trial):
    stages = trial.config.stages
    if stages == 3:
        raise ValueError("does not compile")

    def run():
        if stages == 4:
            raise ArithmeticError("wrong result")
        if stages == 5:
            os._exit(1)
        return {"microseconds": 100 / stages, "error": 0.0}

    return run


def must_not_run(trial):
    raise AssertionError(f"{trial} ran twice.")
