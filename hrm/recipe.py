"""How a model is trained."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from hrm import upgrade
from hrm.fields import check_choices, check_integers, check_numbers, documented, setting
from hrm.model.weights import FORMATS


@documented
@dataclasses.dataclass(frozen=True)
class Recipe:
    """With the model and the data, this decides the weights at every step."""

    steps: int = setting("The run makes this many updates, over which the learning rates fall.")
    batch_size: int = setting("A step has this many rows, on all devices together.", 768)
    lr: float = setting("Adam-atan2's learning rate peaks at this value.", 1e-4)
    weight_decay: float = setting(
        "Adam-atan2 decays the weights by this times its learning rate.", 1.0
    )
    beta1: float = setting("Adam-atan2's first moment decays by this factor in each step.", 0.9)
    beta2: float = setting("Adam-atan2's second moment decays by this factor in each step.", 0.95)
    puzzle_emb_lr: float = setting(
        "The learning rate of the puzzle embedding's SignSGD peaks at this value.", 1e-4
    )
    puzzle_emb_weight_decay: float = setting(
        "SignSGD decays a batch's rows by this times its learning rate.", 1.0
    )
    lr_warmup_steps: int = setting("All learning rates rise over this many updates.", 2000)
    lr_min_ratio: float = setting(
        "All learning rates fall along a cosine to this share of their peak.", 1.0
    )
    average_decay: float = setting(
        "The weights' moving average decays by this factor. 0 keeps no average.", 0.0
    )
    weight_format: str = setting(
        "The matrices and their average are stored as flyte24, flyte16 or float32.", "flyte24"
    )
    moment_format: str = setting(
        "The optimisers' moments are stored as flyte24, flyte16 or float32.", "float32"
    )
    augment: bool = setting(
        "If this is set, each puzzle gets a random symmetry of its task, on the device.", False
    )
    seed: int = setting(
        "The seed decides the initial weights, the batches, the symmetries and the rounding.", 0
    )
    extra_clues: float = setting(
        "At most this share of a puzzle's blanks is filled in, to make it easier.", 0.0
    )
    muon_lr: float = setting(
        "Muon trains the blocks' matrices at this peak rate. 0 leaves them to Adam.", 0.0
    )
    muon_momentum: float = setting(
        "Muon's Nesterov momentum decays by this factor in each step.", 0.6
    )
    muon_weight_decay: float = setting(
        "Muon decays the weights by this times its learning rate.", 0.005
    )
    clip_norm: float = setting(
        "A gradient whose norm is above this is scaled down to it. 0 clips nothing.", 0.0
    )
    auxiliary_loss: float = setting(
        "The task's own loss counts this many times beside the token loss.", 0.0
    )
    feedback_noise: float = setting(
        "In half of the rows, this share of the answer that is fed back is random.", 0.0
    )
    average_warmup: bool = setting(
        "If this is set, the average moves faster at first, to forget its start.", True
    )

    def __post_init__(self) -> None:
        check_integers(self, "steps", "batch_size", least=1)
        check_integers(self, "lr_warmup_steps", "seed", least=0)
        check_numbers(self, "steps", "lr_warmup_steps", "seed", most=2**31 - 1)
        check_numbers(self, "lr", "weight_decay", "puzzle_emb_lr", "puzzle_emb_weight_decay")
        check_numbers(self, "muon_lr", "muon_weight_decay", "clip_norm", "auxiliary_loss")
        check_numbers(self, "beta1", "beta2", "muon_momentum", "average_decay", most=0.999999)
        check_numbers(self, "lr_min_ratio", "extra_clues", "feedback_noise", most=1)
        check_choices(self, "weight_format", "moment_format", among=FORMATS)
        check_choices(self, "augment", "average_warmup", among=(True, False))

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        vars(self).update(upgrade.recipe(state))
