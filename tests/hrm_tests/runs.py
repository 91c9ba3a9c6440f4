"""What the tests of training runs share: the command, and readers of a run's folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from hrm.checkpoints import checkpoint
from hrm.config import DATA_FIELDS
from tests.hrm_tests.models import CONFIG, RECIPE

ROOT = Path(__file__).parents[2]
FLAGS = [
    f"--{name}={value}"
    for name, value in (vars(CONFIG) | vars(RECIPE) | {"validate_every": 2, "log_every": 1}).items()
    if name not in DATA_FIELDS and value is not None
]
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The processes use the CPU.")


def training(dataset, out, *flags):
    return "train", f"--data={dataset}", f"--out={out}", *FLAGS, *flags


def saved_state(run):
    folder = checkpoint.newest(run / "latest")
    return checkpoint.read_state(folder, checkpoint.read(folder))


def records(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def losses(run):
    return [(record["step"], record["loss"]) for record in records(run)]


def run_processes(prelude, devices, *commands):
    """Runs commands side by side, each after `prelude`, and returns their exit codes."""
    script = f"{prelude}\nfrom hrm.__main__ import console_script\nconsole_script()"
    env = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices), "no_proxy": "127.0.0.1"}
    processes = [
        subprocess.Popen([sys.executable, "-c", script, *argv], cwd=ROOT, env=os.environ | env)
        for argv in commands
    ]
    try:
        return [process.wait(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
