"""What the tests of training runs share: the command, and readers of a run's folder."""

import json

from hrm.checkpoints import checkpoint
from hrm.config import DATA_FIELDS
from tests.hrm_tests.models import CONFIG, RECIPE

FLAGS = [
    f"--{name}={value}"
    for name, value in (vars(CONFIG) | vars(RECIPE) | {"validate_every": 2, "log_every": 1}).items()
    if name not in DATA_FIELDS and value is not None
]


def training(dataset, out, *flags):
    return "train", f"--data={dataset}", f"--out={out}", *FLAGS, *flags


def saved_state(run):
    folder = checkpoint.newest(run / "latest")
    return checkpoint.read_state(folder, checkpoint.read(folder))


def records(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def losses(run):
    return [(record["step"], record["loss"]) for record in records(run)]
