"""The settings of a training run, and whether a checkpoint belongs to it."""

import dataclasses
import math
from pathlib import Path

from jax.sharding import Mesh

from hrm import parallel
from hrm.checkpoints import checkpoint
from hrm.config import Config
from hrm.data import Dataset
from hrm.fields import check_integers, setting
from hrm.recipe import Recipe
from hrm.tiers.memory import Plan
from hrm.training import tensorboard
from hrm.training.step import TrainState


@dataclasses.dataclass(frozen=True)
class TrainingJob:
    """A run. The fields from `validate_every` on may change when it resumes."""

    config: Config
    recipe: Recipe
    plan: Plan
    mesh: Mesh
    training: Dataset
    validation: Dataset  # It chooses the best checkpoint, and may be `training` itself.
    out: Path
    validate_every: int = setting("The model is validated and saved after every so many steps.")
    validation_size: int = setting(
        "This many examples are scored in validation, rounded up to whole batches.", 1024
    )
    log_every: int = setting("The metrics log gets a record after every so many steps.", 100)
    time_limit: float = setting(
        "The run saves and stops after this many seconds, not counting compilation.", math.inf
    )
    tensorboard: bool = setting(
        "If this is set, the log is also written for TensorBoard, into the run's folder.", False
    )
    microbatches: int = setting(
        "Each device takes its rows in this many parts, which needs less memory.", 1
    )
    init: Path | None = None  # The absolute path of the checkpoint with the first weights.
    preset: str | None = None

    def __post_init__(self) -> None:
        check_integers(self, "validate_every", "validation_size", "log_every", least=1)
        if not self.time_limit > 0:
            raise ValueError(f"Got time_limit={self.time_limit}. Use a positive number of seconds.")
        if (segments := self.config.halt_max_steps) >= 2**31:
            raise ValueError(f"Got halt_max_steps={segments}. Use a number that fits in int32.")
        if self.tensorboard:
            tensorboard.check_installed()
        self.training.description.check_compatible(self.validation.description)

    def fingerprints(self) -> dict[str, str]:
        """Returns the fingerprint of each split that the run reads."""
        held_out = {} if self.validation is self.training else {"valid": self.validation}
        return {name: x.fingerprint for name, x in ({"train": self.training} | held_out).items()}

    def check_agreement(self) -> None:
        """Raises ValueError in every process, unless all have the same settings and data."""
        names = "validate_every", "validation_size", "log_every", "microbatches"
        values = vars(self.config) | vars(self.recipe) | {x: getattr(self, x) for x in names}
        values |= {"data": self.fingerprints(), "init": bool(self.init), "routing": str(self.plan)}
        if differing := parallel.disagreements(values):
            raise ValueError(
                f"The processes differ in {', '.join(f'--{name}' for name in differing)}. Give "
                "each the same flags and a copy of the same data."
            )


def differences(*pairs: tuple[object, object]) -> list[str]:
    """Describes each field in which a run's saved settings differ from those asked for."""
    return [
        f"{name}={getattr(saved, name, None)!r}, not {value!r}"
        for saved, asked in pairs
        for name, value in vars(asked).items()
        if getattr(saved, name, None) != value
    ]


def resume(job: TrainingJob, folder: Path) -> tuple[TrainState, Recipe]:
    """Returns the state and the recipe in a step's folder, if that is a checkpoint of this job."""
    saved = checkpoint.read(folder)
    if not (recipe := saved.recipe):
        raise ValueError(f"{folder} holds weights, but no run. To train on, name it as --init.")
    steps = max(recipe.steps, job.recipe.steps)
    pairs = [(saved.config, job.config), (dataclasses.replace(recipe, steps=steps), job.recipe)]
    # The task of data that names none is inferred. It matters only through the recipe's fields.
    task = saved.description.task if saved.description else None
    description = dataclasses.replace(job.training.description, task=task)
    if changes := differences(*pairs, (saved.description, description)):
        raise ValueError(
            f"The run in {job.out} has {'; '.join(changes)}. To resume it, leave out what differs. "
            "To start afresh, name a new folder."
        )
    for split, fingerprint in job.fingerprints().items():
        if (stored := saved.fingerprints.get(split, fingerprint)) != fingerprint:
            raise ValueError(
                f"The run in {job.out} began on other data: its {split} split had the fingerprint "
                f"{stored[:12]}, and this one has {fingerprint[:12]}. To resume it, name the "
                "dataset that it began on, or build that again with the same flags and seed. To "
                "start afresh, name a new folder."
            )
    return checkpoint.read_state(folder, saved), recipe
